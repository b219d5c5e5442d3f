"""Lists of byte strings that stay in memory while they are small, and else go to an Arrow file.

The file is read a batch at a time and is not mapped, because every mapped page that was touched
counts as the process's memory.
"""

import bisect
import contextlib
import itertools
import json
import logging
import os
import threading
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import grpohub as gh
from grpohub_dataset import cache_folder, limits
from grpohub_dataset.values import first_line

log = logging.getLogger("grpohub.dataset")

_BYTES_PER_RECORD = 48
"""What Python needs to hold a record, beside its content."""


class _Batches:
    """Numbered batches of records. All are added before any is read."""

    def __init__(self) -> None:
        self.is_on_disk = False
        self.draft: Path | None = None
        self._in_memory: list[list[bytes]] = []
        self._count = 0
        self._bytes = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> list[bytes]:
        if not self.is_on_disk:
            return self._in_memory[number]
        try:
            with self._lock:
                return self._reader.get_batch(number).column(0).to_pylist()
        except (OSError, ValueError) as error:
            raise gh.RunError(
                f"the dataset's rows cannot be read back from {cache_folder.cache_folder()}: "
                f"{first_line(error)}. Delete that folder, and start again."
            ) from error

    def add(self, batch: list[bytes], size: int) -> int:
        self._in_memory.append(batch)
        self._count += 1
        self._bytes += size
        if self._bytes > limits.BATCH_BYTES:
            self.write()
        return self._count - 1

    def write(self) -> None:
        """Move the batches that are in memory to the disk."""
        import pyarrow as pa

        with self._explaining_a_full_disk():
            if not self.is_on_disk:
                self.draft = cache_folder.new_draft()
                self._held = pa.OSFile(str(self.draft))
                cache_folder.hold(self._held.fileno())
                self._sink = pa.OSFile(str(self.draft), "w")
                schema = pa.schema([("record", pa.large_binary())])
                self._writer = pa.ipc.new_file(self._sink, schema)
                self.is_on_disk = True
            for batch in self._in_memory:
                # `pa.array` would import pandas.
                offsets = array("q", itertools.accumulate(map(len, batch), initial=0))
                buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(batch))]
                column = pa.Array.from_buffers(pa.large_binary(), len(batch), buffers)
                self._writer.write_batch(pa.RecordBatch.from_arrays([column], ["record"]))
        self._in_memory.clear()

    def finish(self) -> None:
        if self.is_on_disk:
            self.write()
            with self._explaining_a_full_disk():
                self._writer.close()
                self._sink.close()
                self.read_from(str(self.draft))

    def read_from(self, path: str) -> None:
        import pyarrow as pa

        source = pa.OSFile(path)
        # The records are pickles, so another user's file could run any code.
        if self.draft is None and os.fstat(source.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        cache_folder.hold(source.fileno())
        self._reader = pa.ipc.open_file(source)
        self._lock = threading.Lock()
        self._count = self._reader.num_record_batches
        self.is_on_disk = True

    @contextlib.contextmanager
    def _explaining_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self.draft.parent if self.draft else cache_folder.cache_folder()
            raise gh.UsageError(
                f"the dataset's rows cannot be kept in {folder}: {first_line(error).rstrip('.')}. "
                "Set XDG_CACHE_HOME to a folder with room for them."
            ) from None


class Records(Sequence[bytes]):
    """One list of a `RecordFile`. Any thread may read it, once that file is finished."""

    def __init__(
        self, batches: _Batches, numbers: Sequence[int] = (), starts: Sequence[int] = (0,)
    ) -> None:
        self._batches = batches
        self.numbers = array("q", numbers)
        """The batches that hold this list."""
        self.starts = array("q", starts)
        """The index of each batch's first record, and then that of the next record."""
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._last_read: tuple[int, list[bytes]] = (-1, [])

    def __len__(self) -> int:
        return self.starts[-1] + len(self._waiting)

    def __getitem__(self, index: Any) -> Any:
        place = bisect.bisect_right(self.starts, index) - 1
        last_place, batch = self._last_read
        if place != last_place:
            batch = self._batches[self.numbers[place]]
            self._last_read = place, batch
        return batch[index - self.starts[place]]

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(map(self._batches.__getitem__, self.numbers))

    def append(self, record: bytes) -> None:
        self._waiting.append(record)
        self._waiting_bytes += len(record) + _BYTES_PER_RECORD
        if self._waiting_bytes > limits.RECORD_BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self.numbers.append(self._batches.add(self._waiting, self._waiting_bytes))
            self.starts.append(len(self))
            self._waiting = []
            self._waiting_bytes = 0


class RecordFile:
    """Lists of records by name. They are written within a `with` block, and read after it.

    It can be pickled, unless it is on disk.
    """

    def __init__(self) -> None:
        self.key: str | None = None
        """Set this within the block to keep the file in the cache, if it is on disk."""
        self.path: Path | None = None
        """Where the cache has kept it."""
        self._batches = _Batches()
        self._lists: dict[str, Records] = {}

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """None if the file is missing, damaged, or another user's."""
        if not os.path.isfile(path):  # noqa: PTH113  That of Path can raise.
            return None
        file = cls()
        batches = file._batches
        try:
            batches.read_from(str(path))
            index = json.loads(batches[len(batches) - 1][0])
        except (OSError, ValueError, gh.RunError):
            log.debug("%s cannot be read.", path, exc_info=True)
            return None
        file._lists = {name: Records(batches, *layout) for name, layout in index.items()}
        file.path = path
        return file

    @property
    def is_on_disk(self) -> bool:
        return self._batches.is_on_disk

    def __getitem__(self, name: str) -> Records:
        return self._lists.setdefault(name, Records(self._batches))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._finish()
        finally:
            # The file stays open, so one that is not kept is gone however the process ends.
            if self._batches.draft is not None:
                self._batches.draft.unlink(missing_ok=True)

    def _finish(self) -> None:
        for records in self._lists.values():
            records.flush()
        if self.is_on_disk:
            index = {name: (list(r.numbers), list(r.starts)) for name, r in self._lists.items()}
            self._batches.add([json.dumps(index).encode()], 0)
        self._batches.finish()
        if self.key is not None and self._batches.draft is not None:
            self.path = cache_folder.keep(self._batches.draft, self.key)
