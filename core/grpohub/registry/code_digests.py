"""Digests of the code behind a part, such as a reward or an environment's class."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from grpohub.api.parts import Reward
from grpohub.registry.source_files import SourceFile, is_installed, is_runtime, source_files

SCRIPT = "the script or notebook"
"""Stands for the part's definitions in `__main__`, where the other keys are files."""

_SCALARS = (str, bytes, int, float, type(None))
_CONTAINERS = (list, set, dict)

_imported: dict[str, tuple[object, str]] = {}
"""Each module's spec and digest when it was first seen. Reloading a module gives it a new spec."""


def code_digests(part: object) -> dict[str, str]:
    """A digest for each file that the part's code is in or imports.

    A script also holds the call that trains, whose edits change no part, and a notebook has no
    file. So there only the functions, classes and constants that the part uses count.
    """
    walk = _Walk()
    walk.visit(part, is_part=True)
    digests = {
        key: _running_digest(file)
        for module, path in sorted(walk.modules.items())
        for key, file in source_files(module, path).items()
    }
    if walk.script:
        text = "\n".join(walk.script).encode(errors="backslashreplace")
        digests[SCRIPT] = xxhash.xxh3_64_hexdigest(text)
    return digests


def _running_digest(file: SourceFile) -> str:
    """An edit counts only once Python has imported the file again, since the old code runs on."""
    spec = getattr(sys.modules.get(file.module), "__spec__", None)
    if spec is None:
        return file.digest
    if file.module not in _imported or _imported[file.module][0] is not spec:
        _imported[file.module] = (spec, file.digest)
    return _imported[file.module][1]


class _Walk:
    """Follows a part to the modules that define it, and to what it uses of the script."""

    def __init__(self) -> None:
        self.modules: dict[str, Path] = {}
        self.script: list[str] = []
        self._seen: dict[int, object] = {}

    def visit(self, value: Any, is_part: bool = False) -> None:
        """Of installed packages, only those count that the part itself comes from."""
        if _is_constant(value) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, ModuleType):
            self._add_module(value.__name__, is_part)
        elif isinstance(value, FunctionType):
            self._visit_function(value, is_part)
        elif inspect.isclass(value):
            self._visit_class(value, is_part)
        else:
            if isinstance(value, functools.partial):
                self.script.append(_as_text((value.args, value.keywords)))
            self.visit(type(value), is_part)
            for inner in _wrapped_by(value):
                self.visit(inner, is_part)

    def _visit_function(self, function: FunctionType, is_part: bool) -> None:
        # `functools.wraps` changes `__module__`, but not the globals.
        module = function.__globals__.get("__name__", "__main__")
        enclosed = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The variable has no value yet.
                enclosed[name] = cell.cell_contents
        self.visit(getattr(function, "__wrapped__", None), is_part)
        if module != "__main__":
            self._add_module(module, is_part)
            # An adapter or a decorator holds the function that does the work.
            for value in filter(callable, enclosed.values()):
                self.visit(value, is_part)
            return
        codes = list(_nested_code(function.__code__))
        for code in codes:
            constants = tuple(c for c in code.co_consts if not isinstance(c, CodeType))
            self.script.append(f"{code.co_code.hex()} {code.co_names} {_as_text(constants)}")
        self.script.append(_as_text((function.__defaults__, function.__kwdefaults__)))
        names = sorted({name for code in codes for name in code.co_names} & {*function.__globals__})
        self._visit_variables({name: function.__globals__[name] for name in names} | enclosed)

    def _visit_class(self, cls: type, is_part: bool) -> None:
        for base in cls.__mro__:
            if base.__module__ == "__main__":
                self._visit_variables(dict(vars(base)))
            else:
                self._add_module(base.__module__, is_part)

    def _visit_variables(self, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            # A list or a dict is often a log or a cache, unless it is named as a constant.
            is_data = _is_constant(value) or (isinstance(value, _CONTAINERS) and name.isupper())
            if is_data and not name.startswith("__"):
                self.script.append(f"{name} = {_as_text(value)}")
            self.visit(value)

    def _add_module(self, name: str, is_part: bool) -> None:
        file = getattr(sys.modules.get(name), "__file__", None)
        if name == "__main__" or is_runtime(name) or not str(file).endswith(".py"):
            return
        path = Path(str(file)).absolute()
        # Gymnasium gives every environment its base class.
        if (is_part or not is_installed(path)) and name.partition(".")[0] != "gymnasium":
            self.modules[name] = path


def _wrapped_by(value: Any) -> Iterator[Any]:
    """The callables that an object hands its work to."""
    if isinstance(value, functools.partial):
        yield value.func
        yield from filter(callable, (*value.args, *value.keywords.values()))
    elif isinstance(value, MethodType | classmethod | staticmethod):
        yield value.__func__
        yield getattr(value, "__self__", None)
    elif isinstance(value, functools.cached_property):
        yield value.func
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, Reward):
        yield value.source
    elif isinstance(value, dict | list | tuple):
        yield from filter(callable, value.values() if isinstance(value, dict) else value)
    elif callable(value):
        yield inspect.getattr_static(value, "__wrapped__", None)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, (*_SCALARS, re.Pattern))


def _as_text(value: Any, depth: int = 8) -> str:
    """Text that is the same in each process, which a set's order and an address are not."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if not depth or not isinstance(value, (*_CONTAINERS, tuple, frozenset)):
        return type(value).__name__
    items = value.items() if isinstance(value, dict) else value
    texts = [_as_text(item, depth - 1) for item in items]
    return f"[{', '.join(texts if isinstance(value, list | tuple) else sorted(texts))}]"
