"""Writing the folder of `--out`. `docs/evaluation.md` describes its files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpohub.errors import RunError, UsageError
from grpohub.evaluation.metrics import Evaluation, as_json
from grpohub.runs import disk
from grpohub.runs.episode_records import Groups
from grpohub.runs.folder import RunFolder, locked
from grpohub.secrets.redaction import redact_data

EPISODES = "episodes.jsonl"
SUMMARY = "summary.json"


@contextmanager
def empty_folder(out: Path) -> Iterator[RunFolder]:
    """A new or empty folder that can be written to, for this process alone."""
    _check_empty(out)
    with locked(out) as folder:
        # Another process may have finished there before this one had the lock.
        _check_empty(out)
        yield folder


def _check_empty(out: Path) -> None:
    try:
        disk.check_empty(out, ignoring={".lock"})
    except OSError as error:
        raise UsageError(f"cannot use {out}: {error.strerror}; choose another --out.") from error


def save_evaluation(folder: RunFolder, evaluation: Evaluation, groups: Groups, config: str) -> None:
    """The summary is written last, so a folder that has one is complete."""
    try:
        folder.set_config(config)
        folder.write_held_out(EPISODES, groups)
        save_summary(folder, as_json(evaluation))
    except RunError as error:
        raise RunError(f"{error}. The reward was {evaluation.reward}.") from error


def save_summary(folder: RunFolder, summary: Mapping[str, Any]) -> None:
    with disk.writing(folder.path):
        disk.write_whole(folder.path / SUMMARY, json.dumps(redact_data(summary), indent=2) + "\n")
