"""Episodes a second without workers and with them, for an environment that is bound by Python."""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import grpohub as gh
from measuring import MODEL, print_table

GROUP_SIZE = 8


class Computing(gh.Env):
    """Each of its three turns does a fixed amount of arithmetic, which holds the GIL."""

    class Config(gh.EnvConfig):
        iterations: int = 0

    max_turns = 3

    def tasks(self, split: str) -> Sequence[gh.Task]:
        return [gh.Task(str(number), f"Goal {number}") for number in range(1000)]

    def step(self, action: str) -> Any:
        state = sum(action.encode())
        for _ in range(self.config.iterations):
            state = (state * 48_271 + 1) % 2_147_483_647
        return "up down", state % 100 / 100, False, False, {}


def train(model: Path, out: Path, steps: int, settings: dict[str, Any]) -> list[Any]:
    """The metrics of each step but the first, which warms up."""
    run = gh.train(Computing, model=model, steps=steps + 1, out=out, settings=settings, quiet=True)
    return run.metrics[1:]


def main(
    workers: Annotated[int, typer.Option()] = 2,
    iterations: Annotated[int, typer.Option(help="Of the loop in each turn.")] = 500_000,
    prompts: Annotated[int, typer.Option(help="Groups of 8 in a step.")] = 4,
    steps: Annotated[int, typer.Option(help="Timed steps.")] = 5,
    template_of: Annotated[str, typer.Option(help="Whose chat template to use.")] = MODEL,
) -> None:
    """Train a tiny random model, and print the median episodes a second of whole steps."""
    # Workers import this module for its environment, and need no torch.
    import random_models

    settings = {"env.iterations": iterations, "eval.every": 0, "sampling.max_tokens": 4}
    settings |= {"batch.prompts": prompts, "batch.group_size": GROUP_SIZE}
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        random_models.save_tiny_llama(model, template_of)
        runs = {
            n: train(model, Path(scratch, str(n)), steps, settings | {"rollout.workers": n})
            for n in (0, workers)
        }

    def median(count: int, key: str) -> float:
        return statistics.median(row[f"time/{key}"] for row in runs[count])

    def results(count: int) -> list[tuple[float, float]]:
        return [(row["reward/mean"], row["grad_norm"]) for row in runs[count]]

    rows = [
        {
            "workers": count,
            "episodes a second": f"{prompts * GROUP_SIZE / median(count, 'step'):.1f}",
            "speed-up": f"{median(0, 'step') / median(count, 'step'):.2f}x",
            "step, s": f"{median(count, 'step'):.2f}",
            "rollout, s": f"{median(count, 'rollout'):.2f}",
            "same rewards and gradient norms": results(count) == results(0),
        }
        for count in runs
    ]
    print_table(rows)
