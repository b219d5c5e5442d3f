"""The settings of a run that is resumed: its own, with only safe changes."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from grpohub.api.errors import UsageError
from grpohub.hub.files import label_of
from grpohub.settings.layers import Given, Layer, flatten, merge
from grpohub.settings.mix import Asked
from grpohub.settings.rewards import rewards_as_in

SAFE_TO_CHANGE = (
    *("steps", "eval.every", "eval.patience", "checkpoint.*", "trackers.*"),
    *("sampling.max_kl", "vllm.*"),
    *("rollout.timeout", "rewards.*.timeout", "rewards.*.isolate"),
    # These change only how numbers are rounded.
    *("device", "learner.*", "sampling.max_rows", "sampling.cache_gb", "rollout.concurrency"),
    *("sampling.backend", "sampling.url", "tinker.url", "tinker.timeout"),
)


def on_top_of(saved: Layer, asked: Asked, given: Given, run: Path) -> Given:
    """Merge the given settings over the run's saved ones, so that none need be repeated."""
    names = [label_of(s) if isinstance(s, str) else s.__name__ for s, _ in asked]
    saved_names = list(saved.get("envs", ())) or [label_of(saved.get("environment", ""))]
    # A class may have been saved under its registered name.
    if sorted(names) != sorted(saved_names) and any(isinstance(source, str) for source, _ in asked):
        raise UsageError(
            f"{run} trains on {' '.join(saved_names)}, not {' '.join(names)}: its `environment` "
            "cannot change on --resume."
        )
    return Given(merge(rewards_as_in(saved, given.values), given.values), given.typed, given.values)


def check_unchanged(saved: Layer, now: Layer, given: Given, run: Path) -> None:
    """Refuse unsafe changes. A new key that was not given comes from a newer grpohub."""
    old = flatten(saved)
    new = flatten(now)
    asked = set(map(_without_env_prefix, flatten(given.values)))
    keys = [*old, *(key for key in new if key not in old and _without_env_prefix(key) in asked)]
    changes = [
        f"{key} was {old.get(key, 'not set')!r:.80} and is now {new.get(key, 'not set')!r:.80}"
        for key in keys
        if old.get(key) != new.get(key) and not is_safe(key)
    ]
    if changes:
        raise UsageError(
            f"{run} cannot be resumed with other settings: {'; '.join(changes[:8])}. Leave them "
            f"out, or start a new run from its weights with --model {run}."
        )


def unsaved(saved: Layer, given: Given) -> list[str]:
    """The keys of secrets, objects and None, which a resume would silently reset to defaults."""
    kept = {"environment", *map(_without_env_prefix, flatten(saved))}
    # The options of an advantage or a loss that is not in use are left out too, and not missed.
    unused = tuple(
        f"{kind}.{name}."
        for kind in ("advantages", "losses")
        for name in given.values.get(kind, {}).keys() - saved.get(kind, {}).keys()
    )
    lost = (key for key in flatten(given.values) if _without_env_prefix(key) not in kept)
    return sorted(key for key in lost if not (is_safe(key) or key.startswith(unused)))


def check_given_again(keys: Sequence[str], given: Given, run: Path) -> None:
    if missing := [key for key in keys if key not in flatten(given.values)]:
        raise UsageError(
            f"{run} was started with {', '.join(missing)}, which a run folder does not keep; give "
            "the same again to resume it."
        )


def is_safe(key: str) -> bool:
    return any(fnmatch.fnmatch(_without_env_prefix(key), pattern) for pattern in SAFE_TO_CHANGE)


def _without_env_prefix(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("envs.") else key
