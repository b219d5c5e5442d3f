"""The host's own work for 512 replies of 1,000 tokens: all the time that is not tensor arithmetic.

On a GPU the host only launches the arithmetic, so this is the time that the GPU may sit idle.
The model is tiny and runs on the CPU, and its time is left out. The CUDA path is measured with
plain functions in place of its two attention kernels, which changes nothing that the host does.
"""

import functools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import typer
from torch import Tensor

import grpohub as gh
import random_models
from grpohub.algorithm.diagnostics import Staleness
from grpohub.algorithm.objective import Objective
from grpohub.backends.local.learning import head
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.sampling import decoder_probe, rows
from grpohub.backends.local.sampling.engine import Engine
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.local.settings import TOKEN_BUDGET_ON_GPU
from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.attention.paged import PagedBatch
from grpohub.model.attention.varlen import plain_varlen
from grpohub.model.device import choose_placement
from grpohub.model.kernel_catalog import Kernels
from grpohub.model.network import Network
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.sampling import Request
from grpohub.types.tokens import Sample, with_turn

GROUP_SIZE = 8
PROMPT_TOKENS = 200
ARITHMETIC = [
    (Network, "tree_states"),
    (Network, "logits"),
    (rows, "sample_tokens"),
    (head, "score"),
    (Tensor, "backward"),
]


class HostClock:
    """A clock that stands still inside the functions of `ARITHMETIC`."""

    def __init__(self) -> None:
        self._excluded = 0.0
        self._depth = 0

    def now(self) -> float:
        return time.perf_counter() - self._excluded

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, name in ARITHMETIC:
                stack.enter_context(mock.patch.object(owner, name, self._exclude(owner, name)))
            yield

    def _exclude(self, owner: object, name: str) -> Callable[..., Any]:
        function = getattr(owner, name)

        @functools.wraps(function)
        def excluded(*arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            self._depth += 1
            result = function(*arguments, **options)
            self._depth -= 1
            if self._depth == 0:
                self._excluded += time.perf_counter() - began
            return result

        return excluded


def without_attention(
    batch: PagedBatch, layer: int, spec: AttentionSpec, query: Tensor, *others: Any
) -> Tensor:
    """Stands in for the decode kernel. What it computes makes no difference to the host."""
    return query


def decode(
    policy: TrainableModel, clock: HostClock, episodes: int, tokens: int
) -> list[list[Sample]]:
    """Sample with a cache that is full from the start, and with one more group waiting."""
    rng = random.Random(0)
    groups = episodes // GROUP_SIZE
    capacity = groups * (PROMPT_TOKENS + GROUP_SIZE * (tokens - 1))
    # The stand-in for the decode kernel would fail its probe.
    with mock.patch.object(decoder_probe, "require_close"):
        sampler = LocalSampler(policy, episodes, capacity * policy.network.cache_bytes_per_token)
    earlier = [rng.choices(range(3, 500), k=tokens) for _ in range(capacity // tokens + 8)]
    sampler.sample([Request(ModelInput(ids), 1, 1.0, 0, frozenset()) for ids in earlier])

    prompts = [[3 + n, *rng.choices(range(3, 500), k=PROMPT_TOKENS - 1)] for n in range(groups + 1)]
    requests = [
        Request(ModelInput(prompts[n // GROUP_SIZE]), tokens, 1.0, n, frozenset())
        for n in range(episodes + GROUP_SIZE)
    ]
    step_seconds = []
    batch_sizes = []
    cache_fill = []
    decode_step = Engine._decode

    def timed_step(engine: Engine) -> None:
        batch_size = len(engine._running)
        began = clock.now()
        decode_step(engine)
        if batch_size > episodes / 2:
            step_seconds.append(clock.now() - began)
            batch_sizes.append(batch_size)
            cache_fill.append(engine.cache.prefixes.slots_used / capacity)

    with mock.patch.object(Engine, "_decode", timed_step):
        completions = sampler.sample(requests)
    print(
        f"  decode step: {1000 * statistics.mean(step_seconds):.2f} ms, the mean of "
        f"{len(step_seconds)} steps of {min(batch_sizes)} rows with the cache at least "
        f"{min(cache_fill):.1%} full"
    )
    samples = [
        Sample(with_turn([], request.prompt, done.ids, done.logprobs), rng.random())
        for request, done in zip(requests, completions, strict=True)
    ]
    return [samples[start : start + GROUP_SIZE] for start in range(0, episodes, GROUP_SIZE)]


def learn(policy: TrainableModel, clock: HostClock, groups: list[list[Sample]]) -> None:
    runner = LogprobRunner(policy.network, 1.0, TOKEN_BUDGET_ON_GPU)
    accumulator = GradientAccumulator(runner, Objective(gh.get_loss("ppo")))
    began = clock.now()
    tokens = accumulator.backward(groups, Staleness(0.2, 0.2))["tokens/trained"]
    print(f"  trainer pass: {clock.now() - began:.2f} s for {tokens:,} sampled tokens")


def main(
    episodes: Annotated[int, typer.Option(min=2 * GROUP_SIZE)] = 512,
    tokens: Annotated[int, typer.Option(min=3, help="In each reply.")] = 1000,
) -> None:
    """Print the host's time for a decode step and for a trainer pass, on each path."""
    paths = {
        "The CUDA path": Kernels(varlen_attention=plain_varlen, decode_attention=without_attention),
        "The plain path, which also builds attention masks": Kernels(),
    }
    clock = HostClock()
    with tempfile.TemporaryDirectory() as folder, clock.installed():
        random_models.save("toy", Path(folder))
        policy = TrainableModel(
            Source(folder), choose_placement("cpu"), Lora(16, 32, "all-linear", 0)
        )
        for name, kernels in paths.items():
            print(name)
            policy.network = replace(policy.network, kernels=kernels)
            learn(policy, clock, decode(policy, clock, episodes, tokens))
