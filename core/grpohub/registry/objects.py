"""Names for Python objects that are given where the settings take a name."""

import re
from typing import Any, Self

_OBJECT_NAME = re.compile(r"<Python object: .*>")


def object_name(description: str) -> str:
    """What a run folder holds in place of an object. No installed part has such a name."""
    return f"<Python object: {description}>"


def is_object_name(value: object) -> bool:
    return isinstance(value, str) and bool(_OBJECT_NAME.fullmatch(value))


class NamedObject(str):
    """An object's name, which carries the object through the merging of settings."""

    target: Any

    @classmethod
    def of(cls, target: Any, description: str) -> Self:
        name = cls(object_name(description))
        name.target = target
        return name
