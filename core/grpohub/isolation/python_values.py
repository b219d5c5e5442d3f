"""Converting the values that pass between a `PythonSession`'s code and the host, within limits."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import PIL.Image
import pydantic_core

from grpohub.errors import UsageError

MAX_CHARS = 1_000_000
MAX_DEPTH = 100
CHARS_PER_ITEM = 10


def as_json_data(value: Any) -> Any:
    """The value as a tool gets it from a JSON call. Raises `TypeError` or `ValueError`."""
    _check_size(value)
    return json.loads(json.dumps(value, allow_nan=False, default=_set_as_list))


def as_return_value(function: str, value: Any) -> Any:
    """What a function returned, as the JSON data that the code gets."""

    def as_string(item: Any) -> str:
        if isinstance(item, PIL.Image.Image):
            raise UsageError(
                f"the function {function!r} returned a picture, which code in a PythonSession "
                "cannot hold. Put the picture in a message, and return a name for it."
            )
        return str(item)

    return pydantic_core.to_jsonable_python(value, fallback=as_string)


def as_output(value: Any) -> str:
    """The text for the value of the code's last expression."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    try:
        _check_size(value)
        return repr(value)
    except ValueError:  # `repr` also refuses an integer with thousands of digits.
        return "[the value is too large to show]"


def _set_as_list(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    raise TypeError("arguments must be strings, numbers, booleans, None, lists or dicts")


def _check_size(value: Any) -> None:
    """Refuse a value that is huge when written out, as nested lists that share their items are."""
    chars = 0
    pending = [(value, 0)]
    while pending:
        item, depth = pending.pop()
        children = _children(item)
        chars += len(item) if isinstance(item, str | bytes) else CHARS_PER_ITEM * len(children)
        if chars > MAX_CHARS or depth > MAX_DEPTH:
            raise ValueError(
                f"the arguments exceed {MAX_CHARS:,} characters or {MAX_DEPTH} levels of nesting"
            )
        pending += [(child, depth + 1) for child in children]


def _children(item: Any) -> Collection[Any]:
    # An instance of the code's own class arrives as a proxy with `attributes`.
    item = getattr(item, "attributes", item)
    if isinstance(item, Mapping):
        return [*item, *item.values()]
    is_container = isinstance(item, Collection) and not isinstance(item, str | bytes | range)
    return item if is_container else ()
