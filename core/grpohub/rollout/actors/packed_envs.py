"""An environment and its rewards on their way to a worker, which checks that it has their code."""

import functools
import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from grpohub.api.env import Env, SingleTurnEnv
from grpohub.config.run_config import EnvSpec
from grpohub.errors import UsageError, blame, within
from grpohub.registry.code_digests import SCRIPT, code_digests
from grpohub.registry.files import module_name, split_reference
from grpohub.registry.hookspecs import NOUNS
from grpohub.registry.registry import registry
from grpohub.registry.scope import Scope
from grpohub.rollout.actors.pickling import Recipe, dumps_for_worker


@dataclass(frozen=True)
class _PackedPart:
    description: str
    pickled: bytes | None
    """None for a reward that the environment's instance holds as a callable."""
    digests: dict[str, str]

    def load(self) -> Any:
        assert self.pickled is not None
        with within(f"it cannot load {self.description}"), blame("install it on every node"):
            return pickle.loads(self.pickled)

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
class PackedEnv:
    """An `EnvSpec` without its instance, and so without its tasks."""

    label: str
    prefix: str
    cls: _PackedPart
    rewards: dict[str, _PackedPart]
    settings: bytes
    """The environment's config, and its other settings."""

    @classmethod
    def of(cls, spec: EnvSpec) -> Self:
        env_class = type(spec.env)
        name = spec.settings.environment
        recipes = _recipe_by_name("envs", name, env_class)
        # A bridge may make a class, and its `Config`, for each name.
        if recipes:
            recipes[id(env_class.Config)] = getattr, (env_class, "Config")
        packed_class = _pack("envs", spec.label, env_class, recipes)
        rewards = {}
        for label, part in spec.rewards.items():
            if reward_name := spec.settings.rewards[label].name:
                recipes |= _recipe_by_name("rewards", reward_name, part)
            rewards[label] = _pack("rewards", label, part, recipes if reward_name else None)
        # These two tables repeat the config, which may hold a dataset's rows.
        settings = spec.env.config, spec.settings.updated({"env": {}, "envs": {}})
        pickled = dumps_for_worker(settings, f"each option of {spec.label!r}", recipes)
        return cls(spec.label, spec.prefix, packed_class, rewards, pickled)

    def unpack(self) -> EnvSpec:
        env_class = self.cls.load()
        self.cls.check(env_class)
        with blame(f"it cannot build {self.cls.description}"), already_logged():
            config, settings = pickle.loads(self.settings)
            env = env_class(config)
            if _episodes_may_use_shared(env_class):
                # Here no time limit applies, and an error stops the run.
                _ = env.shared
        rewards = {}
        for label, part in self.rewards.items():
            rewards[label] = env.rewards[label].source if part.pickled is None else part.load()
            part.check(rewards[label])
        return EnvSpec(self.label, 1.0, settings, {}, self.prefix, env, rewards)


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


def _pack(kind: str, label: str, part: Any, recipes: dict[int, Recipe] | None) -> _PackedPart:
    description = f"the {NOUNS[kind]} {label!r}"
    pickled = None if recipes is None else dumps_for_worker(part, description, recipes)
    return _PackedPart(description, pickled, code_digests(part))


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
