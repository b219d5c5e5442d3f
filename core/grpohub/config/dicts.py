"""Settings as nested dicts, before they are validated, and their dotted keys."""

from collections.abc import Mapping
from typing import Any

from grpohub.errors import UsageError

MAX_DEPTH = 16

SettingsDict = dict[str, Any]


def merge(*layers: Mapping[str, Any]) -> SettingsDict:
    """Later dicts win. Tables merge key by key."""
    merged: SettingsDict = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def nest(dotted: Mapping[str, Any]) -> SettingsDict:
    """Turn {"a.b": 1} into {"a": {"b": 1}}."""
    layers = []
    for key, value in dotted.items():
        parts = key.split(".")
        if len(parts) > MAX_DEPTH or not all(parts):
            raise UsageError(f"{key[:80]!r} is not a setting; keys look like batch.prompts.")
        for part in reversed(parts):
            value = {part: value}
        layers.append(value)
    return merge(*layers)


def flatten(layer: Mapping[str, Any], prefix: str = "") -> SettingsDict:
    """Turn {"a": {"b": 1}} into {"a.b": 1}."""
    flat: SettingsDict = {}
    for key, value in layer.items():
        inner = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if inner else {f"{prefix}{key}": value}
    return flat
