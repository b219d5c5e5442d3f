"""Pickling between the run and its workers.

What has a name goes by it, so that the other process imports its own copy: a module may hold
clients and locks, which do not pickle. Only the definitions of a script or a notebook go by value.
"""

import functools
import io
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from grpohub.errors import UsageError
from grpohub.registry.files import MODULE_PREFIX, import_file

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its arguments, which give an object in the other process."""

_script_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""The classes of the run's `__main__` that workers have been sent."""


def dumps_for_worker(value: Any, what: str = "a task", recipes: Mapping[int, Recipe] = {}) -> bytes:
    pickler = PicklerForWorker(recipes)
    pickler.add(value, what)
    return pickler.file.getvalue()


def dumps_for_run(value: Any) -> bytes:
    pickler = _PicklerForRun()
    try:
        pickler.dump(value)
    except Exception as error:
        raise UsageError(
            f"with rollout.workers, an episode must be picklable, with its task and its messages: "
            f"{error}. Keep such objects on the environment, or in `info`."
        ) from error
    return pickler.file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, recipes: Mapping[int, Recipe] = {}) -> None:
        """`recipes` take the place of the objects with those ids."""
        self.file = io.BytesIO()
        self.recipes = dict(recipes)
        super().__init__(self.file)

    def reducer_override(self, value: Any) -> Any:
        recipe = self.recipes.get(id(value))
        if recipe is None and isinstance(value, type | FunctionType | ModuleType):
            recipe = _in_users_file(value) or self._in_script(value)
        return recipe or super().reducer_override(value)

    def _in_script(self, value: Any) -> Recipe | None:
        raise NotImplementedError


class PicklerForWorker(_Pickler):
    """One `Unpickler` loads its values in turn. What they share here, they then share there."""

    def add(self, value: Any, what: str) -> None:
        try:
            self.dump(value)
        except Exception as error:
            raise UsageError(
                f"with rollout.workers, {what} must be picklable, with all that it refers to: "
                f"{error}. Make such objects in an environment's `load` or a reward's `__init__`, "
                "or move the code from the script to a file of its own, which each worker imports."
            ) from error

    def _in_script(self, value: Any) -> None:
        if _is_script_class(value):
            _script_classes[value.__qualname__] = value


class _PicklerForRun(_Pickler):
    def _in_script(self, value: Any) -> Recipe | None:
        # Sent back by value, a class would replace the original's methods and their globals.
        return (_script_class, (value.__qualname__,)) if _is_script_class(value) else None


def _is_script_class(value: Any) -> bool:
    is_in_script = isinstance(value, type) and value.__module__ == "__main__"
    return is_in_script and "<locals>" not in value.__qualname__


def _script_class(name: str) -> type:
    return _script_classes[name]


def _in_users_file(value: Any) -> Recipe | None:
    """The recipe for a file that was named as `file.py:Name`, or for a definition in it."""
    is_module = isinstance(value, ModuleType)
    name = str(value.__name__ if is_module else value.__module__)
    if not name.startswith(MODULE_PREFIX) or name not in sys.modules:
        return None
    module = sys.modules[name]
    attributes = [] if is_module else value.__qualname__.split(".")
    found: Any = module
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return (_find_in_file, (module.__file__, attributes)) if found is value else None


def _find_in_file(path: str, attributes: list[str]) -> Any:
    return functools.reduce(getattr, attributes, import_file(Path(path)))
