"""The settings of a run that is resumed: its own, under those that are given anew."""

import fnmatch
from dataclasses import replace
from pathlib import Path

from grpohub.config.derived import DERIVED_KEYS, with_derived
from grpohub.config.dicts import SettingsDict, flatten, merge, nest
from grpohub.config.mix import without_env_prefix
from grpohub.config.request import RunRequest
from grpohub.config.rewards import rewards_as_in
from grpohub.config.validation import validate_settings
from grpohub.errors import UsageError
from grpohub.registry.files import label_of
from grpohub.runs.changes import Change, read_changes
from grpohub.runs.kept_names import with_kept_names
from grpohub.runs.migrations import read_settings
from grpohub.runs.resume.unsaved import check_objects_given_again, check_settings_given_again
from grpohub.secrets.redaction import HIDDEN

_DERIVED_TABLES = {key.partition(".")[0] for key in DERIVED_KEYS}


def saved_settings(run: Path, from_step: int | None) -> SettingsDict:
    """The run's latest settings, or those with which it went on from this step."""
    settings = read_settings(run / "config.toml")
    for change in reversed(read_changes(run)):
        if from_step is not None and change.step > from_step:
            settings = _undone(settings, change)
    return settings


def _undone(settings: SettingsDict, change: Change) -> SettingsDict:
    old: SettingsDict = {}
    for key, value in change.settings.items():
        # Trackers only watch a run, so the latest ones stay.
        if not key.startswith("trackers."):
            old[key] = None if value.old == HIDDEN else value.old
    # Of a reward that was added, only the weight is sure to be recorded.
    added = [key.removesuffix(".weight") for key in old if _is_weight(key) and old[key] is None]
    return _without_unset(merge(settings, nest(old), nest(dict.fromkeys(added))))


def _is_weight(key: str) -> bool:
    return fnmatch.fnmatch(without_env_prefix(key), "rewards.*.weight")


def _without_unset(table: SettingsDict) -> SettingsDict:
    return {
        key: _without_unset(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }


def on_top_of_saved(
    request: RunRequest, saved: SettingsDict, run: Path, from_step: int | None
) -> RunRequest:
    """The request with the run's saved settings as its file, so that none need be repeated."""
    _check_same_envs(request, saved, run)
    request = with_kept_names(request, saved)
    kept = _with_new_defaults(_without_replaced(saved, request.values), request)
    merged = replace(request, file=kept, flags=request.values)
    check_objects_given_again(merged, saved, run)
    check_settings_given_again(merged, run, from_step)
    return merged


def _check_same_envs(request: RunRequest, saved: SettingsDict, run: Path) -> None:
    labels = [argument.label for argument in request.envs]
    saved_labels = list(saved.get("envs", ())) or [label_of(saved.get("environment", ""))]
    # A class may have been saved under its registered name, so only names can be compared.
    has_names = any(isinstance(argument.source, str) for argument in request.envs)
    if has_names and sorted(labels) != sorted(saved_labels):
        raise UsageError(
            f"{run} trains on {' '.join(saved_labels)}, not {' '.join(labels)}: its `environment` "
            "cannot change on --resume, because the checkpoint's place in the order of tasks "
            f"belongs to it. To start a new run from its weights, give --model {run}."
        )


def _without_replaced(saved: SettingsDict, values: SettingsDict) -> SettingsDict:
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


def _with_new_defaults(saved: SettingsDict, request: RunRequest) -> SettingsDict:
    """The saved settings, where a value that was its default follows what it derives from.

    Otherwise a new `eval.draws` would keep the greedy decoding that was saved for one sample.
    """

    def default_of(key: str, values: SettingsDict) -> object:
        table, name = key.split(".")
        tables = {each: values[each] for each in _DERIVED_TABLES if each in values}
        tables[table] = {other: value for other, value in tables[table].items() if other != name}
        settings = with_derived(validate_settings(tables, request.flag_texts))
        return getattr(getattr(settings, table), name)

    updated = saved
    for key in DERIVED_KEYS:
        value = flatten(saved).get(key)
        # A table that is given as anything but a dict is reported by the validation later.
        is_table = isinstance(request.values.get(key.partition(".")[0], {}), dict)
        if value is not None and is_table and value == default_of(key, saved):
            updated = merge(updated, nest({key: default_of(key, merge(updated, request.values))}))
    return updated
