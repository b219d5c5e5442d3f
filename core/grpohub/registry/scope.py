"""What a name means in one run: a part of the user's own files, or an installed one."""

import inspect
import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from grpohub.api.env import Env
from grpohub.api.parts import mark_of
from grpohub.errors import UsageError, did_you_mean
from grpohub.registry.files import import_file, split_reference
from grpohub.registry.hookspecs import NOUNS
from grpohub.registry.registry import registry
from grpohub.registry.reloading import forget_edited_files

KIND_OF_MARK = {
    "reward": "rewards",
    "group_reward": "rewards",
    "advantage": "advantages",
    "loss": "losses",
}
_OBJECT_NAME = re.compile(r"<Python object: .*>")


def object_name(description: str) -> str:
    """What a run folder holds in place of an object. No installed part has such a name."""
    return f"<Python object: {description}>"


def is_object_name(value: object) -> bool:
    return isinstance(value, str) and bool(_OBJECT_NAME.fullmatch(value))


class Scope:
    """Finds parts by name. Once a file is imported, its other parts are found by name too."""

    def __init__(self, objects: Mapping[str, Any] = {}) -> None:
        """`objects` are the parts that were given as Python objects, by their names."""
        forget_edited_files()
        self._objects = dict(objects)
        self._files: list[ModuleType] = []
        self._packages: list[ModuleType] = []

    @classmethod
    def of_all(cls, scopes: Iterable["Scope"]) -> "Scope":
        """The union of scopes, for a part that a mix shares and any environment may define."""
        joined = cls()
        for scope in scopes:
            joined._objects |= scope._objects
            joined._files += scope._files
            joined._packages += scope._packages
        return joined

    def has_object(self, name: str) -> bool:
        return name in self._objects

    def env(self, source: str | type[Env]) -> type[Env]:
        """An environment's class. The rewards defined beside it need no registration."""
        found = self.find("envs", source) if isinstance(source, str) else source
        if not (inspect.isclass(found) and issubclass(found, Env)):
            raise UsageError(f"{source!r:.80} is not an environment: it must subclass grpohub.Env.")
        # An installed environment's module must not hide a clash between registered names.
        modules = self._packages if isinstance(source, str) else self._files
        modules += filter(None, map(inspect.getmodule, found.__mro__))
        return found

    def find(self, kind: str, name: str) -> Any:
        part = self.look_up(kind, name)
        marked = KIND_OF_MARK.get(mark_of(part) or "", kind)
        is_env = inspect.isclass(part) and issubclass(part, Env)
        if not callable(part) or marked != kind or (is_env and kind != "envs"):
            raise UsageError(f"{name!r} is not the {NOUNS[kind]} it is used as; it is {part!r}.")
        return part

    def look_up(self, kind: str, name: str) -> Any:
        """Whatever has this name, even if it is another kind of part."""
        if name in self._objects:
            return self._objects[name]
        if is_object_name(name):
            raise UsageError(f"the {NOUNS[kind]} {name} can only be given from Python.")
        if reference := split_reference(name):
            module = import_file(reference[0])
            self._files.append(module)
            if not hasattr(module, reference[1]):
                hint = did_you_mean(reference[1], (n for n in vars(module) if n[0] != "_"))
                raise UsageError(f"{reference[0]} defines no {reference[1]!r}{hint}")
            return getattr(module, reference[1])
        if part := _marked(self._files, kind, name):
            return part
        env_part = _marked(self._packages, kind, name)
        if env_part and not registry().claims(kind, name):
            return env_part
        registered = registry().find(kind, name)
        # The part defined beside the environment comes first, as it does in its author's tests.
        return env_part or registered


def _marked(modules: list[ModuleType], kind: str, name: str) -> Any:
    parts = (vars(module).get(name) for module in modules)
    return next((part for part in parts if KIND_OF_MARK.get(mark_of(part) or "") == kind), None)
