"""The runs of a report, and which of them differ only by seed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpohub.config.dicts import SettingsDict, flatten
from grpohub.config.parsing import read_file
from grpohub.errors import UsageError
from grpohub.runs.changes import Change, ChangedValue, read_changes
from grpohub.runs.reading import About, read_about, read_metrics
from grpohub.secrets.redaction import redact_setting, remember_secrets

MAX_RUNS = 100


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    path: Path
    about: About
    settings: SettingsDict
    """The run's settings, by dotted key."""
    rows: list[dict[str, Any]]
    resumes: list[Change]
    """The resumes that changed settings."""


@dataclass(frozen=True)
class Family:
    """Runs that differ only by seed."""

    runs: list[Run]
    title: str = ""

    @property
    def name(self) -> str:
        others = len(self.runs) - 1
        seeds = "seeds" if others > 1 else "seed"
        more = f" and {others} more {seeds}" if others else ""
        return self.title or self.runs[0].name + more


def load_families(paths: Sequence[Path], by_folder: bool = False) -> list[Family]:
    """With `by_folder`, a family is the runs of one folder, and is named for it."""
    places = {path.expanduser().resolve(): path.expanduser() for path in paths}
    if len(places) > MAX_RUNS:
        raise UsageError(f"a report takes at most {MAX_RUNS} runs, not {len(places)}.")
    # A report is shared, so a name has only as much of the path as tells the runs apart.
    root = Path(os.path.commonpath([place.parent for place in places]))
    families: list[Family] = []
    for place, path in places.items():
        about = read_about(path)
        rows = read_metrics(path)
        settings, resumes = _settings_without_secrets(path)
        name = place.relative_to(root).as_posix()
        run = Run(name, path, about, settings, rows, resumes)
        title = path.parent.name if by_folder else ""
        if by_folder:
            matching = (family for family in families if family.title == title)
        else:
            matching = (family for family in families if _is_other_seed(run, family))
        if family := next(matching, None):
            family.runs.append(run)
        else:
            families.append(Family([run], title))
    return families


def _settings_without_secrets(run: Path) -> tuple[SettingsDict, list[Change]]:
    """A run's settings and resumes. Secrets that an older run saved are hidden from now on."""
    settings = flatten(read_file(run / "config.toml"))
    resumes = read_changes(run)
    remember_secrets("", settings)
    for resume in resumes:
        for key, value in resume.settings.items():
            remember_secrets(key, [value.old, value.new])
    for resume in resumes:
        resume.settings = {
            key: ChangedValue(old=redact_setting(key, pair.old), new=redact_setting(key, pair.new))
            for key, pair in resume.settings.items()
        }
    return redact_setting("", settings), resumes


def _is_other_seed(run: Run, family: Family) -> bool:
    first = family.runs[0]
    same = {**run.settings, "seed": None} == {**first.settings, "seed": None}
    new = all(other.settings.get("seed") != run.settings.get("seed") for other in family.runs)
    same_history = run.about.command == first.about.command and run.resumes == first.resumes
    return same and new and same_history
