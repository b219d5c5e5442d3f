"""Tokens a second on the `short` workload: the local sampler, `generate`, and vLLM if it is given.

The others get the model without an adapter, which is their best case. The local sampler has one,
and its time includes merging it.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Annotated

import torch
import typer

import workloads
from compare import MODEL
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.samplers import start_vllm
from grpohub.config.schema import Settings
from grpohub.model.device import choose_placement
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.sampling import Request, Sampler

SHORT = workloads.WORKLOADS["short"]


def prompts_of(policy: TrainableModel, step: int) -> list[list[int]]:
    numbers = range(step * SHORT.prompts, (step + 1) * SHORT.prompts)
    texts = [workloads.prompt(SHORT, number, policy.tokenizer) for number in numbers]
    chats = [[{"role": "user", "content": t}] for t in texts for _ in range(SHORT.group_size)]
    return policy.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def sample(sampler: Sampler, prompts: list[list[int]], stop: set[int]) -> int:
    asked = [
        Request(ModelInput(p), SHORT.new_tokens, 1.0, n, frozenset(stop))
        for n, p in enumerate(prompts)
    ]
    return sum(len(sampler.wait(future).ids) for future in sampler.submit(asked))


def generate(policy: TrainableModel, prompts: list[list[int]]) -> int:
    batch = policy.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": SHORT.new_tokens}
    replies = policy.model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :]
    ended = torch.isin(replies, torch.tensor(list(policy.end_ids))).int()
    return int((ended.cumsum(1) - ended == 0).sum())


def main(
    steps: Annotated[int, typer.Option(help="Timed batches, after one to warm up.")] = 3,
    model: Annotated[str, typer.Option()] = MODEL,
    vllm: Annotated[str | None, typer.Option(help="The program of vLLM's CPU build.")] = None,
) -> None:
    source = Source(model)
    cpu = choose_placement("cpu")
    rank = workloads.LORA_RANK
    adapted = TrainableModel(source, cpu, Lora(rank, 2 * rank, "all-linear", 0))
    plain = TrainableModel(source, cpu, frozen=True)
    local = LocalSampler(adapted)

    def sample_locally(prompts: list[list[int]]) -> int:
        local.sync_weights(adapted.weights())
        return sample(local, prompts, plain.end_ids)

    samplers: dict[str, Callable[[list[list[int]]], int]] = {"local": sample_locally}
    samplers["generate"] = lambda prompts: generate(plain, prompts)
    with ExitStack() as stack:
        if vllm:
            given = {"vllm": {"command": vllm, "args": "--enforce-eager"}}
            settings = Settings.model_validate(given | {"rollout": {"max_context": 256}})
            read = LogprobRunner(plain.network, 1.0, 1, prefix_tree=False).logprobs
            server = stack.enter_context(
                closing(start_vllm(plain, [settings], lambda g, _: read(g)))
            )
            samplers["vLLM"] = lambda prompts: sample(server, prompts, plain.end_ids)
        rates = {name: list[float]() for name in samplers}
        for prompts in (prompts_of(plain, step) for step in range(steps + 1)):
            for name, sampler in samplers.items():
                time.sleep(2)  # an idle server spins for a moment before it sleeps
                began = time.perf_counter()
                rates[name].append(sampler(prompts) / (time.perf_counter() - began))
    medians = {name: statistics.median(step_rates[1:]) for name, step_rates in rates.items()}
    for name, rate in medians.items():
        print(f"{name}: {rate:.0f} tokens/s, {rate / medians['generate']:.2f}x generate")


if __name__ == "__main__":
    typer.run(main)
