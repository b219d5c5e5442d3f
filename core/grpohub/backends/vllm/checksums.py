"""The SHA-256 checksums that a server's parameters should have after a weight sync.

vLLM renames, fuses, pads and shards the trainer's tensors as it loads them. This module does the
same for the usual layers. Whether a server really stores a layer so is for `ChecksumVerifier` to
find out.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

VOCABULARY_MULTIPLE = 64
"""vLLM pads the embeddings and the output head with zeros, to a multiple of this many rows."""
HASHING_THREADS = 8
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
    parameters = dict(_fused({common_name(name): tensor for name, tensor in tensors.items()}))
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        checksums = pool.map(
            lambda parts: _checksums(parts, vocabulary, layout), parameters.values()
        )
        return dict(zip(parameters, checksums, strict=True))


def _fused(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, list[Tensor]]]:
    """Each of vLLM's parameters, with the tensors whose rows it holds one after another."""
    unfused = dict(tensors)
    for name in tensors:
        for fused, layers in _FUSED_LAYERS.items():
            block, found, kind = name.rpartition(f".{layers[0]}.")
            parts = [f"{block}.{layer}.{kind}" for layer in layers]
            if found and all(part in unfused for part in parts):
                yield f"{block}.{fused}.{kind}", [unfused.pop(part) for part in parts]
    for name, tensor in unfused.items():
        yield name, [tensor]


def _checksums(parts: Sequence[Tensor], vocabulary: int, layout: WeightLayout) -> ExpectedChecksums:
    parts = [part.detach().to(layout.dtype).cpu() for part in parts]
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
        checksum.update(part.contiguous().view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
