"""Keeping the steps that a resume goes back past, as a run of their own inside the run's folder.

The whole copy is made before the run loses anything, so a kill at any moment loses nothing. Its
files are hard links, which take no room. That is safe because a run replaces its files, and never
edits them. The few that it appends to are copied.
"""

import itertools
import os
import shutil
from pathlib import Path

from grpohub.runs import checkpoints, disk
from grpohub.runs.changes import CHANGES
from grpohub.runs.log_file import log_path
from grpohub.runs.reading import DIFFICULTY, EARLY_STOP, EVAL, OPPONENT
from grpohub.runs.retention import with_their_bests

BRANCH = "branch"
DAMAGED = "damaged"
_HEX = "[0-9a-f]"
_COPIED = ("run.json", "config.toml", "metrics.jsonl", CHANGES, EARLY_STOP, DIFFICULTY)
_LINKED = (
    *(f"{folder}/step-*.jsonl" for folder in ("episodes", EVAL, OPPONENT)),
    *(f"attachments/{_HEX * 24}.*", f"base-{_HEX * 16}", "tensorboard/events.*"),
)


def copy_run(run: Path, kind: str, step: int) -> Path:
    """Copy the run to its next free folder KIND-N, with its checkpoints after this step.

    A branch has that step's too, so that another fix can start there after the run has pruned it.
    """
    places = (run / f"{kind}-{number}" for number in itertools.count(1))
    place = next(path for path in places if not os.path.lexists(path))
    first = step if kind == BRANCH else step + 1
    later = (path for path in checkpoints.every(run) if checkpoints.step_of(path) >= first)
    linked = [path for pattern in _LINKED for path in run.glob(pattern)]
    draft = disk.partial(place)
    remove_drafts(run)
    try:
        draft.mkdir()
        for file in (*(run / name for name in _COPIED), log_path(run)):
            if file.exists():
                _copy(file, draft / file.name)
        for path in (*linked, *with_their_bests(run, later)):
            _link(path, draft / path.relative_to(run))
        draft.replace(place)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return place


def remove_drafts(run: Path) -> None:
    """A copy that a kill cut short would keep pruned checkpoints on the disk."""
    for kind in (BRANCH, DAMAGED):
        for draft in run.glob(disk.partial(Path(f"{kind}-*")).name):
            shutil.rmtree(draft)


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        # A run may come from anyone, so what a link leads to is not brought into it.
        target.symlink_to(source.resolve())
    elif source.is_dir():
        target.mkdir()
        for path in source.iterdir():
            _link(path, target / path.name)
    else:
        try:
            target.hardlink_to(source)
        except OSError:  # Some file systems have no hard links.
            _copy(source, target)


def _copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    disk.sync(target)
