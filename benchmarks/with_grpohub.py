"""A workload trained by grpohub."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

import arithmetic
import grpohub as gh
import workloads
from grpohub.app.arguments import python_request
from grpohub.app.progress import Progress
from grpohub.app.run import Run
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.types.tokens import Sample
from workloads import Workload


def train(
    workload: Workload,
    model: str,
    steps: int,
    out: Path,
    on_step: Callable[[dict[str, Any], Sequence[Sample]], None],
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
) -> None:
    """`on_step` gets each step's metrics, and the episodes that it learned from."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def prompt(number: int) -> Any:
        text = workloads.prompt(workload, number, tokenizer)
        if not workload.image_side:
            return text
        picture = {"type": "image", "image": workloads.image(workload, number)}
        return [{"role": "user", "content": [picture, {"type": "text", "text": text}]}]

    class Talk(gh.Env):
        max_turns = workload.turns
        rewards = {"random": gh.Reward(lambda episode: workloads.random_reward())}

        def tasks(self, split: str) -> Sequence[gh.Task]:
            numbers = range(steps * workload.prompts)
            return [gh.Task(str(n), prompt(n)) for n in numbers]

        def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
            return workloads.observation(workload, action), 0.0, False, False, {}

    class Report(Progress):
        def step(self, metrics: dict[str, Any]) -> None:
            on_step(metrics, [sample for group in backward.call_args.args[1] for sample in group])

    settings = {
        "batch.prompts": workload.prompts,
        "batch.group_size": workload.group_size,
        "sampling.max_tokens": workload.new_tokens,
        "lora.rank": workloads.LORA_RANK,
        "optimizer.lr": workloads.LEARNING_RATE,
        "eval.every": 0,
        "checkpoint.every": 0,
        "device": device,
        **(overrides or {}),
    }
    if workload.image_side:
        settings["vision.max_pixels"] = workload.image_side**2
    request = python_request(Talk, settings=settings, model=model, steps=steps)
    # The patch is only there to see the tokens of each step.
    with mock.patch.object(
        GradientAccumulator, "backward", autospec=True, side_effect=GradientAccumulator.backward
    ) as backward:
        Run("train", request, out).run(Report())


def train_counting_operations(
    workload: Workload, model: str, steps: int, out: Path, step_done: Callable[[int, float], None]
) -> None:
    """`step_done` gets each step's sampled tokens, and the operations that the step needs."""

    def on_step(metrics: dict[str, Any], samples: Sequence[Sample]) -> None:
        operations = arithmetic.needed(model, workloads.LORA_RANK, samples)
        if workload.image_side:
            operations += workload.prompts * arithmetic.tower_pass(model)
        step_done(metrics["tokens/sampled"], operations)

    train(workload, model, steps, out, on_step)
