"""A table's rows as tasks: validated at load, and kept pickled until one is needed."""

import hashlib
import json
import logging
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

import grpohub as gh
from grpohub_dataset.image_store import ImageStore, has_marks
from grpohub_dataset.messages import as_conversation
from grpohub_dataset.row_parser import ParsedRow, Prompt, prompt_text

log = logging.getLogger("grpohub.dataset")

MAX_PROMPT_BYTES = 8_000_000
"""The trainer's limit, which it would otherwise meet only when a step reaches that row."""


class TaskTable:
    def __init__(self, name: str, rows: Iterable[ParsedRow], images: ImageStore) -> None:
        self._images = images
        self._places: dict[int, str] = {}
        """The place of each row that has pictures."""
        self._rows: list[bytes] = []
        digests = bytearray()
        contents = bytearray()
        copies = Counter[bytes]()
        answered = set[bool]()
        for place, task_id, prompt, answer, data, _ in rows:
            answered.add(answer is None)
            if len(answered) > 1:
                raise gh.UsageError(f"{place}: some rows have an answer and others have none.")
            try:
                text = _text_within_limit(prompt)
            except ValueError as error:
                raise gh.UsageError(f"{place}: {error}.") from None
            if has_marks(text):
                self._places[len(self._rows)] = place
            digest = _digest(text)
            digests += digest
            if task_id is None:
                copies[digest] += 1
                copy = copies[digest]
                task_id = f"{digest.hex()}-{copy}" if copy > 1 else digest.hex()
            task = (task_id, prompt, answer, data)
            self._rows.append(pickle.dumps(task))
            contents += _content_digest(task)
        if not self._rows:
            raise gh.UsageError(f"{name} holds no tasks.")
        self._keys = np.frombuffer(digests, ">u8").astype(np.uint64)
        self._contents = np.frombuffer(contents, ">u8")

    def __len__(self) -> int:
        return len(self._rows)

    def everything(self) -> Sequence[gh.Task]:
        return self._tasks(np.ones(len(self._rows), bool))

    def split(self, share: float) -> dict[str, Sequence[gh.Task]]:
        """Hold out `share` of the prompts by hash. Each split gets at least one."""
        low = int(self._keys.min())
        high = int(self._keys.max())
        is_held_out = self._keys < min(max(int(share * 2**64), low + 1), high)
        return {"train": self._tasks(~is_held_out), "eval": self._tasks(is_held_out)}

    def without(self, other: "TaskTable") -> Sequence[gh.Task]:
        if (shared := np.isin(self._keys, other._keys)).all():
            raise gh.UsageError(
                "every prompt is in the evaluation set too, so none is left to train on."
            )
        if shared.any():
            log.warning(
                "%d rows are left out of training, since they are evaluated on.", shared.sum()
            )
        return self._tasks(~shared)

    def _tasks(self, chosen: Any) -> Sequence[gh.Task]:
        indices = np.flatnonzero(chosen)
        tasks = _Tasks(len(indices), lambda n: self._task(indices[n]))
        tasks.fingerprint = xxhash.xxh3_128_hexdigest(self._contents[indices].tobytes())
        return tasks

    def _task(self, index: int) -> gh.Task:
        task_id, prompt, answer, data = pickle.loads(self._rows[index])
        if self._places:
            place = self._places.get(index, "")
            # A row without a picture has messages too, so that rewards get one form for all.
            prompt = [
                {**message, "content": self._images.content(message["content"], place)}
                for message in as_conversation(prompt)
            ]
        return gh.Task(task_id, prompt, answer, data)


class _Tasks(gh.LazyTasks):
    fingerprint: str
    """A hash of every task, by which a resumed run notices even one changed row."""


def _content_digest(task: tuple[Any, ...]) -> bytes:
    """Equal values can have different pickles, so this hashes JSON."""
    return xxhash.xxh3_64_digest(_ENCODER.encode(task).encode())


def _without_address(value: Any) -> str:
    return re.sub(" at 0x[0-9a-fA-F]+", "", str(value))


_ENCODER = json.JSONEncoder(skipkeys=True, default=_without_address)


def _text_within_limit(prompt: Prompt) -> str:
    text = prompt_text(prompt)
    if (size := len(text.encode())) > MAX_PROMPT_BYTES:
        raise ValueError(
            f"the prompt has {size:,} bytes, over the limit of {MAX_PROMPT_BYTES:,}; shorten or "
            "remove it"
        )
    return text


def _digest(text: str) -> bytes:
    return hashlib.blake2b(" ".join(text.split()).encode(), digest_size=8).digest()
