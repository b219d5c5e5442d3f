"""The source files that a module's behaviour depends on, and their digests."""

import ast
import functools
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

MAX_FILES = 200
"""A part may come from a package of thousands of files. The nearest imports are followed first."""

_INSTALL_FOLDERS = ("site-packages", "dist-packages")


class SourceFile(NamedTuple):
    module: str
    path: Path
    digest: str
    """Of the code that is in the file now. Comments and layout do not count."""


class _Parsed(NamedTuple):
    digest: str
    imports: tuple[str, ...]
    """Dotted names, which may be relative. Those that name no module are harmless."""


def source_files(module: str, path: Path) -> dict[str, SourceFile]:
    """This module's file, and the files beside it or in its package that it imports in turn.

    The keys are paths from the folder that the files are imported from, so they survive a move.
    Imports are read from the text, which also finds those inside a function that has not yet run.
    """
    root = path.parents[module.count(".") + (path.name == "__init__.py")]
    own_package = module.partition(".")[0]
    found: dict[str, SourceFile] = {}
    waiting = [(module, path)]
    while waiting and len(found) < MAX_FILES:
        module, path = waiting.pop(0)
        key = path.relative_to(root).as_posix()
        if key in found:
            continue
        parsed = _read(path)
        found[key] = SourceFile(module, path, parsed.digest)
        for name in _absolute_imports(module, path, parsed):
            package = name.partition(".")[0]
            is_other_distribution = root.name in _INSTALL_FOLDERS and package != own_package
            if is_other_distribution or is_runtime(name):
                continue
            stem = root.joinpath(*name.split("."))
            candidates = (stem / "__init__.py", stem.with_suffix(".py"))
            waiting += [(name, file) for file in candidates if file.is_file()][:1]
    return dict(sorted(found.items()))


def current_digest(path: Path) -> str:
    return _read(path).digest


def is_runtime(module: str) -> bool:
    """Whether the module belongs to Python or to grpohub's core, and so to no part."""
    package = module.partition(".")[0]
    return package == "grpohub" or package in sys.stdlib_module_names


def is_installed(path: Path) -> bool:
    return any(folder in path.parts for folder in _INSTALL_FOLDERS)


def _absolute_imports(module: str, path: Path, parsed: _Parsed) -> Iterator[str]:
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for name in parsed.imports:
        try:
            yield importlib.util.resolve_name(name, package)
        except ImportError:
            # A relative import outside a package fails when it runs, and loads no file.
            continue


def _read(path: Path) -> _Parsed:
    try:
        return _parse(path.read_bytes())
    except OSError:
        return _Parsed("unreadable", ())


@functools.lru_cache(maxsize=512)
def _parse(source: bytes) -> _Parsed:
    try:
        tree = ast.parse(source)
        code = ast.unparse(tree).encode(errors="backslashreplace")
    except (SyntaxError, ValueError, RecursionError):
        return _Parsed(xxhash.xxh3_64_hexdigest(source), ())
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = "." * node.level + (node.module or "")
            prefix = f"{parent}." if node.module else parent
            imports += [parent, *(prefix + alias.name for alias in node.names)]
    return _Parsed(xxhash.xxh3_64_hexdigest(code), tuple(imports))
