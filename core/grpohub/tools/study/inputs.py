"""Checking that a study's runs, which may be days apart, had the same inputs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from grpohub.errors import UsageError
from grpohub.runs.changes import read_changes
from grpohub.runs.inputs import WeightsRecord, read_start_inputs
from grpohub.tools.study.folder import is_finished

_ADVICE = "Delete the runs that had the wrong input, and add --resume."


def check_same_inputs(runs_by_arm: Sequence[Sequence[Path]]) -> None:
    """Refuse finished runs whose weights, tasks or own code differ. An upgrade of grpohub may."""
    first_seen: dict[tuple[str, object], tuple[Path, object]] = {}
    for arm, runs in enumerate(runs_by_arm):
        for run in filter(is_finished, runs):
            _check_not_edited(run)
            for name, scope, value in _inputs(run, arm):
                first, expected = first_seen.setdefault((name, scope), (run, value))
                if value != expected:
                    raise UsageError(
                        f"{first} and {run} differ in {name}, so they cannot be compared. {_ADVICE}"
                    )


def _check_not_edited(run: Path) -> None:
    for change in read_changes(run):
        for key, changed in change.inputs.items():
            if not changed.is_upgrade:
                raise UsageError(
                    f"{run} cannot be compared with the study's other runs, because after step "
                    f"{change.step} its {changed.describe(key)}. {_ADVICE}"
                )


def _inputs(run: Path, arm: int) -> Iterator[tuple[str, object, object]]:
    """Each input's name, what else runs must share for it to be compared, and its digest."""
    start = read_start_inputs(run)
    inputs = start.inputs
    if (weights := start.base_weights) is not None:
        base = weights.model_copy(update={"adapter_digest": None})
        yield "their base weights", None, _without_seed(base)
        # Older runs did not record it.
        if weights.adapter_digest is not None:
            yield "the adapter that they started from", None, weights.adapter_digest
    for name, record in inputs.teachers.items():
        yield f"the weights of the teacher {name}", None, _without_seed(record)
    # Arms may name other files, and word their tasks differently.
    for key, digest in inputs.files.items():
        yield f"the file of {key}", arm, digest
    for key, code in inputs.code.items():
        for file, digest in code.files.items():
            yield f"their code in {file}", (arm, key), digest
    release = tuple(code.bundled for code in inputs.code.values())
    for label, splits in inputs.tasks.items():
        for split, tasks in splits.items():
            yield f"the {split} tasks of {label}", (arm, release), tasks


def _without_seed(record: WeightsRecord) -> WeightsRecord:
    """A model plugin builds other weights for each seed."""
    return record.model_copy(update={"weight_sum": None})
