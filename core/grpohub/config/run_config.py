"""The resolved settings of a run, and of each environment in it."""

import inspect
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from grpohub.api.env import Env
from grpohub.api.parts import attribute_of, mark_of
from grpohub.api.validation import values_of
from grpohub.config.dicts import SettingsDict
from grpohub.config.mix import split_per_env
from grpohub.config.request import RunRequest
from grpohub.config.saving import to_toml
from grpohub.config.schema import Settings, Table
from grpohub.registry.files import split_reference
from grpohub.registry.registry import registry
from grpohub.registry.scope import Scope


@dataclass(frozen=True)
class EnvSpec:
    """One environment of a run, with its rewards and all the settings that hold for it."""

    label: str
    weight: float
    """Its share of the training tasks. At 0 it is only evaluated."""
    settings: Settings
    explicit: SettingsDict
    """Those of its settings that the user gave."""
    prefix: str
    """What comes before its own settings' keys: `envs.LABEL.` in a mix, else nothing."""
    env: Env
    """An instance to ask for tasks. It runs no episode."""
    rewards: Mapping[str, Callable[..., Any]]
    """Each label's function or class. Its options are in `settings.rewards`."""

    @property
    def key(self) -> str:
        """The setting that names this environment."""
        return self.prefix.removesuffix(".") or "environment"

    @property
    def relative_rewards(self) -> list[str]:
        """The labels of the rewards whose values only rank the episodes of a group."""
        return [
            label
            for label, reward in self.rewards.items()
            if mark_of(reward) == "group_reward" and attribute_of(reward, "ranks_within_group")
        ]

    @property
    def is_object(self) -> bool:
        """Whether no name finds the environment's class, as for one of a notebook or a function."""
        name = self.settings.environment
        if reference := split_reference(name):
            cls = type(self.env)
            is_local = "<locals>" in cls.__qualname__
            return is_local and not hasattr(inspect.getmodule(cls), reference[1])
        return not registry().claims("envs", name)

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with these settings, whose keys look like `lora` or `lora.rank`."""
        return replace(self, settings=self.settings.updated(values))


@dataclass(frozen=True)
class RunConfig:
    """A run's settings, with the parts that they name. One environment is a mix of one."""

    envs: tuple[EnvSpec, ...]
    request: RunRequest
    scope: Scope
    """Finds the parts that the environments share, which any of their files may define."""

    @property
    def settings(self) -> Settings:
        """The run-wide settings. Read those of `mix.PER_ENV_KEYS` from an `EnvSpec` instead."""
        return self.envs[0].settings

    @property
    def is_mix(self) -> bool:
        """Whether the environments are under `envs`, and have metrics of their own."""
        return any(spec.prefix for spec in self.envs)

    @property
    def trained(self) -> list[EnvSpec]:
        """The environments that are not only evaluated."""
        return [spec for spec in self.envs if spec.weight]

    @property
    def weights(self) -> list[float]:
        return [spec.weight for spec in self.envs]

    @property
    def label(self) -> str:
        return "+".join(spec.label for spec in self.envs)

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with these run-wide settings, whose keys look like `lora` or `lora.rank`."""
        return self.updated_per_env(lambda spec: values)

    def updated_per_env(self, values_for: Callable[[EnvSpec], Mapping[str, Any]]) -> Self:
        return replace(self, envs=tuple(spec.updated(values_for(spec)) for spec in self.envs))

    def to_toml(self) -> str:
        """A file for `--config` that reproduces the run."""
        values = _as_dict(self.settings)
        del values["envs"]
        if not self.is_mix:
            return to_toml(values)
        _, shared = split_per_env(values)
        del shared["environment"]
        tables = {}
        for spec in self.envs:
            own, _ = split_per_env(_as_dict(spec.settings))
            tables[spec.label] = {"name": spec.settings.environment, "weight": spec.weight, **own}
        return to_toml({**shared, "envs": tables})

    @cached_property
    def as_saved(self) -> SettingsDict:
        """The settings as they are read back from `config.toml`, so without any secret."""
        return tomllib.loads(self.to_toml())


def _as_dict(settings: Settings) -> SettingsDict:
    tables = values_of(settings).items()
    return {key: values_of(value) if isinstance(value, Table) else value for key, value in tables}
