"""A table's rows as tasks: validated at load, and kept pickled until one is needed."""

import functools
import hashlib
import logging
import pickle
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import grpohub as gh
from grpohub_dataset.columns import ColumnNames, as_answer, as_prompt, as_text
from grpohub_dataset.readers import Row

log = logging.getLogger("grpohub.dataset")


class TaskTable:
    def __init__(self, name: str, rows: Iterable[Row], wanted: ColumnNames) -> None:
        self._rows: list[bytes] = []
        resolve_columns = functools.cache(wanted.resolve)
        digests = bytearray()
        copies = Counter[bytes]()
        answered = set[bool]()
        for place, row in rows:
            try:
                prompt_column, answer_column, id_column = resolve_columns(tuple(row))
                answer = None if answer_column is None else as_answer(row[answer_column])
                prompt = as_prompt(row.pop(prompt_column))
                answered.add(answer is None)
                if len(answered) > 1:
                    raise ValueError("some rows have an answer and others have none")
                digests += (digest := _digest(prompt))
                if id_column is None or row.get(id_column) in (None, ""):
                    copies[digest] = copy = copies[digest] + 1
                    task_id = f"{digest.hex()}-{copy}" if copy > 1 else digest.hex()
                else:
                    task_id = as_text(row[id_column], "id")
                self._rows.append(pickle.dumps((task_id, prompt, answer, row)))
            except (ValueError, RecursionError) as error:
                raise gh.UsageError(f"{name}, {place}: {error}.") from None
        if not self._rows:
            raise gh.UsageError(f"{name} holds no tasks.")
        self._keys = np.frombuffer(digests, ">u8").astype(np.uint64)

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
        return gh.LazyTasks(len(indices), lambda n: gh.Task(*pickle.loads(self._rows[indices[n]])))


def _digest(prompt: str | list[dict[str, Any]]) -> bytes:
    text = prompt if isinstance(prompt, str) else " ".join(m["content"] for m in prompt)
    return hashlib.blake2b(" ".join(text.split()).encode(), digest_size=8).digest()
