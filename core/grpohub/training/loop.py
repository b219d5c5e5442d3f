"""The training loop: steps, evaluations and checkpoints. `grpo.py` has the algorithm of a step."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from grpohub.evaluation.metrics import Evaluation, Metrics, evaluation_metrics
from grpohub.isolation import watchdog
from grpohub.runs.disk import FolderLost
from grpohub.runs.folder import RunFolder
from grpohub.runs.log_file import log_path
from grpohub.training.checkpointer import Checkpointer
from grpohub.training.interrupts import Interrupts
from grpohub.training.lost_terminal import discard_lost_output

log = logging.getLogger(__name__)

Callback = Callable[[Metrics], object]
"""Gets a step's metrics, and ends the run by returning True."""
Observer = Callable[[Metrics], None]
"""Gets a step's metrics once they and any checkpoint are in the run folder."""


class Schedule(NamedTuple):
    """When a run evaluates, saves and ends. An interval of 0 means never."""

    steps: int
    eval_every: int
    checkpoint_every: int
    patience: int | None
    """The run ends after this many evaluations in a row with no new best score."""


class Step:
    """One training step. A run can be saved at any time but between `begin_update` and `commit`."""

    def __init__(
        self, number: int, steps: int, interrupts: Interrupts, checkpointer: Checkpointer
    ) -> None:
        self.number = number
        self.progress = (number - 1) / steps
        """The share of the run that is done, for the learning rate's schedule."""
        self.examples_before = checkpointer.examples
        """The sum of the earlier steps' batch sizes, which a resume may have changed."""
        self._interrupts = interrupts
        self._checkpointer = checkpointer
        self._started_at = time.perf_counter()
        self._committed_at = self._started_at
        self._metrics: Metrics = {}

    def begin_update(self) -> None:
        """Call before each optimizer step."""
        self._interrupts.hold()
        self._checkpointer.invalidate()

    def commit(self, metrics: Metrics) -> None:
        """Record the step. This precedes the weight sync, so a failed sync cannot lose it."""
        self._interrupts.hold()
        self._committed_at = time.perf_counter()
        seconds = self._committed_at - self._started_at
        self._metrics = {"step": self.number, **metrics, "time/step": seconds}
        self._checkpointer.mark(self.number, pending=self._metrics)
        self._interrupts.let_through()

    def finish(self) -> Metrics:
        """The step's metrics, with the time of its weight sync."""
        now = time.perf_counter()
        times = {"time/hand_over": now - self._committed_at, "time/step": now - self._started_at}
        metrics = self._metrics | times
        self._checkpointer.mark(self.number, pending=metrics)
        return metrics


class Method(Protocol):
    """GRPO or SFT."""

    def train_step(self, step: Step, folder: RunFolder) -> None:
        """Train on one batch and commit the step. A method that samples then syncs the weights."""


@dataclass
class TrainingLoop:
    """Runs a method's steps, and evaluates and saves between them."""

    method: Method
    evaluate: Callable[[int | None], Evaluation]
    """It gets the step's number, under which it saves the episodes, or None."""
    checkpointer: Checkpointer
    folder: RunFolder
    interrupts: Interrupts
    schedule: Schedule
    callbacks: Sequence[Callback]

    def run(self, observers: Sequence[Observer]) -> None:
        """Train for the steps that are left. However it stops, it saves what it can."""
        checkpointer = self.checkpointer
        with self.interrupts.caught():
            try:
                advice = checkpointer.resume_advice()
                with watchdog.watching(advice, log=log_path(self.folder.path)):
                    self._evaluate_baseline()
                    self._run_steps(observers)
            except FolderLost:
                raise
            except BaseException:
                self.interrupts.hold()
                discard_lost_output()
                checkpointer.save_on_stop()
                raise

    def _evaluate_baseline(self) -> None:
        """Evaluate the resumed weights again, if new settings have altered the held-out reward.

        Later steps have to beat that score to be the best.
        """
        checkpointer = self.checkpointer
        state = checkpointer.state
        lacks_baseline = state.training.scored_since and not checkpointer.evaluations
        is_due_anyway = checkpointer.next_step == state.step and self._is_evaluated(state.step)
        if not self.schedule.eval_every or not lacks_baseline or is_due_anyway:
            return
        # The step's line of metrics and its saved episodes stay those of the old settings.
        evaluation = self.evaluate(None)
        with self.interrupts.deferred():
            checkpointer.add_evaluation(state.step, evaluation)
            checkpointer.mark(state.step, state.training.pending)
        reward = "none" if evaluation.reward is None else f"{evaluation.reward:.3f}"
        log.info("With the new settings, step %d has held-out reward %s.", state.step, reward)

    def _is_evaluated(self, number: int) -> bool:
        every = self.schedule.eval_every
        return bool(every) and (number == self.schedule.steps or _is_due(number, every))

    def _run_steps(self, observers: Sequence[Observer]) -> None:
        for number in range(self.checkpointer.next_step, self.schedule.steps + 1):
            # A resumed step that lacks only its evaluation is finished first.
            if number > self.checkpointer.state.step and self._is_out_of_patience():
                self.folder.set_early_stop(number - 1, "eval.patience")
                log.info(
                    "The run ends after step %d: none of the last %d evaluations had a new best "
                    "score. To go on, resume it with a higher eval.patience.",
                    number - 1,
                    self.checkpointer.state.training.evaluations_since_best,
                )
                return
            metrics, is_last = self._evaluate_and_save(number, self._train(number))
            if is_last and number < self.schedule.steps:
                self.folder.set_early_stop(number, "callback")
            for observe in observers:
                observe(metrics)
            self.interrupts.let_through()
            if is_last:
                return

    def _is_out_of_patience(self) -> bool:
        patience = self.schedule.patience
        without_new_best = self.checkpointer.state.training.evaluations_since_best
        return patience is not None and without_new_best >= patience

    def _callback_stops(self, metrics: Metrics) -> bool:
        """Call every callback, each with its own copy of the metrics."""
        answers = [callback(dict(metrics)) for callback in self.callbacks]
        # Only a boolean counts, because `lambda m: file.write(...)` returns a number.
        stops = any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
        if stops:
            log.info("A callback ends the run after step %d.", metrics["step"])
        return stops

    def _train(self, number: int) -> Metrics:
        state = self.checkpointer.state
        if number <= state.step:
            # Step 0 only evaluates, and a resumed step may lack only its evaluation.
            return state.training.pending or {"step": number}
        step = Step(number, self.schedule.steps, self.interrupts, self.checkpointer)
        self.method.train_step(step, self.folder)
        return step.finish()

    def _evaluate_and_save(self, number: int, metrics: Metrics) -> tuple[Metrics, bool]:
        """The step's line of metrics, and whether the run ends with it."""
        schedule = self.schedule
        self.interrupts.let_through()
        evaluation = None
        is_last = number == schedule.steps
        if self._is_evaluated(number):
            evaluation = self.evaluate(number)
            metrics = metrics | evaluation_metrics(evaluation)
        if number and self._callback_stops(metrics):
            is_last = True
            # The run's last evaluation must be that of its final weights.
            if schedule.eval_every and evaluation is None:
                evaluation = self.evaluate(number)
                metrics = metrics | evaluation_metrics(evaluation)

        self.interrupts.hold()
        self.folder.add_metrics(metrics)
        is_best = evaluation is not None and self.checkpointer.add_evaluation(number, evaluation)
        self.checkpointer.mark(number)
        is_final = is_last or self._is_out_of_patience()
        if number and (is_final or is_best or _is_due(number, schedule.checkpoint_every)):
            self.checkpointer.save()
        return metrics, is_last


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
