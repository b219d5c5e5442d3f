"""A run's `changes.jsonl`: the settings and inputs that had changed when it was resumed."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pydantic

from grpohub.config.dicts import SettingsDict, flatten
from grpohub.errors import UsageError
from grpohub.runs.reading import read_about, read_rows

CHANGES = "changes.jsonl"


class ChangedValue(pydantic.BaseModel):
    """None stands for a setting that is not set."""

    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    old: Any
    new: Any


class ChangedInput(pydantic.BaseModel):
    """A part or a file that has its old name, but other content."""

    changed: list[str]
    """What differs, such as "its code in rewards.py"."""
    alters_score: bool
    is_upgrade: bool = False
    """Whether only grpohub's own code differs."""

    def describe(self, key: str) -> str:
        return f"{key} has changed: {', '.join(self.changed)}"


class Change(pydantic.BaseModel):
    """What one resume changed."""

    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    step: int
    """The last step that had the old settings."""
    settings: dict[str, ChangedValue]
    inputs: dict[str, ChangedInput] = {}
    """By their place in the settings, such as `rewards.LABEL`."""
    alters_score: bool
    """Whether the same weights may now get another held-out reward."""
    unsaved: list[str] = []
    """The settings that were given, but that `config.toml` cannot or must not hold."""
    before_evaluation: bool = False
    """Whether `step` had no line of metrics yet, so that its evaluation has the new settings."""

    @property
    def scored_from(self) -> int:
        """The first step whose held-out reward in the metrics has the new settings."""
        return self.step if self.before_evaluation else self.step + 1


def read_changes(run: Path, until: int | None = None) -> list[Change]:
    """With `until`, only those that the run had made when it went on from that step."""
    path = run / CHANGES
    rows = read_rows(path, "step") if path.exists() else ()
    try:
        return [Change.model_validate(row) for row in rows if until is None or row["step"] <= until]
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{path} is damaged: {problem['loc'][0]}: {problem['msg']}.") from error


def settings_before(saved: SettingsDict, changes: Sequence[Change]) -> SettingsDict:
    """The saved settings by dotted key, with these latest changes undone."""
    values = flatten(saved)
    for change in reversed(changes):
        values |= {key: value.old for key, value in change.settings.items()}
    return values


def comparable_from(changes: Iterable[Change], step: int) -> int:
    """The first step whose held-out reward was measured in the same way as this step's."""
    starts = (change.scored_from for change in changes if change.alters_score)
    return max((start for start in starts if start <= step), default=0)


def unsaved_settings(run: Path, until: int | None = None) -> list[str]:
    """The keys that every resume must be given again."""
    changes = read_changes(run, until)
    return changes[-1].unsaved if changes else read_about(run).unsaved
