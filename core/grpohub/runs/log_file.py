"""Finding a run's `log.txt`, which never takes the place of a user's file."""

import itertools
import os
from pathlib import Path

HEADER = b"# What grpohub logged in this run. Times are local.\n"


def log_path(run: Path) -> Path:
    """`log.txt`, or if that is not grpohub's own, `log-2.txt` and so on. It may not exist yet."""
    names = itertools.chain(["log.txt"], (f"log-{number}.txt" for number in itertools.count(2)))
    paths = (run / name for name in names)
    return next(path for path in paths if not os.path.lexists(path) or _is_own(path))


def _is_own(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(HEADER)) == HEADER
    except OSError:
        return False
