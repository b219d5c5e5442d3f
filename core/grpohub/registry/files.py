"""Parts named as `path/to/file.py:Object`, with nothing installed."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle

from grpohub.errors import UsageError, blame
from grpohub.registry.reloading import watch

MODULE_PREFIX = "grpohub_file_"

running: list[Path] = []
"""The files that are being imported right now."""


def split_reference(name: str) -> tuple[Path, str] | None:
    """The absolute path and the object's name, or None if `name` is not a file reference."""
    if name.endswith(".py"):
        raise UsageError(f"{name!r} names a file but nothing in it; write {name}:Name.")
    path, _, attribute = name.rpartition(":")
    return (Path(path).expanduser().resolve(), attribute) if path.endswith(".py") else None


def label_of(name: str) -> str:
    """What a part is called in logs: its name, or for a file reference the object's."""
    reference = split_reference(name)
    return reference[1] if reference else name


def absolute(name: str) -> str:
    """The name with any file path made absolute, so that it works from any directory."""
    reference = split_reference(name)
    return f"{reference[0]}:{reference[1]}" if reference else name


def module_name(path: Path) -> str:
    # The digest keeps two files of one name apart, and away from installed modules.
    return f"{MODULE_PREFIX}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def import_file(path: Path) -> ModuleType:
    """Run a file as a module, once until it is edited. It can import the files beside it."""
    name = module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    if not path.is_file():
        raise UsageError(f"there is no file {path}; check the path before the colon.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    watch(name, path)
    running.append(path)
    try:
        with blame(f"{path} failed to load"):
            # Cached bytecode would hide an edit that keeps the file's size and its second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except UsageError:
        del sys.modules[name]
        raise
    finally:
        running.pop()
    cloudpickle.register_pickle_by_value(module)  # an isolated worker cannot import it by name
    return module
