"""The chunks on disk, as Arrow files, and regular expressions over them."""

import itertools
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

import grpohub as gh
from grpohub_sec_search.data import Chunk

SHELF = 4096
"""Chunks in a file. A grep looks at its clock after each."""
GREP_SECONDS = 5.0

_LITERALS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")
_NESTED_REPEAT = re.compile(r"[+*}][^(]*\)[+*{]")


def write(chunks: Iterable[Chunk], folder: Path) -> set[str]:
    """Returns the ids."""
    ids, remaining = set[str](), iter(chunks)
    for number in itertools.count():
        if not (rows := list(itertools.islice(remaining, SHELF))):
            break
        table = pl.DataFrame(rows, schema=dict.fromkeys(Chunk._fields, pl.String), orient="row")
        table.write_ipc(folder / f"chunks-{number:06d}.arrow")
        ids.update(row.id for row in rows)
    return ids


class Shelves:
    """Chunks by row number."""

    def __init__(self, folder: Path) -> None:
        self._tables = [pl.read_ipc(path) for path in sorted(folder.glob("chunks-*.arrow"))]

    def __len__(self) -> int:
        return sum(map(len, self._tables))

    def __getitem__(self, row: int) -> Chunk:
        return Chunk(*self._tables[row // SHELF].row(row % SHELF))

    def searchable(self) -> Iterator[str]:
        """Each chunk's title and text."""
        return (f"{title} {text}" for table in self._tables for _, title, text in table.iter_rows())

    def grep(self, pattern: str, case_sensitive: bool, count: int) -> list[tuple[int, int]]:
        """The first rows whose text matches, each with the place of its first match.

        The engine (Rust's regex) never backtracks, and so has no look-around or back-references.
        """
        if _NESTED_REPEAT.search(_LITERALS.sub("x", pattern)):
            raise gh.ToolError("a repeat inside a repeated group, as in (a+)+, is not allowed")
        pattern, deadline = (
            pattern if case_sensitive else f"(?i){pattern}",
            time.monotonic() + GREP_SECONDS,
        )
        found: list[tuple[int, int]] = []
        try:
            for number, table in enumerate(self._tables):
                if time.monotonic() > deadline:
                    raise gh.ToolError(
                        f"the search took over {GREP_SECONDS:g} s; simplify the pattern"
                    )
                rows = table["text"].str.contains(pattern).arg_true()[: count - len(found)]
                texts = table["text"].gather(rows)
                for row, text, byte in zip(rows, texts, texts.str.find(pattern), strict=True):
                    found.append((number * SHELF + row, len(text.encode()[:byte].decode())))
                if len(found) == count:
                    break
        except pl.exceptions.PolarsError as error:
            reason = str(error).partition("\n\n")[0].rpartition("error: ")[2]
            raise gh.ToolError(f"the pattern cannot be used: {reason}") from None
        return found
