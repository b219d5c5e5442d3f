"""The folder in which large datasets' rows are kept, and what is deleted from it.

A file gets its name only when it is complete, so no run waits for another.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

from grpohub_dataset import limits

KEPT_SECONDS = 30 * 24 * 3600
DRAFT_SECONDS = 60
"""An older draft that no process holds was left by one that was killed."""

_DRAFT = ".grpohub-draft"


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "grpohub", "datasets").absolute()


def kept_file(key: str) -> Path:
    return cache_folder() / f"{key}.arrow"


def new_draft() -> Path:
    """An empty file that only this user can read. Raises OSError if no folder takes it."""
    with contextlib.suppress(OSError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room()
        return _empty_file(cache_folder())
    # A container's home may be read-only. Unlike /tmp, /var/tmp is not kept in memory.
    with contextlib.suppress(OSError):
        return _empty_file(Path(os.environ.get("TMPDIR") or "/var/tmp"))
    return _empty_file(Path(tempfile.gettempdir()))


def keep(draft: Path, key: str) -> Path | None:
    """Give a complete draft its name. None if it cannot be kept."""
    if draft.parent != cache_folder():
        return None
    try:
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        # Another run may have been quicker. Replacing its file would be the same as deleting it.
        return kept_file(key) if _is_held(kept_file(key)) else draft.replace(kept_file(key))
    except OSError:
        return None


def hold(descriptor: int) -> None:
    """Mark an open file as used now, and spare it until it is closed.

    A deleted file can still be read, but not if another machine has deleted it over NFS.
    """
    with contextlib.suppress(OSError):  # Some file systems have no locks.
        os.utime(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def _empty_file(folder: Path) -> Path:
    for draft in folder.glob(f"*{_DRAFT}"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime >= DRAFT_SECONDS and not _is_held(draft):
                draft.unlink()
    descriptor, name = tempfile.mkstemp(_DRAFT, dir=folder)
    os.close(descriptor)
    return Path(name)


def _make_room() -> None:
    """Delete the least recently used files that are over the limit."""
    found = {}
    for path in cache_folder().glob("*.arrow"):
        with contextlib.suppress(OSError):  # Another run may delete it at the same time.
            found[path] = path.stat()
    total = sum(status.st_size for status in found.values())
    room = min(limits.MAX_CACHE_BYTES, (shutil.disk_usage(cache_folder()).free + total) // 2)
    for path in sorted(found, key=lambda path: found[path].st_mtime, reverse=True):
        is_recent = time.time() - found[path].st_mtime < KEPT_SECONDS
        if (is_recent and found[path].st_size <= room) or _is_held(path):
            room -= found[path].st_size
        else:
            with contextlib.suppress(OSError):
                path.unlink()


def _is_held(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
