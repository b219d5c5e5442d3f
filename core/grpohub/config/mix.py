"""Which environments a run has, and which of the user's settings hold for each of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pydantic

from grpohub.api.env import Env
from grpohub.api.validation import validate
from grpohub.config.dicts import SettingsDict, flatten, merge
from grpohub.config.request import EnvArgument, RunRequest
from grpohub.config.rewards import rewards_as_in
from grpohub.config.schema import Table
from grpohub.config.trl_names import trl_hint
from grpohub.config.validation import validate_settings
from grpohub.errors import UsageError, did_you_mean

PER_ENV_KEYS = (
    *("env", "default_rewards", "rewards", "rollout", "difficulty", "teacher"),
    *("sampling.max_tokens", "sampling.stop", "chat.system"),
)
"""The settings that each environment of a mix has separately. Everything else is run-wide."""


class MixEntry(NamedTuple):
    """One environment as the user asked for it."""

    source: str | type[Env] | Env
    label: str | None
    """Its label under `envs`, or None if the run's only environment is not given there."""
    weight: float
    values: SettingsDict
    """All the settings that the user gave and that hold for it."""
    flag_texts: Mapping[str, str]


class _NameAndWeight(Table):
    name: str = ""
    weight: pydantic.NonNegativeFloat = 1.0


def mix_entries(request: RunRequest, may_pick: bool) -> list[MixEntry]:
    """With `may_pick`, the request may name only some of the environments under `envs`."""
    tables = validate_settings(request.values, request.flag_texts).envs
    if not tables and len(request.envs) < 2:
        return [_only_entry(request)]
    if not request.envs and request.values.get("environment"):
        raise UsageError("the settings have both `environment` and `envs`; keep one of them.")
    if options := request.values.get("env"):
        key = next(iter(options))
        raise UsageError(f"in a mix, env.{key} must say whose it is: envs.LABEL.env.{key}.")
    arguments = request.envs or [EnvArgument(label) for label in tables]
    _check_labels([argument.label for argument in arguments], tables, may_pick)
    entries = [_entry(request, each, tables.get(each.label, {})) for each in arguments]
    if may_pick and not any(entry.weight for entry in entries):
        # All the picked environments have weight 0 in the mix, so they count equally here.
        return [entry._replace(weight=1.0) for entry in entries]
    _check_weights([entry.weight for entry in entries])
    return entries


def values_by_env(request: RunRequest) -> list[SettingsDict]:
    """The settings that are given to each environment under `envs`, or to the only one."""
    tables = validate_settings(request.values, request.flag_texts).envs
    values = [_values_for(request, label, table) for label, table in tables.items()]
    return values or [request.values]


def split_per_env(values: SettingsDict) -> tuple[SettingsDict, SettingsDict]:
    """Split settings into the per-environment ones and the run-wide ones."""
    per_env = {key: value for key, value in values.items() if key in PER_ENV_KEYS}
    shared = {key: value for key, value in values.items() if key not in PER_ENV_KEYS}
    for dotted in PER_ENV_KEYS:
        table, _, key = dotted.partition(".")
        if key and isinstance(shared.get(table), Mapping) and key in shared[table]:
            shared[table] = dict(shared[table])
            per_env.setdefault(table, {})[key] = shared[table].pop(key)
    return per_env, shared


def without_env_prefix(key: str) -> str:
    """Turn `envs.LABEL.rollout.timeout` into `rollout.timeout`."""
    return key.split(".", 2)[-1] if key.startswith("envs.") else key


def _only_entry(request: RunRequest) -> MixEntry:
    source, weight = request.envs[0] if request.envs else (request.values.get("environment"), None)
    if weight is not None:
        _check_weights([validate(_NameAndWeight, {"weight": weight}, "ENV").weight])
    if not source:
        raise UsageError(
            "name an environment, as in: grpohub train reverse-text. See: grpohub list"
        )
    return MixEntry(source, None, 1.0, request.values, request.flag_texts)


def _entry(request: RunRequest, argument: EnvArgument, table: SettingsDict) -> MixEntry:
    label = argument.label
    table = dict(table)
    if argument.weight is not None:
        table["weight"] = argument.weight
    if argument.source != label:  # A file or a class is more specific than a saved name.
        table.pop("name", None)
    head: SettingsDict = {key: table.pop(key) for key in ("name", "weight") if key in table}
    checked = validate(_NameAndWeight, head, f"envs.{label}")
    _, run_wide = split_per_env(table)
    if stray := flatten(run_wide):
        key = next(iter(stray))
        advice = f" You gave {key!r}{trl_hint(key)}" if trl_hint(key) else ""
        raise UsageError(
            f"envs.{label}.{key} is not a setting of one environment. Those are: name, weight, "
            f"{', '.join(PER_ENV_KEYS)}.{advice}"
        )
    source = checked.name if "name" in head else argument.source
    flag_texts = {
        key.removeprefix(f"envs.{label}."): text for key, text in request.flag_texts.items()
    }
    return MixEntry(source, label, checked.weight, _values_for(request, label, table), flag_texts)


def _values_for(request: RunRequest, label: str, table: SettingsDict) -> SettingsDict:
    """The settings outside `envs`, overridden by the label's table. Flags win over the file."""
    outside = {key: value for key, value in request.values.items() if key != "envs"}
    flags_for_all, _ = split_per_env(request.flags)
    own_flags, _ = split_per_env(request.flags.get("envs", {}).get(label, {}))
    return merge(outside, rewards_as_in(table, request.flags), flags_for_all, own_flags)


def _check_labels(labels: list[str], tables: Mapping[str, SettingsDict], may_pick: bool) -> None:
    for label in labels:
        if labels.count(label) > 1:
            raise UsageError(
                f"{label!r} is named twice. To mix an environment with itself, give it labels: "
                f"a b --set envs.a.name={label} --set envs.b.name={label}"
            )
    unnamed = [label for label in tables if label not in labels]
    if unnamed and not (may_pick and set(labels) <= tables.keys()):
        hint = did_you_mean(unnamed[0], labels)
        raise UsageError(
            f"there are settings for envs.{unnamed[0]}, which is none of the environments "
            f"named{hint} Name all of them, or none."
        )


def _check_weights(weights: Sequence[float]) -> None:
    if not any(weights):
        raise UsageError("every environment has weight 0; give at least one a weight above it.")
