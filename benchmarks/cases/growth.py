"""How a step's time and memory grow at ten times the prompts, the context or the group size."""

import contextlib
import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from measuring import MODEL, in_own_process, peak_bytes, print_table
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
        # The run ends here, so that saving it does not count towards the peak.
        if len(ends) > steps:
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
    """Print each workload's step, with its ratios to the base workload."""
    base = in_own_process(measure, BASE, model, steps)
    results = {"base": base}
    for name in larger:
        results[name] = in_own_process(measure, LARGER[name], model, steps)
    rows = []
    for name, figures in results.items():
        row = {"workload": name}
        for unit, figure, base_figure in zip(("s", "TFLOP", "GB"), figures, base, strict=True):
            row[unit] = f"{figure:.2f} ({figure / base_figure:.2f}x)"
        rows.append(row)
    print_table(rows)
