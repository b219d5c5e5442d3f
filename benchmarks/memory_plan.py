"""The estimate of `grpohub plan` beside the peak memory of real runs, and its time for 70B."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import workloads
from cases.shards import peaks_of

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
# Its rewards always differ, so that no group is dropped.
ENVIRONMENT = """
import random

import grpohub as gh


class Story(gh.Env):
    rewards = {{"random": gh.Reward(lambda episode: random.random())}}

    def tasks(self, split):
        return [gh.Task(str(n), prompt) for n, prompt in enumerate({prompts!r})]

    def step(self, action):
        return "", 0.0, True, False, {{}}
"""


class Shape(NamedTuple):
    model: str
    prompt_words: int
    settings: Mapping[str, int | str]
    ranks: int = 1


_ONE_GROUP = {"batch.prompts": 1, "batch.group_size": 4, "sampling.max_tokens": 16}
_TWO_GROUPS = {"batch.prompts": 2, "sampling.max_tokens": 16}
SHAPES = {
    "lora": Shape(LARGER, 16, _TWO_GROUPS),
    "full": Shape(SMALL, 16, {**_TWO_GROUPS, "lora.rank": 0}),
    "long": Shape(SMALL, 2000, _ONE_GROUP),
    "checkpointing": Shape(SMALL, 2000, {**_ONE_GROUP, "learner.activation_checkpointing": "true"}),
    "replicated": Shape(SMALL, 16, _TWO_GROUPS, ranks=2),
    "sharded": Shape(SMALL, 16, {**_TWO_GROUPS, "learner.fsdp": "true"}, ranks=2),
}


class Finished(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float
    peak_gb: float


def run(*arguments: str) -> Finished:
    """Run a grpohub command in a process of its own."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "grpohub", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`grpohub {' '.join(arguments)}` failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Finished(output, time.perf_counter() - start, cpu_seconds, peak / 2**30)


def compare(shape: Shape, steps: int, scratch: Path) -> tuple[float, float]:
    """The planned and the measured peak, in GB. Of several ranks, the sum of their peaks."""
    texts = (workloads.words(shape.prompt_words, f"prompt {number}") for number in range(8))
    prompts = [f"{text}. Tell a story with these." for text in texts]
    (scratch / "story.py").write_text(ENVIRONMENT.format(prompts=prompts))
    arguments = [f"{scratch / 'story.py'}:Story", "--model", shape.model]
    for key, value in {"device": "cpu", "eval.every": 0, **shape.settings}.items():
        arguments += ["--set", f"{key}={value}"]
    plan = run("plan", *arguments, "--gpus", str(shape.ranks), "--json")
    train = ["train", *arguments, "--steps", str(steps), "--out", str(scratch / "run")]
    return json.loads(plan.output)["total_gb"], sum(peaks_of(train, shape.ranks)) * 1e9 / 2**30


def time_70b(scratch: Path) -> Finished:
    (scratch / "config.json").write_text(json.dumps(LLAMA_70B))
    return run("plan", "reverse-text", "--model", str(scratch), "--gpu-gb", "80", "--json")


def main(
    shape: Annotated[list[str], typer.Option(help="Repeatable.")] = list(SHAPES),  # noqa: B006
    steps: Annotated[int, typer.Option(help="The optimizer has its state from the second.")] = 2,
) -> None:
    for name in shape:
        with tempfile.TemporaryDirectory() as scratch:
            planned, measured = compare(SHAPES[name], steps, Path(scratch))
        error = planned / measured - 1
        print(
            f"{name}: planned {planned:.2f} GB, measured {measured:.2f} GB ({error:+.0%})",
            flush=True,
        )
    with tempfile.TemporaryDirectory() as scratch:
        plan = time_70b(Path(scratch))
    print(f"70B: {plan.seconds:.1f} s, {plan.cpu_seconds:.1f} s of CPU, {plan.peak_gb:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
