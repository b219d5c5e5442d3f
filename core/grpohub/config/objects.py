"""The settings that are Python objects, which a run folder names but cannot keep."""

from collections.abc import Sequence
from typing import Any

from grpohub.config.layers import Layer, flatten
from grpohub.errors import UsageError
from grpohub.registry.objects import NamedObject, is_object_name


def given_objects(values: Layer) -> dict[str, Any]:
    """The objects among these values, by their names."""
    names = (value for value in flatten(values).values() if isinstance(value, NamedObject))
    return {str(name): name.target for name in names}


def object_keys(saved: Layer) -> list[str]:
    """The settings that have the name of an object, without the object."""
    return [
        key
        for key, value in flatten(saved).items()
        if is_object_name(value) and not isinstance(value, NamedObject)
    ]


def check_has_objects(values: Layer) -> None:
    """Refuse a run's `config.toml` without the objects that the run was made from."""
    if missing := object_keys(values):
        raise UsageError(
            f"the settings are those of a run made from Python objects ({listed(missing)}), which "
            "a file cannot hold. Pass the same objects from Python, or replace those settings."
        )


def listed(keys: Sequence[str]) -> str:
    return ", ".join(key.removesuffix(".name") for key in keys)
