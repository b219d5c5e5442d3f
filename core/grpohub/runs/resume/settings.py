"""The settings of a run that is resumed: its own, under those that are given anew."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from grpohub.config.layers import Given, Layer, flatten, merge, nest
from grpohub.config.mix import Asked, values_by_env
from grpohub.config.plan import with_derived
from grpohub.config.rewards import rewards_as_in
from grpohub.config.trl_names import validate_settings
from grpohub.errors import UsageError
from grpohub.registry.files import label_of
from grpohub.secrets.redaction import is_secret

SAFE_TO_CHANGE = (
    *("steps", "epochs", "eval.every", "eval.patience", "checkpoint.*", "trackers.*"),
    *("sampling.max_kl", "vllm.*"),
    *("rollout.timeout", "rewards.*.timeout", "rewards.*.isolate"),
    # These change only how numbers are rounded.
    *("device", "learner.*", "sampling.max_rows", "sampling.cache_gb", "rollout.concurrency"),
    *("sampling.backend", "sampling.url", "tinker.url", "tinker.timeout"),
)
"""The settings that change neither how a run trains nor its scores. `changes.py` has the others."""

_DERIVED = (
    *("sampling.backend", "sampling.lag", "sampling.max_kl"),
    *("algorithm.correction_high", "eval.temperature"),
)
"""The settings whose defaults depend on others. Each comes after those that it depends on."""
_DERIVED_TABLES = ("sampling", "algorithm", "eval")


def on_top_of(saved: Layer, asked: Asked, given: Given, run: Path) -> Given:
    """Merge the given settings over the run's saved ones, so that none need be repeated."""
    names = [label_of(s) if isinstance(s, str) else s.__name__ for s, _ in asked]
    saved_names = list(saved.get("envs", ())) or [label_of(saved.get("environment", ""))]
    # A class may have been saved under its registered name.
    if sorted(names) != sorted(saved_names) and any(isinstance(source, str) for source, _ in asked):
        raise UsageError(
            f"{run} trains on {' '.join(saved_names)}, not {' '.join(names)}: its `environment` "
            "cannot change on --resume, because the checkpoint's place in the order of tasks "
            f"belongs to it. To start a new run from its weights, give --model {run}."
        )
    kept = _with_new_defaults(_without_replaced(saved, given.values), given)
    return Given(merge(kept, given.values), given.typed, given.values)


def _without_replaced(saved: Layer, values: Layer) -> Layer:
    """The saved settings without the rewards, advantage or loss that the given ones replace."""
    if saved.get("default_rewards"):
        # They are saved as if they had been given, and would outlast `default_rewards = false`.
        values = {"rewards": {}, **values}
    kept = rewards_as_in(saved, values)
    given = flatten(values)
    for key, kind in (("algorithm.advantage", "advantages"), ("algorithm.loss", "losses")):
        if isinstance(name := given.get(key), str):
            tables = saved.get(kind, {}).items()
            kept = {
                **kept,
                kind: {label: table for label, table in tables if label == label_of(name)},
            }
    return kept


def _with_new_defaults(saved: Layer, given: Given) -> Layer:
    """The saved settings, where a value that was its default follows what it derives from.

    Otherwise a new `eval.draws` would keep the greedy decoding that was saved for one sample.
    """

    def default_of(key: str, *layers: Layer) -> object:
        table, name = key.split(".")
        merged = merge(*layers)
        tables = {other: merged[other] for other in _DERIVED_TABLES if other in merged}
        tables[table] = {k: v for k, v in tables[table].items() if k != name}
        settings = with_derived(validate_settings(tables, given.typed))
        return getattr(getattr(settings, table), name)

    new = saved
    for key in _DERIVED:
        value = flatten(saved).get(key)
        table = key.partition(".")[0]
        is_open = value is not None and isinstance(given.values.get(table, {}), dict)
        if is_open and value == default_of(key, saved):
            new = merge(new, nest({key: default_of(key, new, given.values)}))
    return new


def unsaved(saved: Layer, given: Given) -> list[str]:
    """The keys of secrets, objects and None, which a resume would silently reset to defaults."""
    kept = {"environment", *map(without_env_prefix, flatten(saved))}
    # The options of an advantage or a loss that is not in use are left out too, and not missed.
    unused = tuple(
        f"{kind}.{name}."
        for kind in ("advantages", "losses")
        for name in given.values.get(kind, {}).keys() - saved.get(kind, {}).keys()
    )
    lost = {key for key in flatten(given.values) if without_env_prefix(key) not in kept}
    needed = {key for key in lost if not is_safe(key)} | secret_keys(given.values)
    return sorted(key for key in needed if not key.startswith(unused))


def secret_keys(settings: Layer) -> set[str]:
    return {key for key, value in flatten(settings).items() if is_secret(key, value)}


def check_given_again(keys: Sequence[str], given: Given, run: Path) -> None:
    """`given` has the new settings on top of the saved ones. A dropped part needs nothing."""
    labels = (label for values in values_by_env(given) for label in values.get("rewards", {}))
    in_use = tuple(f"rewards.{label}." for label in labels)
    trackers = given.values.get("trackers", {}).items()
    turned_off = tuple(f"trackers.{name}." for name, options in trackers if options is False)

    def is_needed(key: str) -> bool:
        key = without_env_prefix(key)
        return key.startswith(in_use) or not key.startswith(("rewards.", *turned_off))

    if missing := [key for key in filter(is_needed, keys) if key not in flatten(given.flags)]:
        raise UsageError(
            f"{run} was started with {', '.join(missing)}, which a run folder does not keep; give "
            f"the same again to resume it, as with --set {missing[0]}=VALUE."
        )


def is_safe(key: str) -> bool:
    return any(fnmatch.fnmatch(without_env_prefix(key), pattern) for pattern in SAFE_TO_CHANGE)


def without_env_prefix(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("envs.") else key
