"""One timed step of each trainer for the GPU benchmark, and the limits of the device."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers

import arithmetic
import with_grpohub
import workloads
from grpohub.backends.local.sampling.engine import Engine
from grpohub.types.tokens import Sample
from workloads import Workload

MOST_TRL_TOKENS = 65_536
"""In a micro-batch. One of this size keeps any GPU busy, so larger ones are not tried."""


@dataclass(frozen=True)
class Step:
    seconds: float
    tokens: int
    setting: str = ""
    decode_bytes_per_second: float = 0.0
    """If each decode step read the weights and each row's cache once, and wrote its state."""
    trainer_operations_per_second: float = 0.0


def grpohub_step(workload: Workload, model: Path, out: Path, device: str) -> Step:
    """The second step, because the first warms the allocator and the libraries up."""
    decode_steps: list[tuple[float, float]] = []
    steps: list[Step] = []
    decode = Engine._decode

    def timed_decode(engine: Engine) -> None:
        table_rows = engine._running.table_rows
        cached_tokens = int(engine._last_positions[table_rows].sum())
        began = time.perf_counter()
        decode(engine)
        seconds = time.perf_counter() - began
        network = engine._network
        weights = arithmetic.weights_read(str(model), len(table_rows))
        state_bytes = 2 * len(table_rows) * network.state_size * torch.float32.itemsize
        cache_bytes = cached_tokens * network.cache_bytes_per_token + state_bytes
        decode_steps.append((seconds, weights * network.placement.dtype.itemsize + cache_bytes))

    def on_step(metrics: dict[str, Any], samples: Sequence[Sample]) -> None:
        decode_seconds, decode_bytes = map(sum, zip(*decode_steps, strict=True))
        decode_steps.clear()
        operations = arithmetic.needed(str(model), workloads.LORA_RANK, samples, forward_passes=1)
        step = Step(
            seconds=metrics["time/step"],
            tokens=metrics["tokens/sampled"],
            decode_bytes_per_second=decode_bytes / decode_seconds,
            trainer_operations_per_second=operations / metrics["time/learn"],
        )
        steps.append(step)

    with mock.patch.object(Engine, "_decode", timed_decode):
        with_grpohub.train(workload, str(model), 2, out, on_step, device)
    return steps[-1]


def trl_step(workload: Workload, model: Path, out: Path, device: str) -> Step:
    """One step at the fastest setting that fits. The trial passes that find it warm the GPU up."""
    import with_trl

    for micro_batch, checkpointing in _trl_settings(workload, model, device):
        free_memory()
        steps: list[tuple[int, float]] = []
        try:
            with_trl.train(
                workload,
                str(model),
                1,
                out,
                lambda tokens, seconds: steps.append((tokens, seconds)),  # noqa: B023
                micro_batch,
                device,
                checkpointing,
            )
        except torch.OutOfMemoryError:
            continue
        setting = f"micro-batch {micro_batch}" + (", checkpointing" if checkpointing else "")
        return Step(seconds=steps[0][1], tokens=steps[0][0], setting=setting)
    raise torch.OutOfMemoryError("TRL fits this device at no setting")


def _trl_settings(workload: Workload, folder: Path, device: str) -> list[tuple[int, bool]]:
    """Micro-batch sizes with or without checkpointing that fit a trial pass, the fastest first."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    lora = peft.LoraConfig(r=workloads.LORA_RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, lora).train()
    prompt = torch.ones(2, 8, dtype=torch.long, device=device)
    model.generate(prompt, attention_mask=prompt, max_new_tokens=4, do_sample=True)
    seconds_per_episode = dict(_trial_passes(model, workload, checkpointing=False))
    # Checkpointing only adds work, so it can win only where the micro-batches are very small.
    if len(seconds_per_episode) < 3:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        seconds_per_episode |= _trial_passes(model, workload, checkpointing=True)
    return sorted(seconds_per_episode, key=seconds_per_episode.__getitem__)


def _trial_passes(
    model: Any, workload: Workload, checkpointing: bool
) -> Iterator[tuple[tuple[int, bool], float]]:
    completion = workload.episode_tokens - workload.prompt_tokens

    def forward_backward(rows: int) -> None:
        ids = torch.ones(rows, workload.episode_tokens, dtype=torch.long, device=model.device)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            logits = model(input_ids=ids, logits_to_keep=completion, use_cache=False).logits
        logits.logsumexp(-1).mean().backward()

    for rows in (2**power for power in itertools.count()):
        if rows > workload.episodes or rows * workload.episode_tokens > MOST_TRL_TOKENS:
            return
        try:
            seconds = _fastest(lambda: forward_backward(rows), tries=2)  # noqa: B023
        except torch.OutOfMemoryError:
            return
        yield (rows, checkpointing), seconds / rows


def device_limits(device: str) -> tuple[float, float]:
    """The bytes that the device reads in a second, and its matmul operations in a second."""
    on_cpu = device == "cpu"
    side = 256 if on_cpu else 8192
    dtype = torch.float32 if on_cpu else torch.bfloat16
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    large = matrix.repeat(16, 1)
    bandwidth = large.nbytes / _fastest(large.sum, tries=10)
    return bandwidth, 2 * side**3 / _fastest(lambda: matrix @ matrix.T, tries=10)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _fastest(work: Callable[[], object], tries: int) -> float:
    times = []
    for _ in range(tries):
        began = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
