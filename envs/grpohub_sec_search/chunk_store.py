"""The chunks on disk, as a memory-mapped Arrow file, and regular expressions over them."""

import itertools
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa

import grpohub as gh
from grpohub_sec_search.data import Chunk

FILE = "chunks.arrow"
GREP_SECONDS = 5.0
# A grep looks at its clock between batches, and large counted repeats are what makes one slow.
CHUNKS_PER_BATCH = 1024
MAX_REPEATS = 250

_LITERALS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")
_NESTED_REPEAT = re.compile(r"(?:[+*]|,\})[^(]*\)[+*{]")
_COUNT = re.compile(r"(\)?)\{(?:\d*,)?\s*(\d+),?\}")


def write(chunks: Iterable[Chunk], folder: Path) -> set[str]:
    """Write the chunks as an Arrow file, and return their ids."""
    ids = set[str]()
    remaining = iter(chunks)
    schema = pa.schema(dict.fromkeys(Chunk._fields, pa.string_view()))
    with pa.ipc.new_file(str(folder / FILE), schema) as writer:
        while rows := list(itertools.islice(remaining, CHUNKS_PER_BATCH)):
            table = pl.DataFrame(rows, schema=dict.fromkeys(Chunk._fields, pl.String), orient="row")
            writer.write_table(table.rechunk().to_arrow(compat_level=pl.CompatLevel.newest()))
            ids.update(row.id for row in rows)
    return ids


def searchable(folder: Path) -> Iterator[str]:
    """Each chunk's title and text, with one batch in memory at a time."""
    with pa.OSFile(str(folder / FILE)) as file:
        yield from (f"{title} {text}" for t in _tables(file) for _, title, text in t.iter_rows())


def _tables(file: pa.NativeFile) -> Iterator[pl.DataFrame]:
    reader = pa.ipc.open_file(file)
    return (pl.DataFrame(reader.get_batch(n)) for n in range(reader.num_record_batches))


class ChunkStore:
    """Chunks by row number. All processes of a machine share the file's pages."""

    def __init__(self, folder: Path) -> None:
        # polars would copy the file into each process.
        self._tables = list(_tables(pa.memory_map(str(folder / FILE))))

    def __len__(self) -> int:
        return sum(map(len, self._tables))

    def __getitem__(self, row: int) -> Chunk:
        return Chunk(*self._tables[row // CHUNKS_PER_BATCH].row(row % CHUNKS_PER_BATCH))

    def grep(self, pattern: str, case_sensitive: bool, count: int) -> list[tuple[int, int]]:
        """The first rows whose text matches, each with the place of its first match.

        The engine (Rust's regex) never backtracks, and so has no look-around or back-references.
        """
        _check(pattern)
        pattern = pattern if case_sensitive else f"(?i){pattern}"
        deadline = time.monotonic() + GREP_SECONDS
        found = list[tuple[int, int]]()
        for number, table in enumerate(self._tables):
            if time.monotonic() > deadline:
                raise gh.ToolError(f"the search took over {GREP_SECONDS:g} s; simplify the pattern")
            first = number * CHUNKS_PER_BATCH
            texts = table["text"]
            found += [
                (first + row, place) for row, place in _matches(texts, pattern, count - len(found))
            ]
            if len(found) == count:
                break
        return found


def _check(pattern: str) -> None:
    shape = _LITERALS.sub("x", pattern)
    if _NESTED_REPEAT.search(shape):
        raise gh.ToolError("an open repeat inside a repeated group, as in (a+)+, is not allowed")
    repeats = 0
    for group, count in _COUNT.findall(shape):
        repeats = max(repeats, 1) * int(count) if group else repeats + int(count)
    if repeats > MAX_REPEATS:
        raise gh.ToolError(f"counted repeats must come to at most {MAX_REPEATS} in all")


def _matches(texts: pl.Series, pattern: str, count: int) -> list[tuple[int, int]]:
    try:
        rows = texts.str.contains(pattern).arg_true()[:count]
        hits = (
            zip(rows, texts.gather(rows), texts.gather(rows).str.find(pattern), strict=True)
            if len(rows)
            else ()
        )
        return [(row, len(text.encode()[:byte].decode())) for row, text, byte in hits]
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n\n")[0].rpartition("error: ")[2]
        raise gh.ToolError(f"the pattern cannot be used: {reason}") from None
