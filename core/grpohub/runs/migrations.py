"""Opening what earlier releases stored. A new default must not change what a stored run does.

A run saves every setting that is not None, so one that its `config.toml` lacks is newer than the
run. A new setting whose default changes behaviour gets an entry here with the value that keeps
the old behaviour. Its default must not be None, or new runs would lack it too.
"""

import re
from pathlib import Path
from typing import Any

from grpohub.config.dicts import SettingsDict, merge, nest
from grpohub.config.parsing import read_file
from grpohub.runs.changes import read_changes, settings_before
from grpohub.runs.checkpoints import Best, State
from grpohub.runs.pinned_weights import record_of
from grpohub.runs.reading import read_metrics
from grpohub.secrets.redaction import is_secret
from grpohub.types.model_source import Source

RUN_WIDE: SettingsDict = {"sft.version": 1, "sampling.structured_output": False}
"""The old values of the settings that a mix's environments share, by dotted key."""

BY_ENVIRONMENT: dict[str, SettingsDict] = {
    "dataset": {"env.version": 1},
    "reverse-text": {"env.favour_long": False, "env.length_reward": False},
    "sec-search": {"env.examples": False},
    "svg": {"env.examples": False},
}
"""The old values of options, and of other `mix.PER_ENV_KEYS`, by environment and dotted key."""

OF_JUDGES: SettingsDict = {"sees": "reply"}
"""The old values of the bundled judges' options."""

# A run saves every option, and these tell a bundled judge from a plugin's of the same name.
_JUDGE_OPTIONS = {"question", "rubric", "image", "retries", "request_timeout", "max_characters"}

_ONCE_TAKEN_FOR_SECRET = re.compile(r"(^|[._-])(keys?|token)$", re.IGNORECASE)


def read_settings(path: Path) -> SettingsDict:
    """A settings file. A run's `config.toml` is migrated, and any other gets today's defaults."""
    values = read_file(path)
    is_of_a_run = path.name == "config.toml" and path.expanduser().with_name("run.json").is_file()
    return migrated(values) if is_of_a_run else values


def migrated(saved: SettingsDict) -> SettingsDict:
    """A run's saved settings, with the old value of each setting that is newer than the run."""
    values = merge(nest(RUN_WIDE), _with_old_values(saved, "environment"))
    if isinstance(envs := saved.get("envs"), dict):
        values["envs"] = {label: _with_old_values(table, "name") for label, table in envs.items()}
    return values


def differs_only_in_secrecy(key: str, old: Any, new: Any, was_left_out: bool) -> bool:
    """Whether a setting is saved on one side only, because grpohub's rule for secrets changed.

    None stands for a setting that is not saved. `was_left_out` says that the old one was given.
    """
    if new is None:
        # A list of tables was once saved without its secrets, and is now left out whole.
        has_tables = isinstance(old, list) and any(isinstance(item, dict) for item in old)
        return has_tables or is_secret(key, old)
    may_be_secret = _ONCE_TAKEN_FOR_SECRET.search(key) or "://" in str(new)
    return old is None and was_left_out and bool(may_be_secret)


def migrated_state(state: State, saved: SettingsDict, run: Path) -> State:
    """A checkpoint's state, with the counts that an earlier release did not record."""
    training = state.training.model_copy()
    if training.examples is None and saved:
        training.examples = state.step * settings_before(saved, read_changes(run))["batch.prompts"]
    if "evaluations_since_best" not in training.model_fields_set:
        # Their best evaluation leaves out step 0, so the metrics decide.
        training.best = None
        last_logged = state.step if training.pending is None else state.step - 1
        for row in read_metrics(run):
            if row["step"] <= last_logged and row.get("eval/reward") is not None:
                training.track_best(Best(step=row["step"], reward=row["eval/reward"]))
    return state.model_copy(update={"training": training})


def with_base_weights(state: State, source: Source) -> State:
    """An adapter's checkpoint that does not record its base is held to the base that it has now."""
    if source.adapter is None or state.base_weights is not None:
        return state
    return state.model_copy(update={"base_weights": record_of(source)})


def _with_old_values(table: Any, name_key: str) -> Any:
    if not isinstance(table, dict):  # The validation of the settings reports this.
        return table
    # A bundled environment that a plugin shadows is saved under its full name.
    name = str(table.get(name_key)).removeprefix("grpohub/")
    values = merge(nest(BY_ENVIRONMENT.get(name, {})), table)
    if isinstance(rewards := values.get("rewards"), dict):
        values["rewards"] = {label: _with_old_options(each) for label, each in rewards.items()}
    return values


def _with_old_options(reward: Any) -> Any:
    is_judge = isinstance(reward, dict) and reward.keys() >= _JUDGE_OPTIONS
    return OF_JUDGES | reward if is_judge else reward
