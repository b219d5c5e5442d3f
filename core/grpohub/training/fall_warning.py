"""The warning that a run is falling from its best."""

import logging
import shlex
from pathlib import Path

from grpohub.errors import UsageError
from grpohub.evaluation.metrics import Metrics
from grpohub.runs.best import find_fall
from grpohub.runs.training_fall import TrainingRewards

log = logging.getLogger(__name__)


class FallWarning:
    """Watches the held-out score and the training reward, and warns once of each fall in each."""

    def __init__(self, run: Path, command: str) -> None:
        self._run = run
        # A run of sft has no training episodes for `why` to read.
        self._tool = "why" if command == "train" else "report"
        self._rewards = TrainingRewards.of_run(run)
        self._warned_at = {"held-out": -1, "training": -1}

    def observe(self, metrics: Metrics) -> None:
        """The step's line of metrics must be in the run folder."""
        step = metrics["step"]
        self._rewards.add(metrics)
        if in_training := self._rewards.fall():
            self._warn("training", in_training.peak_step, step, in_training.describe())
        try:
            held_out = find_fall(self._run) if "eval/reward" in metrics else None
        except UsageError:
            # A file that was damaged meanwhile is no reason to stop training.
            log.debug("The evaluations of %s cannot be read.", self._run, exc_info=True)
            return
        if held_out:
            self._warn("held-out", held_out.best.step, step, held_out.describe())

    def _warn(self, signal: str, best_step: int, step: int, description: str) -> None:
        if best_step <= self._warned_at[signal]:
            return
        self._warned_at[signal] = step
        log.warning(
            "The run is falling from its best: its %s. To see what changed: grpohub %s %s",
            description,
            self._tool,
            shlex.quote(str(self._run)),
        )
