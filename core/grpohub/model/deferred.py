"""Parameters whose values stay on disk until they are needed, so that no process holds them all.

A deferred parameter has its real shape and dtype, takes no memory, and is NaN throughout. It is on
the CPU and not on the meta device, because PEFT would move a new adapter there and lose its values.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

Reader = Callable[[slice], Tensor]
"""Gives these rows of a parameter, as a new tensor."""

ALL_ROWS = slice(None)
_READER = "_grpohub_reader"


def deferred(like: Tensor, reader: Reader) -> nn.Parameter:
    """A parameter with the shape and dtype of `like`, whose values `reader` gives."""
    parameter = nn.Parameter(_placeholder(like.shape, like.dtype), like.requires_grad)
    set_reader(parameter, reader)
    return parameter


def reader_of(parameter: Tensor) -> Reader | None:
    """None if the parameter holds its values."""
    return getattr(parameter, _READER, None)


def set_reader(parameter: Tensor, reader: Reader | None) -> None:
    setattr(parameter, _READER, reader)


def values(parameter: Tensor) -> Tensor:
    """The values of any parameter. A deferred one is read, and stays deferred."""
    reader = reader_of(parameter)
    return parameter.detach() if reader is None else reader(ALL_ROWS).to(parameter.dtype)


def load(parameters: Iterable[Tensor], device: torch.device | str = "cpu") -> None:
    """Read those of the parameters that are deferred onto the device, one at a time."""
    for parameter in parameters:
        if reader_of(parameter):
            parameter.data = values(parameter).to(device)
            set_reader(parameter, None)


def load_rows(parameter: Tensor, rows: slice, device: torch.device) -> None:
    """Put a deferred parameter on the device with only these rows read. The others are garbage."""
    if reader := reader_of(parameter):
        partial = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        partial[rows] = reader(rows)
        parameter.data = partial
        set_reader(parameter, None)


def cast(parameter: Tensor, dtype: torch.dtype) -> None:
    """Change the dtype of any parameter. A deferred one is rounded when it is read."""
    if reader_of(parameter):
        parameter.data = _placeholder(parameter.shape, dtype)
    else:
        parameter.data = parameter.data.to(dtype)


def copy_of(parameter: Tensor) -> nn.Parameter:
    if reader := reader_of(parameter):
        return deferred(parameter, reader)
    return nn.Parameter(parameter.detach().clone(), parameter.requires_grad)


def _placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    value = math.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device="cpu").expand(shape)
