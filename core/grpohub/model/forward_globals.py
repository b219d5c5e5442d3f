"""Replacing the functions that one layer's `forward` calls by name. Its class stays as it is."""

import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

from torch import nn


def forward_global(layer: nn.Module, name: str) -> Any:
    """What the layer's own `forward` means by this name, or None if it does not use the name."""
    forward = inspect.unwrap(type(layer).forward)
    if not inspect.isfunction(forward) or name not in forward.__code__.co_names:
        return None
    return forward.__globals__.get(name)


def replace_in_forward(layer: nn.Module, replacements: Mapping[str, Any]) -> None:
    """Give the layer a copy of its class's `forward` in which these names have new meanings."""
    forward = inspect.unwrap(type(layer).forward)
    namespace = {**forward.__globals__, **replacements}
    copy = types.FunctionType(
        forward.__code__, namespace, forward.__name__, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    layer.forward = functools.partial(copy, layer)
