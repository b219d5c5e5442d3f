"""A digest of a split's tasks, whose cost does not grow with a lazy split's length.

Runs store these digests, so the way that they are computed must never change.
"""

import dataclasses
import datetime
import decimal
import itertools
import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pydantic
import xxhash

from grpohub.api.env import Env
from grpohub.rollout.tasks import Split
from grpohub.runs.inputs import TasksRecord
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
    hashed_bytes = 0
    for task in itertools.chain((split[index] for index in sample), built):
        encoded = _encoded(task)
        digest.update(encoded)
        hashed_bytes += len(encoded)
        if hashed_bytes > MAX_HASHED_BYTES:
            break
    return TasksRecord(count=count, digest=digest.hexdigest())


def _encoded(task: Task) -> bytes:
    fields = ("id", "prompt", "answer", "data")
    return "\n".join(_as_json(getattr(task, name, None)) for name in fields).encode()


def _as_json(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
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
