"""Atomic writes: a crash or a full disk leaves a file either complete or unchanged."""

import os
import shutil
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from grpohub.errors import RunError, UsageError

PARTIAL = ".*.partial"
"""Matches files being written or removed. Readers ignore them, and resuming deletes them."""


class FolderLost(RunError):
    """A run's folder is gone, and what now has its name belongs to someone else."""


def partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_whole(path: Path, data: bytes | str, durable: bool = True) -> None:
    """Write a file atomically. `durable` calls fsync, so that it survives a power cut too."""
    draft = partial(path)
    try:
        draft.write_bytes(data.encode() if isinstance(data, str) else data)
        if durable:
            sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_folder(path: Path, tag: str = "") -> Iterator[Path]:
    """A draft to write into, which gets this name once it is complete and on disk.

    `tag` is added to the draft's name.
    """
    draft = partial(path.with_name(path.name + tag))
    try:
        draft.mkdir(parents=True, exist_ok=True)
        yield draft
        # safetensors makes files that only their owner can read. The folder's mode has the umask.
        mode = draft.stat().st_mode & 0o666
        for file in filter(Path.is_file, draft.rglob("*")):
            with suppress(OSError):  # Some file systems have no modes.
                file.chmod(mode)
            sync(file)
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def writing(run: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write to {run}: {error}") from error


def check_empty(out: Path, ignoring: Set[str] = frozenset()) -> None:
    if out.exists() and not (out.is_dir() and {path.name for path in out.iterdir()} <= ignoring):
        raise UsageError(f"{out} exists and is not an empty folder; choose another --out.")
