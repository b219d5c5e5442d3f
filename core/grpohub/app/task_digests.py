"""A digest of a split's tasks, whose cost does not grow with a lazy split's length.

Runs store these digests, so the way that they are computed must never change.
"""

import dataclasses
import datetime
import decimal
import itertools
import json
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import PIL.Image
import pydantic
import xxhash

from grpohub.api.env import Env
from grpohub.rollout.tasks import Split
from grpohub.runs.inputs import TasksRecord
from grpohub.types.content import source_of
from grpohub.types.image_digests import source_digest
from grpohub.types.image_parts import image_parts, map_image_parts
from grpohub.types.task import Task

SAMPLED_TASKS = 64
MAX_HASHED_BYTES = 2**28
"""Tasks may all hold one large object, which would otherwise be hashed again for each."""


def tasks_record(env: Env, name: str, split: Split) -> TasksRecord | None:
    """None if the environment makes up new tasks whenever it is asked, and so has none to keep."""
    tasks = env.tasks(name)
    count = len(split)
    # A lazy sequence may know a hash of all its tasks, of which only a sample is built here.
    if isinstance(fingerprint := getattr(tasks, "fingerprint", None), str):
        return TasksRecord(count=count, digest=fingerprint)
    ends = (0, count - 1)
    if len(tasks) != count or any(_encoded(tasks[n]) != _encoded(split[n]) for n in ends):
        return None
    sample = sorted({(count - 1) * n // (SAMPLED_TASKS - 1) for n in range(SAMPLED_TASKS)})
    built: Iterable[Task] = tasks if isinstance(tasks, list | tuple) else ()
    digest = xxhash.xxh3_128()
    images = _ImageDigest()
    hashed_bytes = 0
    for task in itertools.chain((split[index] for index in sample), built):
        encoded = _encoded(task, images.add)
        digest.update(encoded)
        hashed_bytes += len(encoded)
        if hashed_bytes > MAX_HASHED_BYTES:
            break
    return TasksRecord(count=count, digest=digest.hexdigest(), images=images.result())


def task_digest(task: Task) -> str:
    images = _ImageDigest()
    return xxhash.xxh3_128_hexdigest(_encoded(task, images.add) + str(images.result()).encode())


class _ImageDigest:
    """One digest of the first pictures that it is given, which take `MAX_HASHED_BYTES`."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_128()
        self._hashed_bytes = 0

    def add(self, source: Any) -> None:
        if self._hashed_bytes <= MAX_HASHED_BYTES:
            digest, size = source_digest(source)
            self._digest.update(digest.encode())
            self._hashed_bytes += size

    def result(self) -> str | None:
        return self._digest.hexdigest() if self._hashed_bytes else None


def _encoded(task: Task, on_image: Callable[[Any], None] = lambda source: None) -> bytes:
    """The task without its pictures, each of which goes to `on_image`."""

    def plain(value: Any) -> Any:
        if isinstance(value, PIL.Image.Image):
            on_image(value)
        return _plain(value)

    encoder = json.JSONEncoder(sort_keys=True, skipkeys=True, default=plain)
    prompt = task.prompt
    if parts := image_parts(prompt):
        for part in parts:
            on_image(source_of(part))
        # A picture's path may differ between two starts, as that of a temporary file does.
        prompt = map_image_parts(lambda part: None, prompt)
    fields = (task.id, prompt, task.answer, task.data)
    return "\n".join(_as_json(value, encoder) for value in fields).encode()


def _as_json(value: Any, encoder: json.JSONEncoder | None = None) -> str:
    try:
        return (encoder or _ENCODER).encode(value)
    except (TypeError, ValueError, RecursionError):
        # It refers to itself, or has keys that cannot be sorted.
        return type(value).__name__


def _plain(value: Any) -> Any:
    """What JSON holds in place of a value. It must be the same in each process."""
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value))
    if isinstance(value, bytes | bytearray):
        return xxhash.xxh3_128_hexdigest(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping | pydantic.BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, numbers.Number | decimal.Decimal | datetime.date | range):
        return str(value)
    # The text of any other object may hold its address, or a temporary path.
    return type(value).__name__


_ENCODER = json.JSONEncoder(sort_keys=True, skipkeys=True, default=_plain)
