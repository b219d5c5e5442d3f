"""Time a training step of grpohub and of TRL on one GPU, with random weights and no download.

Each trainer has a process of its own, and only one works at a time. Without a GPU, everything
runs on the CPU at toy size, which checks this script and measures nothing.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated

import rich.box
import rich.console
import rich.table
import torch
import typer

import gpu_trainers
import random_models
from gpu_trainers import Step
from workloads import GPU_WORKLOADS

SHAPES = ["Qwen3-4B", "Qwen3.5-4B", "Qwen3-30B-A3B-8-layers", "Qwen2.5-0.5B"]
TRAINERS = {"grpohub": gpu_trainers.grpohub_step, "TRL": gpu_trainers.trl_step}
COLUMNS = (
    *("shape", "workload", "grpohub s", "TRL s", "speed-up", "tokens", "TRL tokens"),
    *("decode / memory floor", "trainer / matmul peak", "TRL setting"),
)


def _serve(pipe: Connection, trainer: str) -> None:
    """Answer each job with its step, or with why there is none."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    warnings.simplefilter("ignore", FutureWarning)
    sys.stdout = sys.stderr
    # The log says which fast paths are on.
    logging.getLogger("grpohub").addHandler(logging.StreamHandler())
    logging.getLogger("grpohub").setLevel(logging.INFO)
    while True:
        job = pipe.recv()
        result: Step | str
        try:
            result = TRAINERS[trainer](*job)
        except Exception as error:
            logging.exception("%s failed", trainer)
            result = type(error).__name__
        gpu_trainers.free_memory()
        pipe.send(result)


def _cells(
    grpohub_step: Step | str, trl_step: Step | str, bandwidth: float, peak: float
) -> list[str]:
    times = [
        step if isinstance(step, str) else f"{step.seconds:.2f}"
        for step in (grpohub_step, trl_step)
    ]
    tokens = [
        "" if isinstance(step, str) else str(step.tokens) for step in (grpohub_step, trl_step)
    ]
    speed_up = ""
    shares = ["", ""]
    if isinstance(grpohub_step, Step):
        shares[0] = f"{bandwidth / grpohub_step.decode_bytes_per_second:.2f}x"
        shares[1] = f"{grpohub_step.trainer_operations_per_second / peak:.0%}"
        if isinstance(trl_step, Step):
            speed_up = f"{trl_step.seconds / grpohub_step.seconds:.2f}x"
    return [
        *times,
        speed_up,
        *tokens,
        *shares,
        trl_step.setting if isinstance(trl_step, Step) else "",
    ]


def main(
    workload: Annotated[list[str], typer.Option(help="Repeatable.")] = list(GPU_WORKLOADS),  # noqa: B006
    shape: Annotated[list[str], typer.Option(help="Repeatable.")] = SHAPES,
    minutes: Annotated[float, typer.Option(help="What is not done by then is left out.")] = 40,
) -> None:
    """Print both trainers' steps, and how near grpohub comes to the device's own limits."""
    for chosen, known in ((workload, list(GPU_WORKLOADS)), (shape, SHAPES)):
        if unknown := set(chosen) - set(known):
            raise typer.BadParameter(f"{unknown.pop()!r} is none of {', '.join(known)}")
    began = time.monotonic()
    deadline = began + 60 * minutes
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for trainer in TRAINERS:
        pipes[trainer], worker_end = context.Pipe()
        context.Process(target=_serve, args=(worker_end, trainer)).start()
        worker_end.close()

    def ask(trainer: str, *job: object) -> Step | str:
        if time.monotonic() < deadline:
            pipes[trainer].send(job)
            if pipes[trainer].poll(deadline - time.monotonic()):
                return pipes[trainer].recv()
        return "out of time"

    table = rich.table.Table(*COLUMNS, box=rich.box.MARKDOWN)
    is_complete = True
    with tempfile.TemporaryDirectory() as scratch:
        try:
            bandwidth, peak = gpu_trainers.device_limits(device)
            for shape_name in shape if on_gpu else ["toy", "toy-hybrid-moe"]:
                model = Path(scratch, shape_name)
                random_models.save(shape_name, model, device)
                gpu_trainers.free_memory()
                for name in workload:
                    size = GPU_WORKLOADS[name] if on_gpu else GPU_WORKLOADS[name].at_toy_size()
                    grpohub_step, trl_step = (
                        ask(trainer, size, model, Path(f"{model}-{name}-{trainer}"), device)
                        for trainer in TRAINERS
                    )
                    is_complete &= isinstance(grpohub_step, Step) and isinstance(trl_step, Step)
                    table.add_row(
                        shape_name, name, *_cells(grpohub_step, trl_step, bandwidth, peak)
                    )
        finally:
            for process in multiprocessing.active_children():
                process.kill()
                process.join()
            rich.console.Console(width=170).print(table)
    where = torch.cuda.get_device_name() if on_gpu else "The CPU at toy size, which is no GPU"
    print(f"{where}: {bandwidth / 1e12:.2f} TB/s, {peak / 1e12:.1f} TFLOP/s.")
    print(f"torch {torch.__version__}. The benchmark took {time.monotonic() - began:.0f} s.")
    raise typer.Exit(0 if is_complete else 1)


if __name__ == "__main__":
    typer.run(main)
