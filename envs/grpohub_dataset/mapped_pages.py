"""Letting go of the pages of a `datasets` table that reading has touched.

The table maps its files, and each touched page counts as this process's memory from then on.
"""

import bisect
import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_MAPS = Path("/proc/self/maps")


class MappedPages:
    """The files that an Arrow table maps. Outside Linux, none is found."""

    def __init__(self, table: Any) -> None:
        # While the table is held, no other memory can take the place of its mappings.
        self._table = table
        self._ranges: list[tuple[int, int]] = []
        if not _MAPS.exists():
            return
        chunks = (chunk for column in table.columns for chunk in column.iterchunks())
        held = sorted(b.address for chunk in chunks for b in chunk.buffers() if b and b.size)
        for line in _MAPS.read_bytes().splitlines():
            span, permissions, _, _, inode, *_ = line.split()
            start, end = (int(address, 16) for address in span.split(b"-"))
            holds_buffers = bisect.bisect_left(held, start) < bisect.bisect_left(held, end)
            # A page of a read-only file comes back as it was. Any other would lose its content.
            if holds_buffers and inode != b"0" and permissions.startswith(b"r--"):
                self._ranges.append((start, end - start))

    def release(self) -> None:
        for start, size in self._ranges:
            _release(start, size)


@contextmanager
def releasing_while_opening(datasets: Any) -> Iterator[None]:
    """Opening a table touches 64 KB for each of its batches, and many have only 1,000 rows.

    `datasets` has no option for this. A version without that function opens tables in its own way.
    """
    name = "_memory_mapped_arrow_table_from_file"
    original = getattr(datasets.table, name, None)
    if original is None or not _MAPS.exists():
        yield
        return
    setattr(datasets.table, name, _mapped_table)
    try:
        yield
    finally:
        setattr(datasets.table, name, original)


def _mapped_table(filename: str) -> Any:
    import pyarrow as pa

    mapping = pa.memory_map(filename).read_buffer()
    reader = pa.ipc.open_stream(mapping)
    batches = []
    for batch in reader:
        batches.append(batch)
        _release(mapping.address, mapping.size)
    return pa.Table.from_batches(batches, reader.schema)


def _release(start: int, size: int) -> None:
    ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
