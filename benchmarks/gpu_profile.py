"""Show where grpohub's step spends its time on one GPU, with random weights and no download.

The first step compiles kernels, and has one decode step and one micro-batch profiled. The second
is timed. Without a GPU, everything runs at toy size, which checks this script and measures nothing.
"""

import json
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer
from torch.profiler import ProfilerActivity, profile

import arithmetic
import gpu_trainers
import random_models
import with_grpohub
import workloads
from grpohub.app.progress import Progress
from grpohub.app.run import Run
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.sampling.engine import Engine
from grpohub.memory.planner import make_planner
from grpohub.types.tokens import Sample
from workloads import Workload

WORKLOADS = {**workloads.GPU_WORKLOADS, "large": workloads.LARGE_WORKLOAD}
KERNELS_SHOWN = 16


@contextmanager
def printing_kernels(title: str) -> Iterator[None]:
    """Print the kernels that took the longest within the block."""
    on_gpu = torch.cuda.is_available()
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    gpu_trainers.synchronize()
    with profile(activities=[activity]) as profiler:
        began = time.perf_counter()
        yield
        gpu_trainers.synchronize()
        seconds = time.perf_counter() - began
    rows = [
        (row.self_device_time_total if on_gpu else row.self_cpu_time_total, row.count, row.key)
        for row in profiler.key_averages()
    ]
    rows = sorted((row for row in rows if row[0]), reverse=True)
    busy = sum(row[0] for row in rows) / 1000
    kernels = sum(row[1] for row in rows)
    print(f"  {title}: {1000 * seconds:.1f} ms profiled, {busy:.1f} ms in {kernels} kernels")
    for microseconds, count, name in rows[:KERNELS_SHOWN]:
        print(f"    {microseconds / 1000:8.2f} ms {count:5} x {name[:130]}")


def measure(workload: Workload, model: Path, out: Path, device: str, overrides: Any) -> None:
    seconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    steps_done = 0
    passes = LogprobRunner.passes
    start = Run.run

    def timed(name: str) -> Any:
        method = getattr(Engine, name)

        def call(*arguments: Any) -> None:
            calls[name] += 1
            is_halfway = name == "_decode" and calls[name] == workload.new_tokens // 2
            with ExitStack() as stack:
                if is_halfway and not steps_done:
                    stack.enter_context(printing_kernels("A decode step"))
                began = time.perf_counter()
                method(*arguments)
                seconds[name] += time.perf_counter() - began  # type: ignore[assignment]

        return mock.patch.object(Engine, name, call)

    def profiled_passes(runner: LogprobRunner, batches: list[Any]) -> Iterator[Any]:
        calls["micro-batches"] = len(batches)
        if device == "cuda":
            # The KV cache fills the card, so only the trainer's peak says anything.
            torch.cuda.reset_peak_memory_stats()
        if steps_done:
            yield from passes(runner, batches)
            return
        yield from passes(runner, batches[:-1])
        with printing_kernels("A micro-batch"):
            yield from passes(runner, batches[-1:])

    def on_step(metrics: dict[str, Any], samples: Sequence[Sample]) -> None:
        nonlocal steps_done
        steps_done += 1
        operations = arithmetic.needed(str(model), workloads.LORA_RANK, samples, forward_passes=1)
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
        print(
            f"  Step {steps_done}: {metrics['time/step']:.2f} s for {metrics['tokens/sampled']} "
            f"tokens. Prefill {seconds['_prefill']:.2f} s, {calls['_decode']} decode steps "
            f"{seconds['_decode']:.2f} s, {calls['micro-batches']} micro-batches "
            f"{metrics['time/learn']:.2f} s at {operations / metrics['time/learn'] / 1e12:.0f} "
            f"TFLOP/s in {peak / 2**30:.1f} GB. Sampler KL {metrics['staleness/kl']:.1e}."
        )
        seconds.clear()
        calls.clear()

    def planned_run(run: Run, progress: Progress) -> Any:
        for phase, parts in make_planner(run.config).estimate().phases.items():
            print(f"  `grpohub plan` estimates {sum(parts.values()) / 2**30:.1f} GB for {phase}.")
        return start(run, progress)

    with (
        timed("_prefill"),
        timed("_decode"),
        mock.patch.object(LogprobRunner, "passes", profiled_passes),
        mock.patch.object(Run, "run", planned_run),
    ):
        with_grpohub.train(workload, str(model), 2, out, on_step, device, overrides)


def main(
    workload: Annotated[list[str], typer.Option(help="Repeatable.")] = ["reasoning"],  # noqa: B006
    shape: str = "Qwen3-4B",
    settings: Annotated[str, typer.Option(help='JSON, such as {"lora.rank": 32}.')] = "{}",
) -> None:
    """Print the parts of a step, and the slowest kernels of decoding and of the trainer."""
    logging.getLogger("grpohub").addHandler(logging.StreamHandler())
    logging.getLogger("grpohub").setLevel(logging.INFO)
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        random_models.save(shape if on_gpu else "toy", model, device)
        for name in workload:
            gpu_trainers.free_memory()
            size = WORKLOADS[name] if on_gpu else WORKLOADS[name].at_toy_size()
            print(f"{shape if on_gpu else 'toy'}, {name}:")
            began = time.perf_counter()
            measure(size, model, Path(scratch, name), device, json.loads(settings))
            print(f"  With loading, the run took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    typer.run(main)
