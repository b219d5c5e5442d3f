"""The rows that are decoding, kept in arrays so that a decode step has no Python loop over them."""

import sys

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from grpohub.backends.local.sampling import rows
from grpohub.backends.local.sampling.rows import Row
from grpohub.model.token_masks import LogitMasks
from grpohub.model.tree import Ints
from grpohub.types.grammar import Matcher, next_masks

MIN_HEADROOM = 32
HEADROOM_SHARE = 0.25
"""A reply is expected to grow by this share of its length. So a row that starts again after a
preemption is likely to run for a time in proportion to what it cost to compute again."""


def headroom(sampled: ArrayLike, max_tokens: ArrayLike) -> Ints:
    """The free slots that a row should have when another is admitted."""
    expected = MIN_HEADROOM + (HEADROOM_SHARE * np.asarray(sampled)).astype(np.int64)
    # The last token of a reply is never fed to the model, and so needs no slot.
    return np.minimum(expected, np.subtract(max_tokens, sampled) - 1)


class RunningRows:
    """Each row has a table row while it runs. Its `Row` gets the sampled tokens when it leaves."""

    def __init__(self, max_rows: int) -> None:
        self._rows: dict[int, Row] = {}
        self._matchers: dict[int, Matcher] = {}
        """Those of the rows that follow a grammar."""
        self._free_table_rows = list(reversed(range(max_rows)))
        self.table_rows = np.zeros(0, dtype=np.int64)
        """The table rows in use, in the order of admission."""
        self._known_stops: set[frozenset[int]] = set()
        self._may_stop = np.zeros(1, dtype=np.bool_)
        """Whether a token id can end any row. The last entry stands for all larger ids."""
        self._temperatures = np.zeros(max_rows, dtype=np.float32)
        self._max_tokens = np.zeros(max_rows, dtype=np.int64)
        self._counts = np.zeros(max_rows, dtype=np.int64)
        # These are [sampled tokens, table rows], so that a step touches neighbouring memory.
        self._uniforms = np.zeros((0, max_rows), dtype=np.float32)
        self._tokens = np.zeros((0, max_rows), dtype=np.int32)
        self._logprobs = np.zeros((0, max_rows), dtype=np.float32)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def full(self) -> bool:
        return not self._free_table_rows

    def add(self, row: Row) -> int:
        """Start a row, or go on with a preempted one, and return its table row."""
        request = row.request
        if (missing := request.max_tokens - len(self._tokens)) > 0:
            padding = ((0, missing), (0, 0))
            self._uniforms = np.pad(self._uniforms, padding)
            self._tokens = np.pad(self._tokens, padding)
            self._logprobs = np.pad(self._logprobs, padding)
        table_row = self._free_table_rows.pop()
        self._rows[table_row] = row
        if row.matcher:
            self._matchers[table_row] = row.matcher
        self.table_rows = np.append(self.table_rows, table_row)
        self._watch_for(request.stop_ids)
        self._watch_for(request.last_ids_of_strings)
        self._temperatures[table_row] = request.temperature
        self._max_tokens[table_row] = request.max_tokens
        self._counts[table_row] = len(row.logprobs)
        self._tokens[: len(row.logprobs), table_row] = row.sampled_ids
        # Each row has its own random stream, so its tokens do not depend on its batch.
        uniforms = np.random.default_rng(request.seed).random(request.max_tokens)
        self._uniforms[: request.max_tokens, table_row] = 1 - uniforms
        return table_row

    def headroom(self, steps: int = sys.maxsize) -> int:
        """The sum of the rows' `headroom`, or of the slots that they need for this many steps."""
        slots = headroom(self._counts[self.table_rows], self._max_tokens[self.table_rows])
        return int(slots.clip(max=steps).sum())

    def sample(self, table_rows: Ints, logits: Tensor) -> tuple[Ints, np.ndarray]:
        """The next token of each of these rows, and its log-prob."""
        uniforms = self._uniforms[self._counts[table_rows], table_rows]
        matchers = list(map(self._matchers.get, table_rows.tolist())) if self._matchers else []
        if any(matchers):
            found = iter(next_masks([matcher for matcher in matchers if matcher]))
            masks = [next(found) if matcher else None for matcher in matchers]
            logits = LogitMasks.of(masks, logits.device).apply(logits)
        tokens, logprobs = rows.sample_tokens(logits, self._temperatures[table_rows], uniforms)
        for index, matcher in enumerate(matchers):
            if matcher:
                matcher.advance(int(tokens[index]))
        return tokens, logprobs

    def append(self, table_rows: Ints, tokens: Ints, logprobs: np.ndarray) -> NDArray[np.bool_]:
        """Record a token for each of these rows, and return which of them it finished."""
        counts = self._counts[table_rows]
        self._tokens[counts, table_rows] = tokens
        self._logprobs[counts, table_rows] = logprobs
        self._counts[table_rows] = counts + 1
        finished: NDArray[np.bool_] = counts + 1 == self._max_tokens[table_rows]
        for index in self._may_stop.take(tokens, mode="clip").nonzero()[0]:
            table_row = table_rows[index]
            sampled = self._tokens[: counts[index] + 1, table_row].tolist()
            finished[index] |= self._rows[table_row].request.is_stopped(sampled)
        return finished

    def remove(self, table_row: int) -> Row:
        """The row, with the tokens that it has sampled."""
        row = self._rows.pop(table_row)
        self._matchers.pop(table_row, None)
        new = slice(len(row.logprobs), self._counts[table_row])
        row.input = row.input.extended(self._tokens[new, table_row].tolist())
        row.logprobs += self._logprobs[new, table_row].tolist()
        self.table_rows = self.table_rows[self.table_rows != table_row]
        self._free_table_rows.append(table_row)
        return row

    def remove_all(self) -> list[Row]:
        """The rows in the order of their admission."""
        return [self.remove(table_row) for table_row in self.table_rows.tolist()]

    def _watch_for(self, ids: frozenset[int]) -> None:
        if ids and ids not in self._known_stops:
            self._known_stops.add(ids)
            missing = max(0, max(ids) + 2 - len(self._may_stop))
            self._may_stop = np.pad(self._may_stop, (0, missing))
            self._may_stop[list(ids)] = True
