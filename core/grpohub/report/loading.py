"""The runs of a report, and which of them differ only by seed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpohub.api.errors import UsageError
from grpohub.runs.changes import Change, read_changes
from grpohub.runs.reading import About, read_about, read_metrics
from grpohub.settings.layers import Layer, flatten, read_file

MAX_RUNS = 100


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    path: Path
    about: About
    settings: Layer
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
    # Names hold as little of the path as tells the runs apart, for a page that is passed around.
    root = Path(os.path.commonpath([place.parent for place in places]))
    families: list[Family] = []
    for place, path in places.items():
        about = read_about(path)
        settings = flatten(read_file(path / "config.toml"))
        name = place.relative_to(root).as_posix()
        run = Run(name, path, about, settings, read_metrics(path), read_changes(path))
        title = path.parent.name if by_folder else ""
        matching = (
            f for f in families if (f.title == title if by_folder else _is_other_seed(run, f))
        )
        if family := next(matching, None):
            family.runs.append(run)
        else:
            families.append(Family([run], title))
    return families


def _is_other_seed(run: Run, family: Family) -> bool:
    first = family.runs[0]
    same = {**run.settings, "seed": None} == {**first.settings, "seed": None}
    new = all(other.settings.get("seed") != run.settings.get("seed") for other in family.runs)
    same_history = run.about.command == first.about.command and run.resumes == first.resumes
    return same and new and same_history
