"""Environments and their rewards on the way to a worker, which checks that it has their code."""

import functools
import io
import logging
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from grpohub.api.env import Env, SingleTurnEnv
from grpohub.config.run_config import EnvSpec
from grpohub.config.schema import Settings
from grpohub.errors import UsageError, blame, within
from grpohub.registry.code_digests import SCRIPT, code_digests
from grpohub.registry.files import module_name, split_reference
from grpohub.registry.hookspecs import NOUNS
from grpohub.registry.registry import registry
from grpohub.registry.scope import Scope
from grpohub.rollout.actors.pickling import PicklerForWorker, Recipe


@dataclass(frozen=True)
class _PackedPart:
    description: str
    is_pickled: bool
    """False for a reward that the environment's instance holds as a callable."""
    digests: dict[str, str]

    def load(self, unpickler: pickle.Unpickler) -> Any:
        with within(f"it cannot load {self.description}"), blame("install it on every node"):
            return unpickler.load()

    def check(self, part: object) -> None:
        own = code_digests(part)
        files = (self.digests.keys() & own.keys()) - {SCRIPT}
        if differing := sorted(file for file in files if own[file] != self.digests[file]):
            raise UsageError(
                f"it has other code than the run for {self.description}, in "
                f"{', '.join(differing[:5])}. Give every node the same, and leave it as it is "
                "while the run lasts."
            )


@dataclass(frozen=True)
class _LoadedEnv:
    cls: type[Env]
    config: Any
    settings: Settings
    rewards: dict[str, Any]


@dataclass(frozen=True)
class _PackedEnv:
    """An `EnvSpec` without its instance, and so without its tasks."""

    label: str
    prefix: str
    cls: _PackedPart
    rewards: dict[str, _PackedPart]

    @classmethod
    def of(cls, spec: EnvSpec, pickler: PicklerForWorker) -> Self:
        env_class = type(spec.env)
        # A bridge may make a class, and its `Config`, for each name.
        if recipe := _recipe_by_name("envs", spec.settings.environment, env_class):
            pickler.recipes |= recipe | {id(env_class.Config): (getattr, (env_class, "Config"))}
        packed_class = _pack("envs", spec.label, env_class, pickler)
        rewards = {}
        for label, part in spec.rewards.items():
            if name := spec.settings.rewards[label].name:
                pickler.recipes |= _recipe_by_name("rewards", name, part)
            rewards[label] = _pack("rewards", label, part, pickler if name else None)
        # These two tables repeat the config, which may hold a dataset's rows.
        settings = spec.env.config, spec.settings.updated({"env": {}, "envs": {}})
        pickler.add(settings, f"each option of {spec.label!r}")
        return cls(spec.label, spec.prefix, packed_class, rewards)

    def load(self, unpickler: pickle.Unpickler) -> _LoadedEnv:
        env_class = self.cls.load(unpickler)
        self.cls.check(env_class)
        rewards = {label: p.load(unpickler) for label, p in self.rewards.items() if p.is_pickled}
        with blame(f"it cannot build {self.cls.description}"), already_logged():
            config, settings = unpickler.load()
        return _LoadedEnv(env_class, config, settings, rewards)

    def build(self, loaded: _LoadedEnv) -> EnvSpec:
        with blame(f"it cannot build {self.cls.description}"), already_logged():
            env: Any = loaded.cls(loaded.config)
            if _episodes_may_use_shared(loaded.cls):
                # Here no time limit applies, and an error stops the run.
                _ = env.shared
        rewards = {}
        for label, part in self.rewards.items():
            rewards[label] = loaded.rewards[label] if part.is_pickled else env.rewards[label].source
            part.check(rewards[label])
        return EnvSpec(self.label, 1.0, loaded.settings, {}, self.prefix, env, rewards)


@dataclass(frozen=True)
class PackedEnvs:
    """One worker's environments. Pickled apart, each part would get its own script's globals."""

    envs: list[_PackedEnv]
    pickled: bytes

    @classmethod
    def of(cls, specs: Sequence[EnvSpec]) -> Self:
        pickler = PicklerForWorker()
        envs = [_PackedEnv.of(spec, pickler) for spec in specs]
        return cls(envs, pickler.file.getvalue())

    def unpack(self) -> list[EnvSpec]:
        unpickler = pickle.Unpickler(io.BytesIO(self.pickled))
        # Unpickling resets a script's globals, so it ends before any `Env.load` may set one.
        loaded = [env.load(unpickler) for env in self.envs]
        return [env.build(parts) for env, parts in zip(self.envs, loaded, strict=True)]


@contextmanager
def already_logged() -> Iterator[None]:
    """Log nothing of work that the run's own process has done too."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _episodes_may_use_shared(cls: type[Env]) -> bool:
    """An environment that only shows a prompt and takes a reply loads nothing but its tasks."""
    return not (cls.reset is Env.reset and cls.step is SingleTurnEnv.step)


def _pack(kind: str, label: str, part: Any, pickler: PicklerForWorker | None) -> _PackedPart:
    description = f"the {NOUNS[kind]} {label!r}"
    if pickler is not None:
        pickler.add(part, description)
    return _PackedPart(description, pickler is not None, code_digests(part))


def _recipe_by_name(kind: str, name: str, part: object) -> dict[int, Recipe]:
    """The recipe that finds the part by its name, unless that would give another object."""
    if reference := split_reference(name):
        module = sys.modules.get(module_name(reference[0]))
        is_found = getattr(module, reference[1], None) is part
    else:
        claims = registry().claims(kind, name)
        is_found = any(entry.name.endswith(":") or entry.load() is part for entry in claims)
    return {id(part): (_find, (kind, name))} if is_found else {}


@functools.cache
def _find(kind: str, name: str) -> Any:
    return Scope().find(kind, name)
