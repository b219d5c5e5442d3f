"""Resolving what the user gave into a plan: every setting filled in, and every part found.

Later wins: the core's defaults, the rewards', the environment's, a preset, the file, the flags.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpohub.api.env import Env, EnvConfig
from grpohub.api.parts import attribute_of
from grpohub.api.validation import validate, values_of
from grpohub.config import limits, schema
from grpohub.config.epochs import check_one_length, without_replaced_epochs
from grpohub.config.layers import Given, Layer, flatten, merge, nest
from grpohub.config.objects import check_has_objects, given_objects
from grpohub.config.presets import preset
from grpohub.config.reward_arguments import reward_tables
from grpohub.config.rewards import choose_rewards, resolve_rewards
from grpohub.config.schema import Settings
from grpohub.config.trl_names import validate_settings
from grpohub.errors import UsageError, blame
from grpohub.registry.files import absolute, label_of, split_reference
from grpohub.registry.registry import registry
from grpohub.registry.scope import Scope
from grpohub.runs.migrations import read_settings


@dataclass(frozen=True)
class Plan:
    """A run's settings, with the environment and the rewards that they name."""

    settings: Settings
    given: Given
    scope: Scope
    env: Env
    """An instance to ask for tasks. It runs no episode."""
    rewards: Mapping[str, Callable[..., Any]]
    """Each label's function or class. Its options are in `settings.rewards`."""
    label: str
    table: str
    """The prefix of this environment's setting keys: `envs.LABEL.` in a mix, else empty."""

    @property
    def env_is_object(self) -> bool:
        """Whether no name finds the environment's class, as for one of a notebook or a function."""
        name = self.settings.environment
        if reference := split_reference(name):
            cls = type(self.env)
            is_local = "<locals>" in cls.__qualname__
            return is_local and not hasattr(inspect.getmodule(cls), reference[1])
        return not registry().claims("envs", name)


def gather(
    config: Path | str | None = None,
    rewards: Any = (),
    settings: Mapping[str, Any] = {},
    typed: Mapping[str, str] = {},
    **flags: Any,
) -> Given:
    """The file, then `--reward`, then dotted settings, then flags such as `steps` that are set."""
    values = read_settings(Path(config)) if config is not None else {}
    tables = reward_tables(rewards)
    if tables:
        values = choose_rewards(values, tables)
    named = {key: value for key, value in flags.items() if value is not None}
    chosen = choose_rewards({}, tables) if tables else {}
    return on_file(values, merge(chosen, nest(settings), named), typed)


def on_file(file: Layer, flags: Layer, typed: Mapping[str, str]) -> Given:
    """Merge flags over a settings file, refusing flags that the file would undermine."""
    _check_learning_rate(file, flags)
    _check_preset(file, flags)
    check_one_length(file)
    check_one_length(flags)
    return Given(merge(without_replaced_epochs(file, flags), flags), typed, flags)


def _check_preset(file: Layer, flags: Layer) -> None:
    if isinstance(name := flags.get("preset"), str):
        saved = flatten(file)
        given = flatten(flags)
        wanted = flatten(preset(name)).items()
        if lost := [
            key for key, value in wanted if saved.get(key, value) != value and key not in given
        ]:
            raise UsageError(
                f"the settings file overrides {', '.join(lost)} of the preset {name!r}, so the run "
                "would not be what it is called. Remove them from the file, or --set them."
            )


def _check_learning_rate(file: Layer, flags: Layer) -> None:
    match file, flags:
        case _, {"optimizer": {"lr": _}}:
            pass
        case {"lora": {"rank": rank}, "optimizer": {"lr": lr}}, {"lora": {"rank": 0}} if rank:
            raise UsageError(
                f"the settings file has optimizer.lr = {lr} for LoRA, which may wreck a model that "
                f"trains all weights; choose one too, as --set optimizer.lr={schema.ALL_WEIGHTS_LR}"
            )


def make_plan(env: str | type[Env] | Env | None, given: Given) -> Plan:
    """Raises `UsageError` for any mistake that can be found without a model."""
    source = given.values.get("environment") if env is None else env
    if not source:
        raise UsageError(
            "name an environment, as in: grpohub train reverse-text. See: grpohub list"
        )
    draft = Draft(source, given)
    return draft.plan(draft.defaults)


class Draft:
    """An environment with its rewards, and the `defaults` that they ask for."""

    def __init__(self, source: str | type[Env] | Env, given: Given, label: str = "") -> None:
        self._given = given
        check_has_objects(given.values)
        self._scope = Scope(given_objects(given.values))
        typed = given.typed
        cls = self._scope.env(type(source) if isinstance(source, Env) else source)
        name = absolute(source) if isinstance(source, str) else _reference(cls)
        self._label = label or label_of(name)
        self._values = {**given.values, "environment": name}
        self._table = f"envs.{label}." if label else ""
        asked = validate_settings(self._values, typed)
        self._env = env = source if isinstance(source, Env) else _build(cls, asked.env, typed)
        with blame(f"the defaults of {cls.__name__} cannot be read"):
            defaults = nest(env.defaults)
        if not asked.default_rewards:
            tables = defaults.get("rewards", {})
            defaults["rewards"] = {key: tables[key] for key in asked.rewards if key in tables}
        settings = validate_settings(merge(defaults, self._values), typed)
        self._rewards = resolve_rewards(
            env, settings.rewards, settings.default_rewards, self._scope, typed
        )
        reward_defaults = [
            _defaults_of(part) for part, table in self._rewards.values() if table.weight
        ]
        self.defaults = merge(*reward_defaults, defaults)

    def plan(self, defaults: Layer) -> Plan:
        chosen = preset(self._values.get("preset", defaults.get("preset")))
        defaults = without_replaced_epochs(defaults, self._values)
        settings = validate_settings(merge(defaults, chosen, self._values), self._given.typed)
        filled = {
            "env": values_of(self._env.config),
            "rewards": {label: table for label, (_, table) in self._rewards.items()},
            "rollout": _rollout(settings.rollout, self._env),
            "sampling": _sampling(settings),
            "algorithm": _algorithm(settings.algorithm),
            "optimizer": _optimizer(settings, self._values),
            "eval": _eval(settings),
        }
        parts = {label: part for label, (part, _) in self._rewards.items()}
        settings = settings.model_copy(update=filled)
        _check_episode_counts(settings)
        return Plan(settings, self._given, self._scope, self._env, parts, self._label, self._table)


def _check_episode_counts(settings: Settings) -> None:
    group = {"batch.group_size": settings.batch.group_size}
    step = {"batch.prompts": settings.batch.prompts, **group}
    limits.check_episode_count(step)
    if settings.sampling.overlap:
        steps_ahead = min(settings.sampling.lag // settings.algorithm.updates, settings.steps)
        limits.check_episode_count({**step, "the steps of sampling.lag": steps_ahead})
    measured = {"difficulty.tasks": settings.difficulty.tasks, **group}
    limits.check_episode_count(measured, limits.MAX_MEASURED_EPISODES)


def _defaults_of(reward: Callable[..., Any]) -> Layer:
    with blame(f"the defaults of {reward!r} cannot be read"):
        return nest(attribute_of(reward, "defaults") or {})


def _reference(cls: type[Env]) -> str:
    """A name that finds this class again, if it has a file."""
    targets = (cls, f"{cls.__module__}:{cls.__name__}")
    for entry in registry().entries:
        if entry.kind == "envs" and entry.target in targets:
            is_shadowed = registry().shadowing(entry)
            return f"{entry.distribution}/{entry.name}" if is_shadowed else entry.name
    file = getattr(inspect.getmodule(cls), "__file__", None) or ""
    return absolute(f"{file}:{cls.__name__}") if file.endswith(".py") else cls.__name__


def _build(cls: type[Env], options: Layer, typed: Mapping[str, str]) -> Env:
    if not (inspect.isclass(cls.Config) and issubclass(cls.Config, EnvConfig)):
        raise UsageError(f"{cls.__name__}.Config must subclass grpohub.EnvConfig.")
    with blame(f"{cls.__name__}(config) failed"):
        default_options = (
            nest(cls.defaults).get("env", {}) if isinstance(cls.defaults, Mapping) else {}
        )
        instance = cls(validate(cls.Config, merge(default_options, options), "env", typed))
    if not hasattr(instance, "attachments"):
        raise UsageError(f"{cls.__name__}.__init__ must call super().__init__(config).")
    return instance


def _rollout(rollout: schema.Rollout, env: Env) -> schema.Rollout:
    if env.max_turns is None and rollout.max_turns is None:
        raise UsageError(f"{type(env).__name__}.max_turns must be a number, so that episodes end.")
    return validate(
        schema.Rollout, merge({"max_turns": env.max_turns}, _without_none(rollout)), "rollout"
    )


def _sampling(settings: Settings) -> schema.Sampling:
    sampling = settings.sampling
    implied: Layer = {"backend": "vllm"} if sampling.urls else {}
    implied |= {"lag": settings.algorithm.updates} if sampling.overlap else {}
    values = implied | sampling.model_dump(exclude_unset=True, exclude_none=True)
    # Weights drift roughly in proportion to the lag, and the KL grows with the square of the drift.
    return schema.Sampling(**{"max_kl": 0.05 * (1 + values.get("lag", 0)) ** 2, **values})


def _algorithm(algorithm: schema.Algorithm) -> schema.Algorithm:
    high = {"tis": 2.0, "icepop": 5.0}.get(algorithm.correction)
    return schema.Algorithm(**{"correction_high": high, **_without_none(algorithm)})


def _optimizer(settings: Settings, given: Layer) -> schema.Optimizer:
    lr = settings.optimizer.lr
    if settings.lora.rank == 0 and given.get("optimizer", {}).get("lr") is None:
        # An environment's default learning rate is meant for LoRA, and is far too high here.
        lr = schema.ALL_WEIGHTS_LR
    return settings.optimizer.model_copy(update={"lr": schema.LORA_LR if lr is None else lr})


def _eval(settings: Settings) -> schema.Eval:
    temperature = 0.0 if settings.eval.draws == 1 else settings.sampling.temperature
    return schema.Eval(**{"temperature": temperature, **_without_none(settings.eval)})


def with_derived(settings: Settings) -> Settings:
    """The settings with the defaults filled in that depend only on other settings."""
    tables = {
        "sampling": _sampling(settings),
        "algorithm": _algorithm(settings.algorithm),
        "eval": _eval(settings),
    }
    return settings.model_copy(update=tables)


def _without_none(table: schema.Table) -> Layer:
    return table.model_dump(exclude_none=True)
