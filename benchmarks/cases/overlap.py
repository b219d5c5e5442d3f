"""Steps a minute with and without overlap, for an environment that waits as long as an update."""

import asyncio
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import grpohub as gh
import workloads
from measuring import MODEL, print_table


class Waiting(gh.Env):
    """Replies of two tokens, learned from twice: little to sample, and more to learn."""

    class Config(gh.EnvConfig):
        seconds: float = 0.0

    def tasks(self, split: str) -> Sequence[gh.Task]:
        return [gh.Task(str(n), workloads.words(60, str(n))) for n in range(1000)]

    async def step(self, action: str) -> Any:  # type: ignore[override]
        await asyncio.sleep(self.config.seconds)
        return "", workloads.random_reward(), True, False, {}


def medians(model: str, steps: int, seconds: float, overlap: bool) -> dict[str, float]:
    """Median timings, without the first step (warm-up) and the last (which overlaps with none)."""
    settings = {"env.seconds": seconds, "sampling.overlap": overlap, "eval.every": 0}
    settings |= {"batch.prompts": 2, "sampling.max_tokens": 2, "algorithm.epochs": 2}
    settings |= {"optimizer.lr": workloads.LEARNING_RATE}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        run = gh.train(
            Waiting, model=model, steps=steps + 2, out=out, settings=settings, quiet=True
        )
    keys = ("step", "learn", "learner_wait", "sampler_wait")
    return {key: statistics.median(row[f"time/{key}"] for row in run.metrics[1:-1]) for key in keys}


def main(
    steps: Annotated[int, typer.Option(help="Timed steps.")] = 5,
    model: Annotated[str, typer.Option()] = MODEL,
) -> None:
    """Print the median times of a step without and with overlap."""
    wait = medians(model, 2, 0.0, False)["learn"]
    print(f"The environment waits {wait:.1f} s, as long as learning took.")
    plain, overlapped = (medians(model, steps, wait, overlap) for overlap in (False, True))
    rows = []
    for name, times in (("plain", plain), ("overlap", overlapped)):
        row = {"run": name, "steps a minute": f"{60 / times['step']:.1f}"}
        row["speed-up"] = f"{plain['step'] / times['step']:.2f}x"
        rows.append(row | {f"{key}, s": f"{seconds:.1f}" for key, seconds in times.items()})
    print_table(rows)
