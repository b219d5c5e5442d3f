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
from compare import MODEL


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
    wait = medians(model, 2, 0.0, False)["learn"]
    print(f"The environment waits {wait:.1f} s, as long as learning took.")
    plain, overlapped = (medians(model, steps, wait, overlap) for overlap in (False, True))
    for name, times in (("plain", plain), ("overlap", overlapped)):
        cells = ", ".join(f"{key} {value:.1f} s" for key, value in times.items())
        print(f"{name}: {60 / times['step']:.1f} steps a minute; {cells}")
    print(f"speed-up {plain['step'] / overlapped['step']:.2f}x")


if __name__ == "__main__":
    typer.run(main)
