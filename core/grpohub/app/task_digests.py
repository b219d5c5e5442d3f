"""A digest of a split's tasks, whose cost does not grow with a lazy split's length.

Runs store these digests, so the way that they are computed must never change.
"""

import contextlib
import dataclasses
import datetime
import decimal
import functools
import itertools
import json
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pydantic
import xxhash

from grpohub.api.env import Env
from grpohub.rollout.tasks import Split
from grpohub.runs.checksums import checksum_of
from grpohub.runs.inputs import TasksRecord
from grpohub.types.content import IMAGE_TYPES
from grpohub.types.task import Task

SAMPLED_TASKS = 64
MAX_HASHED_BYTES = 2**28
"""Tasks may all hold one large object, which would otherwise be hashed again for each."""
IMAGE_KEYS = ("image", "image_url", "url", "path")


def tasks_record(env: Env, name: str, split: Split) -> TasksRecord | None:
    """None if the environment makes up new tasks whenever it is asked, and so has none to keep."""
    tasks = env.tasks(name)
    count = len(split)
    # A lazy sequence may know a hash of all its tasks, of which only a sample is built here.
    if isinstance(fingerprint := getattr(tasks, "fingerprint", None), str):
        return TasksRecord(count=count, digest=fingerprint)
    ends = (0, count - 1)
    images = _ImageDigests()
    if len(tasks) != count or any(
        _encoded(tasks[n], images) != _encoded(split[n], images) for n in ends
    ):
        return None
    sample = sorted({(count - 1) * n // (SAMPLED_TASKS - 1) for n in range(SAMPLED_TASKS)})
    built: Iterable[Task] = tasks if isinstance(tasks, list | tuple) else ()
    digest = xxhash.xxh3_128()
    # Only what goes into the digest counts towards the limit.
    hashed_bytes = images.hashed_pixel_bytes = 0
    for task in itertools.chain((split[index] for index in sample), built):
        encoded = _encoded(task, images)
        digest.update(encoded)
        hashed_bytes += len(encoded)
        if hashed_bytes + images.hashed_pixel_bytes > MAX_HASHED_BYTES:
            break
    return TasksRecord(count=count, digest=digest.hexdigest())


class _ImageDigests:
    """Knows the pictures in prompts by their content, since a path may change or be reused."""

    def __init__(self) -> None:
        self.hashed_pixel_bytes = 0
        self._of_file = functools.cache(_file_digest)

    def in_prompt(self, prompt: Any) -> Any:
        """The prompt with a digest in place of each PIL image and path in an image part."""
        if not isinstance(prompt, list):
            return prompt
        return [
            {**message, "content": list(map(self._in_part, message["content"]))}
            if isinstance(message, dict) and isinstance(message.get("content"), list | tuple)
            else message
            for message in prompt
        ]

    def _in_part(self, part: Any) -> Any:
        is_image = isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES
        return self._in_source(part) if is_image else part

    def _in_source(self, source: Any) -> Any:
        if isinstance(source, Mapping):
            return {k: self._in_source(v) if k in IMAGE_KEYS else v for k, v in source.items()}
        if isinstance(source, PIL.Image.Image):
            return self._of_pixels(source)
        if isinstance(source, str | os.PathLike) and not str(source).startswith("data:"):
            return self._of_file(os.fspath(source))
        return source

    def _of_pixels(self, image: PIL.Image.Image) -> Any:
        try:
            pixels = image.convert("RGBA").tobytes() if image.palette else image.tobytes()
        except (OSError, ValueError):
            # The episode that uses a damaged picture reports it.
            return None
        self.hashed_pixel_bytes += len(pixels)
        return image.mode, image.size, xxhash.xxh3_128_hexdigest(pixels)


def _file_digest(path: str) -> str:
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if (file := Path(path).expanduser()).is_file():
            return checksum_of(file).xxh3_128
    return path


def _encoded(task: Task, images: _ImageDigests) -> bytes:
    fields = {name: getattr(task, name, None) for name in ("id", "prompt", "answer", "data")}
    fields["prompt"] = images.in_prompt(fields["prompt"])
    return "\n".join(map(_as_json, fields.values())).encode()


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
