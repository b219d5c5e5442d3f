"""Keeps TextArena's games away from the process's global state, so that they can run at once.

The games seed and draw from the global generators of `random` and NumPy, print, and download word
lists. Swapping the global generators' state would not do, because other threads draw from them too.
So the games' modules get proxies for those names, which act as the originals outside `isolated`.
"""

import builtins
import importlib
import logging
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import nltk
import numpy as np

log = logging.getLogger("grpohub.textarena")


class Generators:
    """One game's random number generators."""

    def __init__(self, seed: int) -> None:
        self.python = random.Random(seed)
        self.numpy = np.random.RandomState(seed)


_generators: ContextVar[Generators | None] = ContextVar("generators", default=None)


@contextmanager
def isolated(generators: Generators) -> Iterator[None]:
    """Inside, TextArena draws from these generators, prints to the log and downloads nothing."""
    token = _generators.set(generators)
    try:
        yield
    finally:
        _generators.reset(token)


def import_game(module_name: str) -> None:
    """Import a game's module, and put the proxies into it and into all of TextArena."""
    nltk.download = _download
    with isolated(Generators(0)):
        importlib.import_module(module_name)
    for name, module in list(sys.modules.items()):
        if name != module_name and not name.startswith("textarena."):
            continue
        names = vars(module)
        names["print"] = _print
        if names.get("random") is random:
            names["random"] = _RandomProxy(random, "python")
        if names.get("np") is np:
            names["np"] = _NumpyProxy()


class _RandomProxy:
    """Stands for a module whose functions are the methods of a global generator."""

    def __init__(self, module: ModuleType, generator: str) -> None:
        self._module = module
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        generator = getattr(_generators.get(), self._generator, self._module)
        return getattr(generator if hasattr(generator, name) else self._module, name)


class _NumpyProxy:
    random = _RandomProxy(np.random, "numpy")

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _print(*values: Any, **options: Any) -> None:
    if _generators.get() is None:
        builtins.print(*values, **options)
    else:
        log.debug("%s", " ".join(map(str, values)))


_nltk_download = nltk.download


def _download(*arguments: Any, **options: Any) -> bool:
    return _generators.get() is None and _nltk_download(*arguments, **options)
