"""Which settings a resumed run may change, and what a change does to its held-out reward."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from grpohub.config.dicts import SettingsDict, flatten
from grpohub.config.mix import without_env_prefix
from grpohub.errors import UsageError
from grpohub.runs.changes import Change, ChangedValue
from grpohub.runs.migrations import differs_only_in_secrecy
from grpohub.secrets.redaction import redact_setting

# A pattern stands for the same key under `envs.LABEL` too, where `name` and `weight` are.
FIXED = {
    ("model", "backend", "tinker.model", "quantization", "lora.*"): (
        "the checkpoint's weights belong to the old value"
    ),
    ("optimizer.name",): "the checkpoint's optimizer state belongs to the old optimizer",
    ("environment", "name", "env.*", "sft.*", "difficulty.*", "seed"): (
        "the checkpoint's place in the order of tasks belongs to the old value"
    ),
    ("preset",): (
        "a preset only gives defaults, and the run has saved every value, so --set those instead"
    ),
}
"""The settings that cannot change, each with the reason."""

ALTERS_EPISODES = (
    *("eval.tasks", "eval.draws", "eval.temperature", "chat.*", "vision.*"),
    "sampling.structured_output",
    *("sampling.max_tokens", "sampling.stop", "rollout.max_turns", "rollout.max_context"),
)
"""These may change, but the same weights may then have other held-out episodes."""

ALTERS_SCORE = (*ALTERS_EPISODES, "rewards.*", "weight")
"""These may change, but the same weights may then get another held-out reward."""

KEEPS_SCORE = (
    *("batch.*", "optimizer.*", "algorithm.*", "advantages.*", "losses.*", "kl.*"),
    *("teacher.*", "sampling.temperature", "sampling.lag", "sampling.overlap"),
    *("rollout.lockstep", "precision", "default_rewards", "eval.request.*"),
)
"""These may change, and the same weights keep their held-out reward."""

SAFE_TO_CHANGE = (
    *("steps", "epochs", "eval.every", "eval.patience", "checkpoint.*", "trackers.*"),
    *("sampling.max_kl", "vllm.*", "rollout.workers", "ray.*"),
    *("rollout.timeout", "rewards.*.timeout", "rewards.*.isolate"),
    # These change only how numbers are rounded.
    *("device", "learner.*", "sampling.max_rows", "sampling.cache_gb", "rollout.concurrency"),
    *("sampling.backend", "sampling.url", "tinker.url", "tinker.timeout"),
)
"""These change neither how a run trains nor its scores."""


def is_safe(key: str) -> bool:
    return _matches(key, SAFE_TO_CHANGE)


def why_fixed(key: str) -> str | None:
    """Why this setting cannot change on resume, or None if it can."""
    for patterns, reason in FIXED.items():
        if _matches(key, patterns):
            return reason
    if is_safe(key) or _matches(key, (*ALTERS_SCORE, *KEEPS_SCORE)):
        return None
    return "this version of grpohub cannot apply it to a checkpoint"


def differences(
    old: SettingsDict, new: SettingsDict, given: SettingsDict, left_out: Collection[str] = ()
) -> dict[str, ChangedValue]:
    """Compare settings by dotted key. A new key that was not given comes from a newer grpohub.

    `left_out` has the keys that the run was given but did not save.
    """
    asked = set(map(without_env_prefix, flatten(given)))
    # A reward that was added counts however it got there.
    added = (
        key
        for key in new
        if without_env_prefix(key) in asked or _matches(key, ["rewards.*.weight"])
    )
    return {
        key: ChangedValue(old=redact_setting(key, old.get(key)), new=new.get(key))
        for key in (*old, *added)
        if old.get(key) != new.get(key)
        and not differs_only_in_secrecy(key, old.get(key), new.get(key), key in left_out)
    }


def check_allowed(changed: Mapping[str, ChangedValue], run: Path, advice: str) -> None:
    refusals = [
        f"{describe_change(key, value)}, but {reason}"
        for key, value in changed.items()
        if (reason := why_fixed(key))
    ]
    if refusals:
        raise UsageError(
            f"{run} cannot be resumed with these settings: {'; '.join(refusals[:8])}. Leave them "
            f"out, or {advice}"
        )


def describe_change(key: str, value: ChangedValue) -> str:
    old = "not set" if value.old is None else value.old
    new = "not set" if value.new is None else value.new
    return f"{key} was {old!r:.80} and is now {new!r:.80}"


def alters_score(keys: Iterable[str], old: SettingsDict, new: SettingsDict) -> bool:
    """Whether a change of these keys may give the same weights another held-out reward."""
    return any(
        _matches(key, ALTERS_SCORE) and not is_safe(key) and not _is_only_logged(key, old, new)
        for key in keys
    )


def alters_episodes(change: Change) -> bool:
    """Whether the same weights may have other held-out episodes after it, whatever they score."""
    scored_inputs = (key for key, changed in change.inputs.items() if changed.alters_score)
    has_new_input = any(not _matches(key, ["rewards.*"]) for key in scored_inputs)
    return has_new_input or any(_matches(key, ALTERS_EPISODES) for key in change.settings)


def _is_only_logged(key: str, old: SettingsDict, new: SettingsDict) -> bool:
    """Whether the key belongs to a reward that has weight 0 both before and after."""
    if not _matches(key, ["rewards.*"]):
        return False
    weights = (
        weight
        for settings in (old, new)
        for name, weight in settings.items()
        if name.endswith(".weight") and key.startswith(name.removesuffix("weight"))
    )
    return not any(weights)


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(without_env_prefix(key), pattern) for pattern in patterns)
