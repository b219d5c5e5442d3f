"""A sync of all weights beside one reply that is ten times as long as the rest."""

import statistics
import time
from concurrent.futures import wait
from contextlib import closing
from typing import Annotated

import typer

from grpohub.backends.local.build import frozen_logprobs
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.vllm.build import start_vllm_sampler
from grpohub.config.schema import Settings
from grpohub.model.device import choose_placement
from grpohub.model.trainable import TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.sampling import Request, Sampler
from measuring import MODEL, print_table, seconds_of

SHORT_REPLIES = 7


def start_sampler(policy: TrainableModel, url: str | None) -> Sampler:
    if url is None:
        return LocalSampler(policy, overlap=True)
    settings = Settings.model_validate({"sampling": {"url": url}})
    return start_vllm_sampler(policy, [settings], frozen_logprobs(policy))


def sync(policy: TrainableModel, sampler: Sampler) -> None:
    policy.version += 1
    sampler.sync_weights(policy.weights())


def measure(policy: TrainableModel, sampler: Sampler, tokens: int) -> dict[str, float]:
    """Seconds from the end of the short replies, without a sync then and with one."""
    prompt = ModelInput(policy.tokenizer.encode("Tell me a long story about a fox."))
    lengths = [10 * tokens] + SHORT_REPLIES * [tokens]
    requests = [Request(prompt, n, 1.0, seed, frozenset()) for seed, n in enumerate(lengths)]

    long, *short = sampler.submit(requests)
    wait(short)
    found = {"rest of the long reply, s": seconds_of(long.result)}
    found["sync when idle, s"] = seconds_of(sync, policy, sampler)

    long, *short = sampler.submit(requests)
    wait(short)
    began = time.perf_counter()
    found["sync beside it, s"] = seconds_of(sync, policy, sampler)
    versions = long.result().versions
    found["rest of it with that sync, s"] = time.perf_counter() - began
    found["its tokens under the new weights"] = versions.count(policy.version)
    return found


def main(
    tokens: Annotated[int, typer.Option(help="The length of a short reply.")] = 16,
    repeats: Annotated[int, typer.Option()] = 3,
    model: Annotated[str, typer.Option()] = MODEL,
    url: Annotated[str | None, typer.Option(help="A vLLM server of that model.")] = None,
) -> None:
    """Print the median time of a sync, and of the long reply that it does not wait for."""
    policy = TrainableModel(Source(model), choose_placement("auto", "auto"), None)
    with closing(start_sampler(policy, url)) as sampler:
        rounds = [measure(policy, sampler, tokens) for _ in range(repeats)]
    medians = {key: statistics.median(found[key] for found in rounds) for key in rounds[0]}
    share = medians["sync beside it, s"] / medians["rest of the long reply, s"]
    row = {key: f"{value:.3g}" for key, value in medians.items()}
    print_table([row | {"sync / long reply": f"{share:.3f}x"}])
