"""Which rewards a run uses: the environment's own, the settings' tables, and `--reward`."""

from collections.abc import Callable, Mapping
from inspect import isclass
from typing import Any

from grpohub.api.env import Env
from grpohub.api.parts import Reward, mark_of
from grpohub.api.trl import is_written_for_trl
from grpohub.api.validation import validate
from grpohub.config.dicts import SettingsDict, merge
from grpohub.config.schema import RewardSettings
from grpohub.errors import UsageError, did_you_mean
from grpohub.registry.files import absolute
from grpohub.registry.parts import check_options
from grpohub.registry.registry import registry
from grpohub.registry.scope import Scope, is_object_name


def choose_rewards(values: SettingsDict, chosen: SettingsDict) -> SettingsDict:
    """Only the chosen rewards remain, with the options that `values` gives them."""
    tables = values.get("rewards", {})
    earlier = {label: tables.get(label, {}) for label in chosen if isinstance(tables, Mapping)}
    return {**values, "rewards": merge(earlier, chosen), "default_rewards": False}


def rewards_as_in(values: SettingsDict, flags: SettingsDict) -> SettingsDict:
    """`values` without the rewards that `--reward`, which names all of them, leaves out."""
    named = flags.get("rewards")
    tables = values.get("rewards")
    if (
        flags.get("default_rewards") is False
        and isinstance(named, dict)
        and isinstance(tables, dict)
    ):
        return {**values, "rewards": {label: tables[label] for label in tables if label in named}}
    return values


def resolve_rewards(
    env: Env,
    tables: Mapping[str, RewardSettings],
    defaults: bool,
    scope: Scope,
    flag_texts: Mapping[str, str],
) -> dict[str, tuple[Callable[..., Any], RewardSettings]]:
    """Each reward's function or class, and its full settings, by label."""
    if not isinstance(env.rewards, Mapping):
        raise UsageError(
            f"{type(env).__name__}.rewards must be a dict such as {{'exact-match': 1.0}}, "
            f"not {env.rewards!r}."
        )
    for key in env.rewards:
        if not isinstance(key, str):
            raise UsageError(
                f"the keys of {type(env).__name__}.rewards are labels, not {key!r}; give a "
                "function as {'LABEL': gh.Reward(function)}."
            )
    labels = dict.fromkeys([*(env.rewards if defaults else ()), *tables])
    if not labels:
        raise UsageError(
            f"{type(env).__name__} has no rewards; set its `rewards`, or pass --reward NAME."
        )
    resolved = {}
    for label in labels:
        given = tables[label].model_dump(exclude_unset=True) if label in tables else {}
        source, declared = _source_and_settings(label, env.rewards.get(label, 1.0))
        if label in env.rewards and isinstance(source, str) and registry().is_bundled(type(env)):
            bundled = registry().bundled_name("rewards", source)
            if defaults:
                # Installing a plugin must not change what a bundled environment rewards.
                source = bundled
            elif bundled != source:
                declared = {"weight": declared["weight"]}  # The options are the bundled reward's.
        if name := given.get("name"):
            if not isinstance(source, str) or absolute(name) != absolute(source):
                declared = {"weight": declared["weight"]}  # The options are another reward's.
            source = name
        part = _find(source, scope, label, env) if isinstance(source, str) else source
        if not mark_of(part) and not isclass(part) and is_written_for_trl(part):
            raise UsageError(
                f"the reward {label!r} is written for TRL. Adapt it with one line, "
                "`adapted = grpohub.from_trl(function)`, and name that instead."
            )
        table = f"rewards.{label}"
        settings = validate(RewardSettings, merge(declared, given), table, flag_texts)
        options = check_options(part, settings.options, table, flag_texts)
        if is_object_name(source) and not isclass(part):
            # A function keeps its own defaults, which may be large, or differ on a resume.
            options = {key: value for key, value in options.items() if key in settings.options}
        if clash := options.keys() & RewardSettings.model_fields.keys():
            raise UsageError(
                f"the reward {label!r} has an option {clash.pop()!r}, which is a key that grpohub "
                "keeps for itself; rename the argument."
            )
        name = absolute(source) if isinstance(source, str) else None
        resolved[label] = part, settings.model_copy(update={**options, "name": name})
    return resolved


def _source_and_settings(
    label: str, value: float | Reward
) -> tuple[str | Callable[..., Any], SettingsDict]:
    if isinstance(value, Reward):
        return value.source, {"weight": value.weight, **value.options}
    return label, {"weight": value}


def _find(name: str, scope: Scope, label: str, env: Env) -> Callable[..., Any]:
    try:
        return scope.find("rewards", name)
    except UsageError as error:
        # A misspelt label of the environment's own is no registered name, so nothing suggests it.
        hint = did_you_mean(label, set(env.rewards) - {label}, cutoff=0.8)
        if name == label and hint != "." and label not in env.rewards:
            raise UsageError(f"unknown reward {label!r}{hint}") from error
        raise
