"""The SHA-256 checksums that a server's parameters should have after a weight sync.

vLLM renames, fuses, pads and shards the trainer's tensors as it loads them. This module does the
same for the usual layers. Whether a server really stores a layer so is for `ChecksumVerifier` to
find out.
"""

import hashlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from grpohub.model.tensor_files import as_bytes

VOCABULARY_MULTIPLE = 64
"""vLLM pads the embeddings and the output head with zeros, to a multiple of this many rows."""
HASHING_THREADS = 8
HASHING_BYTES = 2**31
"""No further tensor is looked up while the ones that wait to be hashed take more than this."""
SAMPLED_ENTRIES = 1024
VARIED_VALUES = 16

_FUSED_LAYERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_EXPERT_TENSORS = {"w13_weight": "gate_up_proj", "w2_weight": "down_proj"}
# vLLM and transformers nest a model's layers in these modules differently.
_WRAPPERS = ("model", "language_model", "base_layer", "routed_experts")


class WeightLayout(NamedTuple):
    """How a server stores its weights."""

    dtype: torch.dtype
    tensor_parallel_size: int
    is_quantized: bool


class ExpectedChecksums(NamedTuple):
    """The checksums of one of vLLM's parameters, computed from the trainer's tensors."""

    whole: str
    shards: Sequence[Sequence[str]]
    """For each tensor-parallel rank, the checksums of its share of the rows and of the columns."""
    is_matrix: bool
    is_varied: bool
    """Whether it has many different values. A tensor of zeros also equals its own repacking."""

    def matches(self, checksum: str, rank: int) -> bool:
        return checksum == self.whole or checksum in self.shards[rank]


def common_name(name: str) -> str:
    """A parameter's name, without the parts in which vLLM and transformers differ."""
    parts = (part for part in name.split(".") if part not in _WRAPPERS)
    return ".".join(_EXPERT_TENSORS.get(part, part) for part in parts)


def expected_checksums(
    tensors: Mapping[str, Tensor], vocabulary: int, layout: WeightLayout
) -> dict[str, ExpectedChecksums]:
    """The checksums of the trainer's tensors on a server with this layout, by `common_name`."""
    names = {common_name(name): name for name in tensors}
    checksums = {}
    waiting: deque[tuple[Future[ExpectedChecksums], int]] = deque()
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        for fused, layers in _fused(names):
            while sum(size for _, size in waiting) > HASHING_BYTES:
                waiting.popleft()[0].result()
            # A lookup may gather the tensor from all ranks, which only this thread can do.
            parts = [tensors[names[layer]].detach().to(layout.dtype).cpu() for layer in layers]
            checksums[fused] = pool.submit(_checksums, parts, vocabulary, layout)
            waiting.append((checksums[fused], sum(part.nbytes for part in parts)))
    return {name: future.result() for name, future in checksums.items()}


def _fused(names: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Each of vLLM's parameters, with the tensors whose rows it holds one after another."""
    unfused = set(names)
    for name in names:
        for fused, layers in _FUSED_LAYERS.items():
            block, found, kind = name.rpartition(f".{layers[0]}.")
            parts = [f"{block}.{layer}.{kind}" for layer in layers]
            if found and unfused.issuperset(parts):
                unfused -= set(parts)
                yield f"{block}.{fused}.{kind}", parts
    yield from ((name, [name]) for name in names if name in unfused)


def _checksums(parts: Sequence[Tensor], vocabulary: int, layout: WeightLayout) -> ExpectedChecksums:
    dimensions = parts[0].ndim
    if dimensions == 2 and len(parts) == 1 and len(parts[0]) == vocabulary:
        padding = -vocabulary % VOCABULARY_MULTIPLE
        parts = [torch.nn.functional.pad(parts[0], (0, 0, 0, padding))]
    ranks = layout.tensor_parallel_size
    # Experts have three dimensions, and a server may move them between its workers at any time.
    axes = range(dimensions) if ranks > 1 and dimensions <= 2 else []
    shards = [
        [_sha256([part.tensor_split(ranks, axis)[rank] for part in parts]) for axis in axes]
        for rank in range(ranks)
    ]
    values = parts[0].flatten()[:SAMPLED_ENTRIES].float().unique()
    return ExpectedChecksums(_sha256(parts), shards, dimensions >= 2, len(values) >= VARIED_VALUES)


def _sha256(parts: Sequence[Tensor]) -> str:
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(as_bytes(part))
    return checksum.hexdigest()
