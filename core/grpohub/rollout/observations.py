"""Checking what an environment's methods return, and turning observations into messages."""

import numbers
import os
import reprlib
from typing import Any

from grpohub.isolation.faults import Fault
from grpohub.isolation.image_thread import parse_off_loop
from grpohub.types.content import parse_content, to_content
from grpohub.types.image_parts import image_parts, map_image_parts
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


async def as_messages(observation: Any, task_id: str) -> list[Message]:
    try:
        return await parse_off_loop(parse_observation, observation, bool(image_parts(observation)))
    except ValueError as error:
        raise Fault(f"task {task_id!r}: {error}") from None


def with_files_read(messages: Any, prompt: Any) -> Any:
    """The messages, in which each part that names a file as the prompt does has that file's bytes.

    Raises `ValueError`.
    """
    files = [part for part in image_parts(prompt) if _is_path(part)]
    if not files or not image_parts(messages):
        return messages

    def read(part: Any) -> Any:
        return to_content(parse_content([part]))[0] if part in files else part

    return map_image_parts(read, messages)


def _is_path(part: Any) -> bool:
    sources = (part.get(key) for key in ("image", "path", "url"))
    return any(isinstance(source, str | os.PathLike) for source in sources)
