"""Tensors that exist only one at a time, and reading and writing safetensors files of them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


class LazyTensors(Mapping[str, Tensor]):
    """Tensors that are read, gathered or computed at each lookup."""

    def __init__(self, like: Mapping[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
        """Only the names, shapes and dtypes of `like` count."""
        self.shapes = shapes_of(like)
        self._fetch = fetch

    def __getitem__(self, name: str) -> Tensor:
        dtype = self.shapes[name].dtype
        return self._fetch(name).to(dtype)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors on the meta device. Lazy ones are not fetched."""
    if isinstance(tensors, LazyTensors):
        return tensors.shapes
    return {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}


def rounded(tensors: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> LazyTensors:
    like = {name: shape.to(dtypes[name]) for name, shape in shapes_of(tensors).items()}
    return LazyTensors(like, tensors.__getitem__)


def merged(*parts: Mapping[str, Tensor]) -> LazyTensors:
    """Like `|` of dicts, without a lookup."""
    part_of = {name: part for part in parts for name in part}
    like = {name: shape for part in parts for name, shape in shapes_of(part).items()}
    return LazyTensors(like, lambda name: part_of[name][name])


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> LazyTensors:
    like = {prefix + name: shape for name, shape in shapes_of(tensors).items()}
    return LazyTensors(like, lambda name: tensors[name.removeprefix(prefix)])


def map_tensors(file: Path) -> LazyTensors:
    """A safetensors file's tensors, as views of it. Only the pages that are used get read.

    The file is mapped anew for each, because a mapping's pages count as the process's memory.
    """

    def fetch(name: str) -> Tensor:
        with safetensors.safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    return LazyTensors(load_state_dict(file, map_location="meta"), fetch)


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file. The library's own writer needs all tensors in memory at once."""
    shapes = shapes_of(tensors)
    # Wider dtypes come first, so that each tensor is aligned.
    names = sorted(shapes, key=lambda name: (-shapes[name].itemsize, name))
    with file.open("wb") as stream:
        stream.write(_header((name, shapes[name]) for name in names))
        for name in names:
            tensor = tensors[name].detach()
            if tensor.shape != shapes[name].shape:
                raise ValueError(f"{name} has the shape {tensor.shape}, not {shapes[name].shape}")
            stream.write(as_bytes(tensor.cpu()))
            del tensor


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _header(shapes: Iterable[tuple[str, Tensor]]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, like in shapes:
        offsets = [start, start + like.nbytes]
        entries[name] = {
            "dtype": _DTYPE_NAMES[like.dtype],
            "shape": list(like.shape),
            "data_offsets": offsets,
        }
        start += like.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
