"""A table's rows as tasks: validated at load, and kept pickled until one is needed."""

import bisect
import hashlib
import json
import logging
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

import grpohub as gh
from grpohub_dataset.image_store import ImageStore, has_marks
from grpohub_dataset.messages import as_conversation
from grpohub_dataset.records import RecordFile
from grpohub_dataset.row_parser import ParsedRow, Prompt, prompt_text

log = logging.getLogger("grpohub.dataset")

MAX_PROMPT_BYTES = 8_000_000
"""The trainer's limit, which it would otherwise meet only when a step reaches that row."""
BLOCK_ROWS = 2**14
"""The digests of so many rows are one record. A row's place in its block fits in two bytes."""

_DIGESTS = np.dtype([("prompt", ">u8"), ("content", ">u8")])
Keys = NDArray[np.uint64]
"""The digests of some rows' prompts."""


def write_tasks(name: str, rows: Iterable[ParsedRow], file: RecordFile) -> None:
    """Write what a `TaskTable` reads."""
    tasks = file["tasks"]
    digests = bytearray()
    copies = _CopyCounter()
    answered = set[bool]()
    has_images = False
    for place, task_id, prompt, answer, data, _, locations in rows:
        answered.add(answer is None)
        if len(answered) > 1:
            raise gh.UsageError(f"{place}: some rows have an answer and others have none.")
        try:
            text = _text_within_limit(prompt)
        except ValueError as error:
            raise gh.UsageError(f"{place}: {error}.") from None
        digest = _digest(text)
        if task_id is None:
            copy = copies.add(digest)
            task_id = f"{digest.hex()}-{copy}" if copy > 1 else digest.hex()
        task = (task_id, prompt, answer, data)
        if has_marks(text):
            has_images = True
            tasks.append(pickle.dumps((*task, locations, place)))
        else:
            tasks.append(pickle.dumps((*task, {}, "")))
        if len(digests) == BLOCK_ROWS * _DIGESTS.itemsize:
            file["digests"].append(bytes(digests))
            digests.clear()
        digests += digest + _content_digest(task)
    if not tasks:
        raise gh.UsageError(f"{name} holds no tasks.")
    file["digests"].append(bytes(digests))
    file["summary"].append(pickle.dumps(has_images))


class TaskTable:
    def __init__(self, file: RecordFile, images: ImageStore) -> None:
        self._rows = file["tasks"]
        self._digests = file["digests"]
        self._has_images: bool = pickle.loads(file["summary"][0])
        self._images = images

    def __len__(self) -> int:
        return len(self._rows)

    def everything(self) -> Sequence[gh.Task]:
        return self._tasks(lambda keys: np.ones(len(keys), bool))

    def split(self, share: float, held_out: bool) -> Sequence[gh.Task]:
        """One side, when `share` of the prompts are held out by hash. Each gets at least one."""
        ends = [int(end) for keys in self._keys() for end in (keys.min(), keys.max())]
        limit = min(max(int(share * 2**64), min(ends) + 1), max(ends))
        return self._tasks(lambda keys: (keys < limit) == held_out)

    def without(self, other: "TaskTable") -> Sequence[gh.Task]:
        theirs = np.concatenate(list(other._keys()))
        theirs.sort()
        tasks = self._tasks(
            lambda keys: theirs.take(theirs.searchsorted(keys), mode="clip") != keys
        )
        if not tasks:
            raise gh.UsageError(
                "every prompt is in the evaluation set too, so none is left to train on."
            )
        if shared := len(self) - len(tasks):
            log.warning("%d rows are left out of training, since they are evaluated on.", shared)
        return tasks

    def _blocks(self) -> Iterator[NDArray[np.void]]:
        return (np.frombuffer(block, _DIGESTS) for block in self._digests)

    def _keys(self) -> Iterator[Keys]:
        return (block["prompt"].astype(np.uint64) for block in self._blocks())

    def _tasks(self, is_chosen: Callable[[Keys], NDArray[np.bool]]) -> Sequence[gh.Task]:
        fingerprint = xxhash.xxh3_128()
        chosen = []
        starts = [0]
        for block in self._blocks():
            places = np.flatnonzero(is_chosen(block["prompt"].astype(np.uint64)))
            fingerprint.update(block["content"][places].tobytes())
            chosen.append(places.astype(np.uint16))
            starts.append(starts[-1] + len(places))

        def task(number: int) -> gh.Task:
            block = bisect.bisect_right(starts, number) - 1
            return self._task(block * BLOCK_ROWS + int(chosen[block][number - starts[block]]))

        tasks = _Tasks(starts[-1], task)
        tasks.fingerprint = fingerprint.hexdigest()
        return tasks

    def _task(self, index: int) -> gh.Task:
        task_id, prompt, answer, data, locations, place = pickle.loads(self._rows[index])
        if self._has_images:
            # A row without a picture has messages too, so that rewards get one form for all.
            prompt = [
                {**message, "content": self._images.content(message["content"], locations, place)}
                for message in as_conversation(prompt)
            ]
        return gh.Task(task_id, prompt, answer, data)


class _Tasks(gh.LazyTasks):
    fingerprint: str
    """A hash of every task, by which a resumed run notices even one changed row."""


class _CopyCounter:
    """Counts digests in 12 bytes each, where a `Counter` takes over 100."""

    def __init__(self) -> None:
        self._seen = defaultdict[bytes, bytearray](bytearray)
        """Each digest and then its count, end to end, under the digest's first two bytes."""

    def add(self, digest: bytes) -> int:
        """How often the digest has come, this time included."""
        seen = self._seen[digest[:2]]
        if (start := seen.find(digest)) < 0:
            seen += digest + b"\1\0\0\0"
            return 1
        counter = slice(start + len(digest), start + len(digest) + 4)
        count = int.from_bytes(seen[counter], "little") + 1
        seen[counter] = count.to_bytes(4, "little")
        return count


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
    # Splitting is slow, and the space is the only white space that counts as printable.
    if not text.isprintable() or "  " in text:
        text = " ".join(text.split())
    return hashlib.blake2b(text.strip().encode(), digest_size=8).digest()
