"""A study's folder. `docs/evaluation.md` describes it."""

import itertools
import json
import tomllib
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

import pydantic

from grpohub.config.dicts import flatten
from grpohub.config.parsing import read_file
from grpohub.config.request import RunRequest
from grpohub.config.saving import to_toml
from grpohub.errors import UsageError
from grpohub.runs import checkpoints, disk
from grpohub.runs.changes import read_changes
from grpohub.runs.migrations import differs_only_in_secrecy
from grpohub.runs.reading import check_format, read_early_stop, read_metrics, read_record
from grpohub.runs.resume.changeable import is_safe
from grpohub.tools.study.design import Design

FORMAT = 1
RECORD = "study.json"
RESULTS = "results.json"
REPORT = "report.html"
WARM_UP = "warm-up"


class _Record(pydantic.BaseModel):
    format: int = FORMAT
    rules: dict[str, Any]
    """The question, arms, seeds and conditions as they were before any run had ended."""
    settings: dict[str, dict[str, Any]]
    """The settings as given, by arm and by dotted key."""
    stopped: dict[str, str] = {}
    """Why each run that has ever stopped did so."""


def check_out(out: Path, resume: bool) -> None:
    if not (out / RECORD).exists():
        disk.check_empty(out, ignoring={".lock"})
    elif not resume:
        raise UsageError(f"{out} already holds a study; add --resume, or choose another --out.")


def run_path(out: Path, arm: str, seed: int) -> Path:
    return out / arm / f"seed-{seed}"


def is_finished(run: Path) -> bool:
    """Whether a run reached its last step or ran out of patience. It needs no checkpoints."""
    if not (run / "config.toml").exists():
        return False
    if (stop := read_early_stop(run)) and stop.cause == "eval.patience":
        return True
    steps = read_file(run / "config.toml")["steps"]
    found = checkpoints.every(run)
    logged = any(row["step"] == steps for row in read_metrics(run))
    return logged and (not found or checkpoints.step_of(found[-1]) == steps)


def record(out: Path, design: Design, requests: Mapping[str, RunRequest]) -> bool:
    """Record the study, and return whether its rules are still the original ones.

    Changed settings are refused for runs that have begun.
    """
    rules = design.model_dump(
        mode="json",
        include={"question", "seeds", "measures", "gates", "verdict"},
        exclude_defaults=True,
    ) | {"arms": list(design.arms)}
    compared = {"steps", "epochs", "eval.every", "eval.patience"}
    compared = compared.union(*map(flatten, design.arms.values()))
    now = _Record(
        rules=rules,
        settings={arm: _plain(request, compared) for arm, request in requests.items()},
    )
    if (out / RECORD).exists():
        before = _read(out)
        if any(_has_begun(out / name) for name in before.settings):
            if (WARM_UP in before.settings) != (WARM_UP in now.settings):
                raise UsageError(f"{out} cannot gain or lose a warm-up; choose another --out.")
            for name, old in before.settings.items():
                if name == WARM_UP or _has_begun(out / name):
                    _check_unchanged(out / name, old, now.settings.setdefault(name, old))
        if before.stopped or any(map(is_finished, out.glob("*/seed-*"))):
            now.rules = before.rules
            now.stopped = before.stopped
    write(out, RECORD, now.model_dump())
    return now.rules == rules


def record_stop(out: Path, run: str, cause: str) -> None:
    now = _read(out)
    now.stopped[run] = cause
    write(out, RECORD, now.model_dump())


def stops(out: Path) -> dict[str, str]:
    return _read(out).stopped


def check_alike(runs: Iterable[Path], key: str) -> None:
    """Refuse finished runs that differ in this setting.

    A run can be resumed outside the study, and so can a run that serves as its `model`.
    """
    finished = filter(is_finished, runs)
    values = {run: flatten(read_file(run / "config.toml")).get(key) for run in finished}
    for first, other in itertools.pairwise(values):
        if values[first] != values[other]:
            raise UsageError(
                f"{first} has {key} = {values[first]!r} and {other} has {values[other]!r}, so they "
                "cannot be compared. Delete the one that is wrong, and add --resume."
            )


def check_not_altered(runs: Iterable[Path]) -> None:
    """Refuse a run that was resumed outside the study with settings that are not its arm's."""
    for run in runs:
        keys = (key for change in read_changes(run) for key in change.settings)
        if altered := next((key for key in keys if not is_safe(key)), None):
            raise UsageError(
                f"{run} was resumed with another {altered}, so it cannot be compared with the "
                "study's other runs. Delete it, and add --resume."
            )


def _read(out: Path) -> _Record:
    found = read_record(_Record, out / RECORD)
    check_format(out / RECORD, found.format, FORMAT)
    return found


def write(out: Path, name: str, value: Any) -> None:
    with disk.writing(out):
        disk.write_whole(out / name, json.dumps(value, indent=2, allow_nan=False) + "\n")


def _has_begun(run_dir: Path) -> bool:
    return (run_dir / "run.json").exists() or any(run_dir.glob("*/run.json"))


def _plain(request: RunRequest, compared: Set[str]) -> dict[str, Any]:
    """Flat settings without secrets, and without safely changeable keys unless `compared`."""
    flat = flatten(tomllib.loads(to_toml(request.values))).items()
    kept = {key: value for key, value in flat if key in compared or not is_safe(key)}
    return json.loads(json.dumps(kept), parse_constant=str)


def _check_unchanged(run_dir: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    for key in (key for key in {**old, **new} if old.get(key) != new.get(key)):
        if differs_only_in_secrecy(key, old.get(key), new.get(key), was_left_out=True):
            continue
        raise UsageError(
            f"{run_dir} was begun with other settings: {key} was {old.get(key, 'not set')!r:.80} "
            f"and is now {new.get(key, 'not set')!r:.80}. Give the same, or choose another --out."
        )
