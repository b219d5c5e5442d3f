"""The settings of a run that is resumed: its own, under those that are given anew."""

from dataclasses import replace
from pathlib import Path

from grpohub.config.derived import DERIVED_KEYS, with_derived
from grpohub.config.dicts import SettingsDict, flatten, merge, nest
from grpohub.config.request import RunRequest
from grpohub.config.rewards import rewards_as_in
from grpohub.config.validation import validate_settings
from grpohub.errors import UsageError
from grpohub.registry.files import label_of
from grpohub.runs.kept_names import with_kept_names
from grpohub.runs.resume.unsaved import check_objects_given_again, check_settings_given_again

_DERIVED_TABLES = {key.partition(".")[0] for key in DERIVED_KEYS}


def on_top_of_saved(request: RunRequest, saved: SettingsDict, run: Path) -> RunRequest:
    """The request with the run's saved settings as its file, so that none need be repeated."""
    _check_same_envs(request, saved, run)
    request = with_kept_names(request, saved)
    kept = _with_new_defaults(_without_replaced(saved, request.values), request)
    merged = replace(request, file=kept, flags=request.values)
    check_objects_given_again(merged, saved, run)
    check_settings_given_again(merged, run)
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
