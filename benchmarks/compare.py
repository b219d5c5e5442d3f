"""Time training steps of grpohub and of TRL on the CPU, taking turns.

Each trainer has a process of its own, so that its peak memory is its own. Only one works at a
time, one step each, so that a machine whose speed drifts slows all of them alike.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated
from unittest import mock

import rich.box
import rich.console
import rich.table
import typer

import arithmetic
import random_models
from measuring import MODEL, peak_bytes
from workloads import WORKLOADS

BASELINE = "the baseline"
BASELINE_FOLDERS = ("benchmarks", "core", "envs", "rewards")
"""The baseline brings its own with_grpohub.py, because that file imports grpohub's internals."""


@dataclass(frozen=True)
class Step:
    seconds: float
    tokens: int
    peak_bytes: int
    operations: float
    """The floating-point operations that the step's distinct tokens need. 0 for TRL."""


def _work(pipe: Connection, name: str, model: str, steps: int, micro_batch: int | None) -> None:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    warnings.simplefilter("ignore", FutureWarning)
    sys.stdout = sys.stderr
    out = Path(pipe.recv())
    began = time.perf_counter()

    def step_done(tokens: int, operations: float = 0.0) -> None:
        nonlocal began
        pipe.send(Step(time.perf_counter() - began, tokens, peak_bytes(), operations))
        pipe.recv()
        began = time.perf_counter()

    # One step more than is asked for, so that saving at the end is not timed.
    job = (WORKLOADS[name], model, steps + 1, out)
    if micro_batch is None:
        import with_grpohub

        with_grpohub.train_counting_operations(*job, step_done)
    else:
        import with_trl

        with_trl.train(*job, lambda tokens, seconds: step_done(tokens), micro_batch)


def measure(
    name: str, model: str, steps: int, micro_batches: Sequence[int], baseline: Path | None
) -> tuple[dict[str, list[Step]], float]:
    """Return each trainer's steps after its warm-up step, and the machine's peak FLOP/s."""
    context = multiprocessing.get_context("spawn")
    peak_flops = 0.0
    trainers: dict[str, int | None] = {"grpohub": None}
    if baseline:
        trainers[BASELINE] = None
    trainers |= {f"TRL, micro-batch {size}": size for size in micro_batches}
    model = WORKLOADS[name].model or model
    pipes = {}
    taken = {label: list[Step]() for label in trainers}
    with tempfile.TemporaryDirectory() as scratch:
        if shape := WORKLOADS[name].shape:
            model = str(Path(scratch, shape))
            random_models.save(shape, Path(model))
        try:
            for label, size in trainers.items():
                pipes[label], worker_end = context.Pipe()
                # A spawned process inherits the `sys.path` that this one has at that moment.
                folders = BASELINE_FOLDERS if label == BASELINE else ()
                path = [*(f"{baseline}/{folder}" for folder in folders), *sys.path]
                arguments = (worker_end, name, model, steps + 1, size)
                with mock.patch.object(sys, "path", path):
                    context.Process(target=_work, args=arguments).start()
                worker_end.close()
            order = list(trainers)
            for _ in range(steps + 1):
                peak_flops = max(peak_flops, arithmetic.peak_flops())
                if baseline:
                    # The step that follows TRL's may be slower, so the checkouts swap places. Of an
                    # odd number of timed steps, this checkout takes that place once more.
                    order[0], order[1] = order[1], order[0]
                for label in order:
                    pipes[label].send(str(Path(scratch, label)))
                    taken[label].append(pipes[label].recv())
                    print(f"{name}, {label}: {taken[label][-1].seconds:.1f} s", file=sys.stderr)
        finally:
            for process in multiprocessing.active_children():
                process.kill()
                process.join()
    return {label: timed_steps[1:] for label, timed_steps in taken.items()}, peak_flops


def main(
    workload: Annotated[list[str], typer.Option(help="Repeatable.")] = list(WORKLOADS),  # noqa: B006
    steps: Annotated[int, typer.Option(help="Timed steps, after one to warm up.")] = 3,
    trl_micro_batch: Annotated[
        list[int], typer.Option(help="In place of each workload's own.")
    ] = [],  # noqa: B006
    model: Annotated[str, typer.Option(help="A model with the ChatML template.")] = MODEL,
    baseline: Annotated[
        Path | None, typer.Option(exists=True, resolve_path=True, help="Another checkout to time.")
    ] = None,
) -> None:
    """Print each trainer's median step, and grpohub's ratios to each of TRL's settings."""
    if unknown := set(workload) - set(WORKLOADS):
        raise typer.BadParameter(f"{unknown.pop()!r} is none of {', '.join(WORKLOADS)}")
    columns = ("workload", "trainer", "s/step", "tokens/step", "peak GB", "speed-up", "memory")
    table = rich.table.Table(*columns, box=rich.box.MARKDOWN)
    limits = []
    for name in workload:
        sizes = trl_micro_batch or WORKLOADS[name].trl_micro_batches
        results, peak_flops = measure(name, model, steps, sizes, baseline)
        seconds = {
            k: statistics.median(s.seconds for s in timed_steps)
            for k, timed_steps in results.items()
        }
        peak = {label: timed_steps[-1].peak_bytes for label, timed_steps in results.items()}
        achieved_flops = statistics.median(
            step.operations / step.seconds for step in results["grpohub"]
        )
        limits.append(
            f"{name}: {achieved_flops / 1e9:.0f} of {peak_flops / 1e9:.0f} GFLOP/s, "
            f"{achieved_flops / peak_flops:.0%} of the limit"
        )
        fastest = min(list(seconds)[-len(sizes) :], key=seconds.__getitem__)
        for label, timed_steps in results.items():
            ratios = (seconds[label] / seconds["grpohub"], peak["grpohub"] / peak[label])
            table.add_row(
                name,
                f"{label} (fastest)" if label == fastest else label,
                f"{seconds[label]:.1f}",
                f"{statistics.mean(step.tokens for step in timed_steps):.0f}",
                f"{peak[label] / 1e9:.2f}",
                *("" if label == "grpohub" else f"{ratio:.2f}x" for ratio in ratios),
            )
    rich.console.Console(width=120).print(table)
    print(*limits, sep="\n")


if __name__ == "__main__":
    typer.run(main)
