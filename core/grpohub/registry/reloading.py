"""When a process reads its inputs again: between two calls, and never during one."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grpohub.api.env import forget_loads
from grpohub.registry.source_files import SourceFile, current_digest, source_files

_holders: list[object] = []
_watched: dict[str, list[SourceFile]] = {}
"""For each module that was named by its path, the files as they were when it was imported."""


@contextmanager
def holding_inputs() -> Iterator[None]:
    """Nothing is read again within this block, so a run or a study sees one version of it all.

    What environments have loaded is freed when the outermost block ends.
    """
    _holders.append(holder := object())
    try:
        yield
    finally:
        _holders.remove(holder)
        load_anew()


def load_anew() -> None:
    """Environments read their data again, unless a run is using what they have loaded."""
    if not _holders:
        forget_loads()


def watch(module: str, path: Path) -> None:
    """Call this as the file is imported."""
    _watched[module] = list(source_files(module, path).values())


def forget_edited_files() -> None:
    """The next use of a file that was edited, or that imports an edited one, imports it again."""
    if _holders:
        return
    for module, files in list(_watched.items()):
        edited = [file.module for file in files if current_digest(file.path) != file.digest]
        if not edited:
            continue
        del _watched[module]
        sys.modules.pop(module, None)
        if edited != [module]:
            # The others may hold names that they imported from the edited file.
            for file in files:
                _forget(file)
        importlib.invalidate_caches()


def _forget(file: SourceFile) -> None:
    imported_from = getattr(sys.modules.get(file.module), "__file__", None)
    if imported_from is None or Path(imported_from).resolve() != file.path.resolve():
        return
    del sys.modules[file.module]
    # Python would reuse the bytecode of a file that has kept its size and its second.
    with suppress(OSError):
        Path(importlib.util.cache_from_source(imported_from)).unlink()
