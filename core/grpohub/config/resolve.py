"""Giving each setting its value, and finding the environments and rewards that they name.

Later wins: the schema's defaults, the rewards', the environment's, a preset, the file, the flags.
`derived.py` then fills in the defaults that depend on other settings. `app/preparing.py` and
`app/loading.py` fill in those that depend on the tasks, the model or the device.
"""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from grpohub.api.env import Env, EnvConfig
from grpohub.api.parts import attribute_of
from grpohub.api.validation import validate, values_of
from grpohub.config import derived
from grpohub.config.dicts import SettingsDict, flatten, merge, nest
from grpohub.config.mix import MixEntry, mix_entries, split_per_env
from grpohub.config.presets import preset
from grpohub.config.request import (
    RunRequest,
    describe_object_keys,
    object_keys,
    without_replaced_epochs,
)
from grpohub.config.rewards import resolve_rewards
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.config.schema import RewardSettings
from grpohub.config.validation import check_episode_counts, validate_settings
from grpohub.errors import UsageError, blame, within
from grpohub.registry.files import absolute, label_of
from grpohub.registry.registry import registry
from grpohub.registry.scope import Scope

log = logging.getLogger(__name__)


class _LoadedEnv(NamedTuple):
    entry: MixEntry
    name: str
    instance: Env
    rewards: dict[str, tuple[Callable[..., Any], RewardSettings]]
    defaults: SettingsDict
    """The defaults that the environment and its rewards ask for."""
    scope: Scope


def resolve(request: RunRequest, may_pick: bool = False) -> RunConfig:
    """Raises `UsageError` for any mistake in a name or a setting's value.

    With `may_pick`, the request may name only some of the environments under `envs`.
    """
    loaded = []
    for entry in mix_entries(request, may_pick):
        with _in_errors(entry):
            loaded.append(_load(entry, request.objects))
    shared = _shared_defaults([env for env in loaded if env.entry.weight], request)
    specs = []
    for env in loaded:
        own_defaults, _ = split_per_env(env.defaults)
        with _in_errors(env.entry):
            specs.append(_env_spec(env, merge(shared, own_defaults)))
    return RunConfig(tuple(specs), request, Scope.of_all(env.scope for env in loaded))


def resolve_one(request: RunRequest) -> RunConfig:
    """The settings for a command that takes one environment, which may be picked from a mix."""
    config = resolve(request, may_pick=True)
    if len(config.envs) > 1:
        first = config.envs[0].label
        raise UsageError(f"the settings are a mix; name one environment, such as {first}.")
    return config


def _env_spec(env: _LoadedEnv, defaults: SettingsDict) -> EnvSpec:
    entry = env.entry
    explicit = entry.values
    values = merge(
        without_replaced_epochs(defaults, explicit),
        preset(explicit.get("preset", defaults.get("preset"))),
        explicit,
        {"environment": env.name},
    )
    settings = validate_settings(values, entry.flag_texts)
    filled = {
        "env": values_of(env.instance.config),
        "rewards": {label: table for label, (_, table) in env.rewards.items()},
        "rollout": derived.rollout(settings, env.instance),
        "optimizer.lr": derived.learning_rate(settings, explicit),
    }
    settings = derived.with_derived(settings.updated(filled))
    check_episode_counts(settings)
    return EnvSpec(
        label=entry.label or label_of(env.name),
        weight=entry.weight,
        settings=settings,
        explicit=explicit,
        prefix=f"envs.{entry.label}." if entry.label else "",
        env=env.instance,
        rewards={label: part for label, (part, _) in env.rewards.items()},
    )


def _load(entry: MixEntry, objects: Mapping[str, Any]) -> _LoadedEnv:
    """Build the environment and find its rewards, since both bring defaults."""
    if missing := object_keys(entry.values, objects):
        raise UsageError(
            "the settings are those of a run made from Python objects "
            f"({describe_object_keys(missing)}), which a file cannot hold. Pass the same objects "
            "from Python, or replace those settings."
        )
    source = entry.source
    scope = Scope(objects)
    cls = scope.env(type(source) if isinstance(source, Env) else source)
    name = absolute(source) if isinstance(source, str) else _name_of(cls)
    explicit = validate_settings(entry.values, entry.flag_texts)
    env = source if isinstance(source, Env) else _build(cls, explicit.env, entry.flag_texts)
    with blame(f"the defaults of {cls.__name__} cannot be read"):
        defaults = nest(env.defaults)
    if not explicit.default_rewards:
        tables = defaults.get("rewards", {})
        defaults["rewards"] = {key: tables[key] for key in explicit.rewards if key in tables}
    settings = validate_settings(merge(defaults, entry.values), entry.flag_texts)
    rewards = resolve_rewards(
        env, settings.rewards, settings.default_rewards, scope, entry.flag_texts
    )
    reward_defaults = [_defaults_of(part) for part, table in rewards.values() if table.weight]
    return _LoadedEnv(entry, name, env, rewards, merge(*reward_defaults, defaults), scope)


def _shared_defaults(trained: Sequence[_LoadedEnv], request: RunRequest) -> SettingsDict:
    """The run-wide defaults, without those on which two environments disagree."""
    run_wide = {env.entry.label: split_per_env(env.defaults)[1] for env in trained}
    if len(trained) == 1:
        return run_wide[trained[0].entry.label]
    wanted: dict[str, dict[str | None, Any]] = {}
    for label, defaults in run_wide.items():
        for key, value in flatten(defaults).items():
            wanted.setdefault(key, {})[label] = value
    agreed = {}
    for key, by_label in wanted.items():
        first, *others = by_label.values()
        if all(other == first for other in others):
            agreed[key] = first
        elif key not in flatten(request.values):
            values = ", ".join(f"{label} {value!r}" for label, value in by_label.items())
            log.info("The defaults of %s disagree (%s), so grpohub's own holds.", key, values)
    return nest(agreed)


def _in_errors(entry: MixEntry) -> AbstractContextManager[None]:
    """Errors in this block say which environment of a mix they are about."""
    return within(f"in envs.{entry.label}") if entry.label else nullcontext()


def _defaults_of(reward: Callable[..., Any]) -> SettingsDict:
    with blame(f"the defaults of {reward!r} cannot be read"):
        return nest(attribute_of(reward, "defaults") or {})


def _name_of(cls: type[Env]) -> str:
    """A name that finds this class again, if it has a file."""
    targets = (cls, f"{cls.__module__}:{cls.__name__}")
    for entry in registry().entries:
        if entry.kind == "envs" and entry.target in targets:
            is_shadowed = registry().shadowing(entry)
            return f"{entry.distribution}/{entry.name}" if is_shadowed else entry.name
    file = getattr(inspect.getmodule(cls), "__file__", None) or ""
    return absolute(f"{file}:{cls.__name__}") if file.endswith(".py") else cls.__name__


def _build(cls: type[Env], options: SettingsDict, flag_texts: Mapping[str, str]) -> Env:
    if not (inspect.isclass(cls.Config) and issubclass(cls.Config, EnvConfig)):
        raise UsageError(f"{cls.__name__}.Config must subclass grpohub.EnvConfig.")
    with blame(f"{cls.__name__}(config) failed"):
        default_options = (
            nest(cls.defaults).get("env", {}) if isinstance(cls.defaults, Mapping) else {}
        )
        instance = cls(validate(cls.Config, merge(default_options, options), "env", flag_texts))
    if not hasattr(instance, "attachments"):
        raise UsageError(f"{cls.__name__}.__init__ must call super().__init__(config).")
    return instance
