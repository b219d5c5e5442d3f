"""Resolving a run's environments: one, or several by weight, each with a plan of its own."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic

from grpohub.api.env import Env
from grpohub.api.validation import validate, values_of
from grpohub.config.layers import Given, Layer, flatten, merge, nest
from grpohub.config.plan import Draft, Plan, make_plan
from grpohub.config.rewards import rewards_as_in
from grpohub.config.schema import Settings, Table
from grpohub.config.trl_names import trl_hint, validate_settings
from grpohub.errors import UsageError, did_you_mean, within
from grpohub.registry.files import label_of
from grpohub.registry.reloading import load_anew

log = logging.getLogger(__name__)

PER_ENV_KEYS = (
    *("env", "default_rewards", "rewards", "rollout", "difficulty", "teacher"),
    *("sampling.max_tokens", "sampling.stop", "chat.system"),
)
"""The settings that each environment of a mix has separately. Everything else is run-wide."""

Source = str | type[Env]
Asked = Sequence[tuple[Source, float | str | None]]
"""Environments or labels, each with its weight if one was given."""


class _Entry(Table):
    name: str
    weight: pydantic.NonNegativeFloat = 1.0


@dataclass(frozen=True)
class Mix:
    """The plans agree on every run-wide setting."""

    plans: list[Plan]
    weights: list[float]
    given: Given
    labelled: bool
    """Whether the environments are under `envs`, and have metrics of their own."""

    @property
    def settings(self) -> Settings:
        """The first plan's settings, from which to read the run-wide ones."""
        return self.plans[0].settings

    @property
    def label(self) -> str:
        return "+".join(plan.label for plan in self.plans)

    def joined(self, filled: Mapping[str, Layer]) -> Layer:
        """Settings that reproduce the run. `filled` has each plan's resolved values, by label."""
        trees = [_tree(plan.settings.model_copy(update=filled[plan.label])) for plan in self.plans]
        if not self.labelled:
            return {key: value for key, value in trees[0].items() if key != "envs"}
        envs = {
            plan.label: {"name": tree["environment"], "weight": weight, **split_per_env(tree)[0]}
            for plan, weight, tree in zip(self.plans, self.weights, trees, strict=True)
        }
        shared = split_per_env(trees[0])[1]
        return {key: value for key, value in shared.items() if key != "environment"} | {
            "envs": envs
        }


def read_arguments(arguments: Sequence[str]) -> Asked:
    """Parse NAME[=WEIGHT] arguments."""
    parts = (argument.rpartition("=") for argument in arguments)
    return [(name, weight) if name and ":" not in weight else (name + equals + weight, None)
            for name, equals, weight in parts]  # fmt: skip


def make_mix(asked: Asked, given: Given, others_allowed: bool = False) -> Mix:
    """With `others_allowed`, `asked` may pick some of the environments under `envs`."""
    load_anew()
    tables = validate_settings(given.values, given.typed).envs
    if not tables and len(asked) < 2:
        if asked and asked[0][1] is not None:
            _check_weights([validate(_Entry, {"name": "", "weight": asked[0][1]}, "ENV").weight])
        return Mix([make_plan(asked[0][0] if asked else None, given)], [1.0], given, False)
    if not asked and given.values.get("environment"):
        raise UsageError("the settings have both `environment` and `envs`; keep one of them.")
    if options := given.values.get("env"):
        key = next(iter(options))
        raise UsageError(f"in a mix, env.{key} must say whose it is: envs.LABEL.env.{key}.")
    drafts = {}
    weights = []
    for label, (source, table) in _entries(asked, tables, others_allowed).items():
        head: Layer = {key: table.pop(key) for key in ("name", "weight") if key in table}
        entry = validate(_Entry, {"name": label, **head}, f"envs.{label}")
        if stray := flatten(split_per_env(table)[1]):
            key = next(iter(stray))
            advice = f" You gave {key!r}{trl_hint(key)}" if trl_hint(key) else ""
            raise UsageError(
                f"envs.{label}.{key} is not a setting of one environment. Those are: name, weight, "
                f"{', '.join(PER_ENV_KEYS)}.{advice}"
            )
        with within(f"in envs.{label}"):
            env_given = _given_to(label, table, given)
            drafts[label] = Draft(entry.name if "name" in head else source, env_given, label)
        weights.append(entry.weight)
    if others_allowed and not any(weights):  # The mix only evaluated the picked environments.
        weights = [1.0] * len(weights)
    _check_weights(weights)
    trained = {
        label: draft
        for (label, draft), weight in zip(drafts.items(), weights, strict=True)
        if weight
    }
    shared = _common_defaults(
        {label: split_per_env(draft.defaults)[1] for label, draft in trained.items()}, given
    )
    plans = []
    for label, draft in drafts.items():
        with within(f"in envs.{label}"):
            plans.append(draft.plan(merge(shared, split_per_env(draft.defaults)[0])))
    return Mix(plans, weights, given, True)


def make_one(name: Source | None, given: Given) -> Plan:
    """The plan of one environment, which may be picked from a mix."""
    plan, *others = make_mix([(name, None)] if name else [], given, others_allowed=True).plans
    if others:
        raise UsageError(f"the settings are a mix; name one environment, such as {plan.label}.")
    return plan


def values_by_env(given: Given) -> list[Layer]:
    """The settings that are given to each environment under `envs`, or to the only one."""
    tables = validate_settings(given.values, given.typed).envs
    values = [_given_to(label, table, given).values for label, table in tables.items()]
    return values or [given.values]


def _entries(
    asked: Asked, tables: Mapping[str, Layer], others_allowed: bool
) -> dict[str, tuple[Source, Layer]]:
    entries: dict[str, tuple[Source, Layer]] = {}
    for source, weight in asked or [(label, None) for label in tables]:
        label = label_of(source) if isinstance(source, str) else source.__name__
        if label in entries:
            raise UsageError(
                f"{label!r} is named twice. To mix an environment with itself, give it labels: "
                f"a b --set envs.a.name={label} --set envs.b.name={label}"
            )
        table = {**tables.get(label, {}), **({} if weight is None else {"weight": weight})}
        if source != label:  # A file or a class is more specific than a saved name.
            table.pop("name", None)
        entries[label] = source, table
    unasked = [label for label in tables if label not in entries]
    if unasked and not (others_allowed and entries.keys() <= tables.keys()):
        hint = did_you_mean(unasked[0], entries)
        raise UsageError(
            f"there are settings for envs.{unasked[0]}, which is none of the environments "
            f"named{hint} Name all of them, or none."
        )
    return entries


def _check_weights(weights: Sequence[float]) -> None:
    if not any(weights):
        raise UsageError("every environment has weight 0; give at least one a weight above it.")


def _given_to(label: str, table: Layer, given: Given) -> Given:
    """One environment's settings: those outside `envs`, overridden by its own table.

    Flags still win over the file.
    """
    shared = {key: value for key, value in given.values.items() if key != "envs"}
    typed = {key.removeprefix(f"envs.{label}."): text for key, text in given.typed.items()}
    tables = given.flags.get("envs", {})
    flagged = [split_per_env(layer)[0] for layer in (given.flags, tables.get(label, {}))]
    return Given(merge(shared, rewards_as_in(table, given.flags), *flagged), typed)


def _common_defaults(defaults: Mapping[str, Layer], given: Given) -> Layer:
    requested: dict[str, dict[str, Any]] = {}
    for label, layer in defaults.items():
        for key, value in flatten(layer).items():
            requested.setdefault(key, {})[label] = value
    agreed = {}
    for key, by_label in requested.items():
        first, *others = by_label.values()
        if all(other == first for other in others):
            agreed[key] = first
        elif key not in flatten(given.values):
            values = ", ".join(f"{label} {value!r}" for label, value in by_label.items())
            log.info("The defaults of %s disagree (%s), so grpohub's own holds.", key, values)
    return nest(agreed)


def _tree(settings: Settings) -> Layer:
    tables = values_of(settings).items()
    return {key: values_of(value) if isinstance(value, Table) else value for key, value in tables}


def split_per_env(layer: Layer) -> tuple[Layer, Layer]:
    """Split settings into the per-environment ones and the run-wide ones."""
    per_env: Layer = {key: value for key, value in layer.items() if key in PER_ENV_KEYS}
    shared = {key: value for key, value in layer.items() if key not in PER_ENV_KEYS}
    for table, _, key in (dotted.partition(".") for dotted in PER_ENV_KEYS if "." in dotted):
        if isinstance(shared.get(table), Mapping) and key in shared[table]:
            shared[table] = dict(shared[table])
            per_env.setdefault(table, {})[key] = shared[table].pop(key)
    return per_env, shared
