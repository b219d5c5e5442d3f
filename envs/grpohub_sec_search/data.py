"""What every source of a corpus gives."""

import logging
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import grpohub as gh

log = logging.getLogger("grpohub.sec_search")


class Chunk(NamedTuple):
    """What the tools call a document."""

    id: str
    title: str
    text: str


@dataclass(frozen=True)
class Query:
    id: str
    text: str
    facts: list[list[str]]
    """For each fact, the ids of the chunks that state it. Any one of them will do."""

    @property
    def gold(self) -> set[str]:
        return set().union(*self.facts)


Splits = dict[str, list[Query]]


@dataclass(frozen=True)
class Corpus:
    chunks: Iterable[Chunk]
    """Read once, so that a large corpus need not fit in memory."""
    queries: Callable[[set[str]], Splits]
    """Gets the ids of all chunks, and gives the splits "train" and "eval"."""
    origin: str
    """Where the text and the queries come from."""


def is_held_out(name: str) -> bool:
    """A stable fifth of all names."""
    return zlib.crc32(name.encode()) % 5 == 0


def disjoint_splits(train: Sequence[Query], held_out: Sequence[Query]) -> Splits:
    """The splits, without the training queries that share a gold chunk with an evaluation query."""
    taken = set().union(*(query.gold for query in held_out))
    kept = [query for query in train if taken.isdisjoint(query.gold)]
    if train and not kept:
        raise gh.UsageError("every training query shares a gold chunk with an evaluation query.")
    if lost := len(train) - len(kept):
        reason = "they share a gold chunk with an evaluation query"
        log.warning("%d of %d training queries are left out: %s.", lost, len(train), reason)
    return {"train": kept, "eval": list(held_out)}


def from_clues(name: str, clues: Sequence[tuple[str, list[str]]]) -> Query:
    """A query with a line for each clue and its gold chunks."""
    lines = "".join(f"\n- {clue}" for clue, _ in clues)
    return Query(name, f"Find the filings for each clue:{lines}", [gold for _, gold in clues])
