"""A digest of the weights in a folder, which reads a few kilobytes of each tensor.

Training, merging and quantising change a tensor throughout, so a sample of each one tells two
models apart. Runs store these digests, so the way that they are computed must never change.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from grpohub.errors import UsageError, describe

BLOCK_BYTES = 4096
BLOCKS_PER_TENSOR = 3
BLOCKS_PER_PICKLE = 4096
MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format."""

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*", "*.safetensors")
"""The first of these patterns that matches a file gives the folder's weights."""


def weights_digest(folder: Path) -> str | None:
    """None if the folder holds no weights. How tensors are split into shards does not count."""
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), None)
    if files is None:
        return None
    parts: list[str] = []
    for file in files:
        try:
            with file.open("rb", buffering=0) as stream:
                if file.suffix == ".safetensors":
                    parts += _tensor_digests(stream)
                else:
                    parts.append(_sample_digest(stream, 0, file.stat().st_size, BLOCKS_PER_PICKLE))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(
                f"the weights in {file} cannot be read: {describe(error)}. Restore that file."
            ) from error
    return xxhash.xxh3_128_hexdigest("\n".join(sorted(parts)).encode())


def _tensor_digests(stream: BinaryIO) -> Iterator[str]:
    """safetensors' own reader would need torch for bfloat16, and gives no byte ranges."""
    header_bytes = int.from_bytes(stream.read(8), "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError("it is no safetensors file")
    header = json.loads(stream.read(header_bytes))
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        start, end = tensor["data_offsets"]
        digest = _sample_digest(stream, 8 + header_bytes + start, end - start, BLOCKS_PER_TENSOR)
        yield f"{name} {tensor['dtype']} {tensor['shape']} {digest}"


def _sample_digest(stream: BinaryIO, start: int, size: int, blocks: int) -> str:
    """Hashes evenly spaced blocks of a byte range, among them its first and its last."""
    digest = xxhash.xxh3_128(str(size).encode())
    block_bytes = min(BLOCK_BYTES, size)
    for offset in sorted({(size - block_bytes) * n // (blocks - 1) for n in range(blocks)}):
        stream.seek(start + offset)
        digest.update(stream.read(block_bytes))
    return digest.hexdigest()
