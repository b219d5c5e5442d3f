"""The time that the default `reverse-text` run takes to reach a held-out similarity."""

import contextlib
import logging
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from grpohub.app.arguments import python_request
from grpohub.app.progress import Progress
from grpohub.app.run import Run


class Reached(Exception):
    """Ends a run that has reached the target."""


class Clock(Progress):
    """Times a run from the end of its first evaluation, and interrupts it at the target."""

    def __init__(self, target: float) -> None:
        self._target = target
        self.seconds = math.inf

    def step(self, metrics: dict[str, Any]) -> None:
        if metrics["step"] == 0:
            self._began = time.perf_counter()
        if (similarity := metrics.get("eval/rewards/similarity")) is not None:
            seconds = time.perf_counter() - self._began
            print(f"  step {metrics['step']}: similarity {similarity:.3f} at {seconds:.0f} s")
            if similarity >= self._target:
                self.seconds = seconds
                raise Reached


def main(
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    target: Annotated[float, typer.Option()] = 0.9,
    model: Annotated[str | None, typer.Option()] = None,
) -> None:
    # Each interrupted run would otherwise say how to resume it.
    logging.disable(logging.WARNING)
    clocks = [Clock(target) for _ in range(seeds)]
    for seed, clock in enumerate(clocks):
        print(f"seed {seed}")
        with tempfile.TemporaryDirectory() as out, contextlib.suppress(Reached):
            request = python_request(
                "reverse-text", settings={"eval": {"every": 10}}, seed=seed, model=model
            )
            Run("train", request, Path(out)).run(clock)
    times = [clock.seconds for clock in clocks]
    listed = ", ".join(f"{seconds:.0f} s" if seconds < math.inf else "never" for seconds in times)
    print(f"Time to {target:g}: {listed}. The median is {statistics.median(times):.0f} s.")


if __name__ == "__main__":
    typer.run(main)
