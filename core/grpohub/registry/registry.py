"""Discovery of installed plugins, and look-up of their parts by name."""

import functools
import logging
import pkgutil
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import pluggy

from grpohub.errors import UsageError, blame, describe, did_you_mean
from grpohub.registry import hookspecs
from grpohub.registry.hookspecs import NOUNS

log = logging.getLogger(__name__)

BUNDLED = "grpohub"
"""The distribution whose names give way to a plugin's, so that a release cannot break one."""


@dataclass(frozen=True)
class Entry:
    """One name that one distribution offers."""

    kind: str
    name: str
    distribution: str
    target: Any
    """The object, or "module:attribute"."""

    def load(self) -> Any:
        if not isinstance(self.target, str):
            return self.target
        with blame(f"{NOUNS[self.kind]} {self.name!r} of {self.distribution} failed to load"):
            return pkgutil.resolve_name(self.target)

    def answers_to(self, name: str) -> bool:
        name = name.removeprefix(f"{self.distribution}/")
        return name.startswith(self.name) if self.name.endswith(":") else name == self.name


@dataclass(frozen=True)
class Failure:
    """A hook module, or one of its hooks, that raised."""

    distribution: str
    plugin: str
    error: str


class Registry:
    """Everything that the installed distributions offer. One plugin's fault spares the others."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.failures: list[Failure] = []
        self._noted: set[tuple[str, str]] = set()
        self._manager = pluggy.PluginManager("grpohub")
        self._manager.add_hookspecs(hookspecs)
        # pluggy's own loader skips a repeated entry-point name and stops at the first error.
        for distribution, points in sorted(_entry_points().items()):
            # The short way to register is an entry point in a group such as `grpohub.envs`.
            for kind in NOUNS:
                named = {p.name: p.value for p in points if p.group == f"grpohub.{kind}"}
                self._offer(kind, distribution, named)
            for point in points:
                if point.group == "grpohub":
                    with self._contained(distribution, point.value):
                        self._add(distribution, point.value, point.load())

    def names(self, kind: str) -> list[str]:
        return sorted({entry.name for entry in self.entries if entry.kind == kind})

    def claims(self, kind: str, name: str) -> list[Entry]:
        """The parts that this name may mean. A plugin's hides a bundled one."""
        offers = self._offers(kind, name)
        return [entry for entry in offers if entry.distribution != BUNDLED] or offers

    def shadowing(self, entry: Entry) -> list[str]:
        """The distributions whose part is found under this bundled part's name."""
        claims = self.claims(entry.kind, entry.name) if entry.distribution == BUNDLED else []
        return [claim.distribution for claim in claims if claim.distribution != BUNDLED]

    def bundled_name(self, kind: str, name: str) -> str:
        """A name that finds the bundled part, even if a plugin has taken this one."""
        is_shadowed = len(self.claims(kind, name)) < len(self._offers(kind, name))
        return f"{BUNDLED}/{name}" if is_shadowed else name

    def is_bundled(self, env: type) -> bool:
        return env.__module__.partition(".")[0] in self.bundled_packages()

    def bundled_packages(self) -> set[str]:
        """The packages of the bundled parts, which change when grpohub is upgraded."""
        targets = (str(entry.target) for entry in self.entries if entry.distribution == BUNDLED)
        return {target.partition(".")[0] for target in targets}

    def find(self, kind: str, name: str) -> Any:
        """Import and return the one part that has this name."""
        noun = NOUNS[kind]
        claims = self.claims(kind, name)
        if not claims:
            hint = did_you_mean(name, self.names(kind))
            raise UsageError(
                f"unknown {noun} {name!r}{hint} See: grpohub list{self.failure_note()}"
            )
        if len(claims) > 1:
            choices = " or ".join(repr(f"{entry.distribution}/{name}") for entry in claims)
            raise UsageError(f"more than one package offers the {noun} {name!r}; say {choices}.")
        entry = claims[0]
        if (bundled := self.bundled_name(kind, name)) != name and (kind, name) not in self._noted:
            self._noted.add((kind, name))
            message = "The %s %r is that of %s. The bundled one is %r."
            log.warning(message, noun, name, entry.distribution, bundled)
        if not entry.name.endswith(":"):
            return entry.load()
        with blame(f"{noun} {name!r} failed to load"):
            return entry.load()(
                name.removeprefix(f"{entry.distribution}/").removeprefix(entry.name)
            )

    def failure_note(self) -> str:
        """For an unknown name: the broken plugins that may be the ones to offer it."""
        return "".join(
            f"\nIt may belong to {f.distribution}, whose {f.plugin} failed to load: {f.error}"
            for f in self.failures
        )

    def _offers(self, kind: str, name: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind and entry.answers_to(name)]

    def _add(self, distribution: str, label: str, plugin: object) -> None:
        if self._manager.is_registered(plugin):
            return
        self._manager.register(plugin, name=f"{distribution}/{label}")
        for hook in self._manager.get_hookcallers(plugin) or []:
            with self._contained(distribution, label):
                kind = hook.name.removeprefix("grpohub_")
                if kind not in NOUNS:
                    hint = did_you_mean(hook.name, (f"grpohub_{kind}" for kind in NOUNS))
                    raise TypeError(f"there is no hook {hook.name!r}{hint}")
                # Each plugin is asked alone, so that its names and errors are known to be its own.
                for implementation in hook.get_hookimpls():
                    if implementation.plugin is plugin:
                        self._offer(kind, distribution, implementation.function())

    def _offer(self, kind: str, distribution: str, parts: object) -> None:
        if not isinstance(parts, Mapping) or not all(isinstance(name, str) for name in parts):
            raise TypeError(f"grpohub_{kind} must return a dict by name, not {parts!r}")
        if not parts:
            return
        offered = [Entry(kind, name, distribution, target) for name, target in parts.items()]
        registered = [entry for entry in self.entries if entry.distribution == distribution]
        self.entries += [entry for entry in offered if entry not in registered]

    @contextmanager
    def _contained(self, distribution: str, plugin: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.failures.append(Failure(distribution, plugin, describe(error)))


def _entry_points() -> dict[str, list[metadata.EntryPoint]]:
    """grpohub's entry points by distribution, under its normalised name."""
    found: dict[str, list[metadata.EntryPoint]] = {}
    for distribution in metadata.distributions():
        points = [p for p in distribution.entry_points if p.group.partition(".")[0] == "grpohub"]
        if points:
            # The first on the path wins, as it does for imports.
            found.setdefault(re.sub(r"[-_.]+", "-", distribution.name).lower(), points)
    return found


@functools.cache
def registry() -> Registry:
    """The registry of this process."""
    return Registry()
