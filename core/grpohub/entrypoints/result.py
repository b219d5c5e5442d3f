"""What a finished run returns."""

from dataclasses import dataclass, field
from pathlib import Path

from grpohub.evaluation.metrics import Evaluation, Metrics


@dataclass(frozen=True)
class Result:
    """A finished run."""

    path: Path
    """The run folder."""
    checkpoint: Path
    """The folder of the final weights."""
    before: Evaluation | None
    after: Evaluation | None
    """The first and the last evaluation, or None when evaluation is off. An evaluation from
    before the run was resumed has no episodes."""
    metrics: list[Metrics] = field(repr=False)
    """The lines of metrics.jsonl."""
    best: Path | None = None
    """The checkpoint with the highest held-out reward. None if that was step 0's."""
    best_step: int | None = None
    """The step with the highest held-out reward. 0 is the model before training."""


def describe_best(result: Result) -> str | None:
    """A sentence for a run whose final weights are not its best."""
    if result.best_step == 0:
        return (
            "The best held-out reward was that of step 0, before training: no later evaluation "
            "beat it."
        )
    if result.best not in (None, result.checkpoint):
        return f"The best held-out reward was that of {result.best}."
    return None
