"""The time of a step on one rank and on several, with one thread each, and their gradients."""

import json
import operator
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
import typer

import grpohub as gh
import workloads
from measuring import MODEL, print_table

SHORT_REPLIES = "--set=sampling.max_tokens=2"
"""Rounding changes a sampled token now and then, and equal gradients need equal episodes."""


class Stories(gh.SingleTurnEnv):
    """A reward that is random, but the same for the same reply."""

    rewards = {"random": gh.Reward(lambda episode: random.Random(episode.reply).random())}

    def tasks(self, split: str) -> Sequence[gh.Task]:
        prompts = (f"{workloads.words(10, str(n))}. Tell a story with these." for n in range(999))
        return [gh.Task(str(n), prompt) for n, prompt in enumerate(prompts)]


def train(ranks: int, out: Path, steps: int, flags: Sequence[str]) -> list[dict[str, Any]]:
    """Each step's metrics. One rank is a plain process, without torchrun."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", "grpohub", "train"]
    command += [f"{__file__}:Stories", f"--steps={steps}", f"--out={out}", *flags]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    return list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))


def first_gradient(run: Path) -> torch.Tensor:
    """After one step, AdamW's first moment is the gradient times a constant."""
    files = (run / "checkpoints" / "step-000001").glob("*.safetensors")
    state = {key: t for file in files for key, t in safetensors.torch.load_file(file).items()}
    return torch.cat([state[key].flatten() for key in sorted(state) if key.endswith("/exp_avg")])


def first_episodes(run: Path) -> list[Any]:
    lines = (run / "episodes" / "step-000001.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"] for line in lines]


def main(
    ranks: Annotated[int, typer.Option()] = 2,
    prompts: Annotated[int, typer.Option(help="Groups of 8 in a step.")] = 8,
    steps: Annotated[int, typer.Option(help="Timed steps.")] = 3,
    model: Annotated[str, typer.Option()] = MODEL,
) -> None:
    """Print the median times of a step, without the first, and how far the gradients differ."""
    settings: dict[str, float] = {"batch.prompts": prompts, "sampling.max_tokens": 32}
    settings |= {"eval.every": 0, "optimizer.lr": workloads.LEARNING_RATE, "optimizer.clip": 0}
    flags = [f"--model={model}", *(f"--set={key}={value}" for key, value in settings.items())]
    times = {}
    episodes = {}
    gradients = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (1, ranks):
            out = Path(scratch, f"timed-{count}")
            timed = train(count, out, steps + 1, flags)[1:]
            episodes[count] = first_episodes(out)
            keys = ("step", "rollout", "learn")
            times[count] = {k: statistics.median(row[f"time/{k}"] for row in timed) for k in keys}
            out = Path(scratch, f"compared-{count}")
            train(count, out, 1, [*flags, SHORT_REPLIES])
            gradients[count] = first_gradient(out)
            if first_episodes(out) != first_episodes(out.with_name("compared-1")):
                print("The compared episodes differ, so the gradients do too.")
    rows = []
    for count, gradient in gradients.items():
        row = {"ranks": str(count)} | {f"{key}, s": f"{s:.1f}" for key, s in times[count].items()}
        row["speed-up"] = f"{times[1]['step'] / times[count]['step']:.2f}x"
        equal = sum(map(operator.eq, episodes[count], episodes[1]))
        row["equal episodes in step 1"] = f"{equal} of {len(episodes[1])}"
        row["gradient's error"] = f"{(gradient - gradients[1]).norm() / gradients[1].norm():.0e}"
        rows.append(row)
    print_table(rows)
