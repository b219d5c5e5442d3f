"""Ending a run before its last step: at a callback's request, or when it stops improving."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from grpohub.evaluation.metrics import Metrics
from grpohub.runs.checkpoints import Training

log = logging.getLogger(__name__)

Callback = Callable[[Metrics], object]
"""Gets a step's metrics, and ends the run by returning True."""


@dataclass(frozen=True)
class EarlyStopping:
    callbacks: Sequence[Callback] = ()
    patience: int | None = None

    def callback_stops(self, metrics: Metrics) -> bool:
        """Call every callback, each with its own copy of the metrics."""
        answers = [callback(dict(metrics)) for callback in self.callbacks]
        # Only a boolean counts, because `lambda m: file.write(...)` returns a number.
        stops = any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
        if stops:
            log.info("A callback ends the run after step %d.", metrics["step"])
        return stops

    def is_out_of_patience(self, training: Training) -> bool:
        return self.patience is not None and training.evaluations_since_best >= self.patience
