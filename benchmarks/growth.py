"""How a step's time and memory grow at ten times the prompts, the context or the group size."""

import contextlib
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
from workloads import Workload

BASE = Workload(prompts=1, prompt_tokens=300, new_tokens=32)
LARGER = {
    "context": replace(BASE, prompt_tokens=3000),
    "group": replace(BASE, group_size=80),
    "prompts": replace(BASE, prompts=10),
}


def measure(workload: Workload, model: str, steps: int) -> tuple[float, float, float]:
    """The median seconds and TFLOP of the steps after the first, and the peak in GB."""
    import with_grpohub

    ends = []
    operations = []
    peaks = []

    def step_done(tokens: int, needed: float) -> None:
        ends.append(time.perf_counter())
        operations.append(needed / 1e12)
        peaks.append(peak_bytes() / 1e9)
        if len(ends) > steps:  # before the run saves itself
            raise StopIteration

    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(StopIteration):
        with_grpohub.train_counting_operations(workload, model, steps + 2, Path(scratch), step_done)
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends))
    return seconds, statistics.median(operations[1:]), peaks[-1]


def main(
    larger: Annotated[list[str], typer.Option(help="Repeatable.")] = list(LARGER),  # noqa: B006
    steps: Annotated[int, typer.Option(help="Timed steps, after one to warm up.")] = 3,
    model: Annotated[str, typer.Option(help="A model with the ChatML template.")] = MODEL,
) -> None:
    results = []
    for name, workload in {"base": BASE, **{name: LARGER[name] for name in larger}}.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure, workload, model, steps).result())
        cells = zip(results[-1], ("s", "TFLOP", "GB"), results[0], strict=True)
        print(name, *(f"{x:.2f} {unit} ({x / base:.2f}x)" for x, unit, base in cells), sep="; ")


if __name__ == "__main__":
    typer.run(main)
