"""Time a step of the `short` workload at its own batch size, and at ten times the prompts."""

import itertools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from compare import MODEL
from memory import peak_bytes
from workloads import WORKLOADS


def measure(prompts: int, model: str, steps: int) -> tuple[float, float]:
    """The median seconds of the steps after the first, and the peak in GB."""
    import with_grpohub

    ends, peaks = [], []

    def step_done(tokens: int) -> None:
        ends.append(time.perf_counter())
        peaks.append(peak_bytes())

    workload = replace(WORKLOADS["short"], prompts=prompts)
    with tempfile.TemporaryDirectory() as scratch:
        with_grpohub.train(workload, model, steps + 1, Path(scratch), step_done)
    return statistics.median(b - a for a, b in itertools.pairwise(ends)), peaks[-1] / 1e9


def main(
    steps: Annotated[int, typer.Option(help="Timed steps, after one to warm up.")] = 2,
    model: Annotated[str, typer.Option(help="A model with the ChatML template.")] = MODEL,
) -> None:
    results = []
    for prompts in (4, 40):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure, prompts, model, steps).result())
        print(f"{prompts} prompts: {results[-1][0]:.1f} s a step, {results[-1][1]:.2f} GB")
    (few_seconds, few_memory), (seconds, memory) = results
    print(f"time {seconds / few_seconds:.2f}x, peak memory {memory / few_memory:.2f}x")


if __name__ == "__main__":
    typer.run(main)
