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
    """The checkpoint with the highest held-out reward."""
