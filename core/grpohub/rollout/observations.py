"""Checking what an environment's methods return, and turning observations into messages."""

import numbers
import reprlib
from typing import Any

from grpohub.isolation.faults import Fault
from grpohub.types.message_parser import parse_observation
from grpohub.types.messages import Message


def checked_solution(reply: Any) -> str | None:
    if not isinstance(reply, str | None):
        raise Fault(f"it returned {reprlib.repr(reply)}, not a string")
    return reply


def snapshot(info: dict[str, Any]) -> dict[str, Any]:
    """A copy of plain data. Other objects may be costly to copy, so only their types are named."""

    def plain(value: Any) -> Any:
        if isinstance(value, str | bytes | numbers.Number | None):
            return value
        if isinstance(value, dict):
            return {key: plain(item) for key, item in list(value.items())}
        for container in (list, tuple, set, frozenset):
            if isinstance(value, container):
                return container(map(plain, list(value)))
        return f"<{type(value).__name__}>"

    try:
        return plain(info)
    except RecursionError:
        return {}


def unpack(result: Any, *names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise Fault(f"it must return ({', '.join(names)}), not {reprlib.repr(result)}")
    if not isinstance(result[-1], dict):
        raise Fault(f"its info must be a dict, not {reprlib.repr(result[-1])}")
    return result


def as_messages(observation: Any) -> list[Message]:
    try:
        return parse_observation(observation)
    except ValueError as error:
        raise Fault(str(error)) from None
