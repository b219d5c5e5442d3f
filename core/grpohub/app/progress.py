"""Telling the user how a run is going, in plain lines."""

import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from grpohub.app.escapes import escape_controls
from grpohub.evaluation.metrics import OPPONENT_STEP, WIN_RATE, Metrics


class Progress:
    """Shows nothing. Subclasses show a run's start and each line of its metrics."""

    def start(self, title: str, steps: int, folder: Path, done: int) -> None:
        pass

    def step(self, metrics: Metrics) -> None:
        pass


class PlainProgress(Progress):
    """One line on standard error for each step and each evaluation."""

    def start(self, title: str, steps: int, folder: Path, done: int) -> None:
        self.steps = steps
        self._start_time = time.monotonic()
        self._start_step = done
        verb = f"Resuming after step {done}: training" if done else "Training"
        self.say(f"{verb} {title} for {steps} steps, into {folder}")

    def step(self, metrics: Metrics) -> None:
        if metrics["step"] == 0:
            self._start_time = time.monotonic()
        else:
            self.show_step(metrics["step"], self._status(metrics))
        if "eval/reward" in metrics:
            score = with_error(metrics["eval/reward"], metrics["eval/stderr"])
            rates = "".join(f"  {rate}" for rate in _win_rates(metrics))
            self.say(f"step {metrics['step']}/{self.steps}  held-out reward {score}{rates}")

    def show_step(self, step: int, status: str) -> None:
        self.say(f"step {step}/{self.steps}  {status}")

    def say(self, line: str) -> None:
        print(escape_controls(line), file=sys.stderr, flush=True)

    def _status(self, metrics: Metrics) -> str:
        step = metrics["step"]
        seconds = metrics["time/step"]
        seconds_left = (
            (time.monotonic() - self._start_time)
            / max(step - self._start_step, 1)
            * (self.steps - step)
        )
        if "reward/mean" in metrics:
            unscored = metrics["reward/unscored"]
            tokens = metrics["tokens/sampled"]
            score = f"reward {number(metrics['reward/mean'])}"
            if unscored:
                score += f" ({unscored} unscored)"
        else:
            score = f"loss {number(metrics.get('loss'))}"
            tokens = metrics["tokens/trained"]
        speed = f"{seconds:.1f} s/step  {tokens / seconds:.0f} tokens/s"
        return f"{score}  {speed}  {timedelta(seconds=round(seconds_left))} left"


def _win_rates(metrics: Metrics) -> Iterator[str]:
    for key, rate in metrics.items():
        prefix, is_win_rate, label = key.partition(f"eval/{WIN_RATE}")
        if is_win_rate:
            name = prefix.removeprefix("env/") + label
            step = metrics.get(f"{prefix}eval/{OPPONENT_STEP}")
            yield f"win rate {number(rate)} against step {step} ({name})"


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def with_error(mean: float | None, stderr: float | None) -> str:
    return number(mean) + ("" if stderr is None else f" ± {stderr:.3f}")
