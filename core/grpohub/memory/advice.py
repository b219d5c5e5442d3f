"""The settings that would make a run fit, each with what the estimate says it saves."""

import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from grpohub.config.schema import Lora
from grpohub.errors import UsageError
from grpohub.memory.estimate import Estimate
from grpohub.memory.hardware import GB
from grpohub.memory.planner import CHECKPOINTING, FSDP, Changes, Planner

SMALLEST_SAVING = 0.01
"""A change that saves a smaller share of the total is not worth naming."""


@dataclass(frozen=True)
class Change:
    setting: str
    value: Any
    cost: str
    saved: float
    """The bytes that this change alone takes off the peak."""


@dataclass(frozen=True)
class Advice:
    changes: list[Change]
    """The largest saving comes first."""
    together: Changes
    """Changes with which the run fits and none of which is needless, or else all that help."""
    result: Estimate
    """The estimate with `together`."""


def advise(planner: Planner) -> Advice:
    current = planner.estimate()
    candidates = list(_candidates(planner, current))
    changes = []
    for setting, value, cost in candidates:
        changed = _try(planner, {setting: value})
        if changed and current.total - changed.total >= SMALLEST_SAVING * current.total:
            changes.append(Change(setting, value, cost, current.total - changed.total))
    changes.sort(key=lambda change: -change.saved)
    together = _fewest_changes(planner, {setting: value for setting, value, _ in candidates})
    return Advice(changes, together, planner.estimate(together))


def as_flags(changes: Changes) -> str:
    """The changes as arguments of `grpohub train`."""
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in changes.items()}
    return " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in values.items())


def advice_lines(advice: Advice, with_combination: bool = True) -> list[str]:
    """The advice in words, for `grpohub plan` and for an out-of-memory error."""
    lines = ["Each of these alone saves:"] if advice.changes else []
    flags = [as_flags({change.setting: change.value}) for change in advice.changes]
    for change, flag in zip(advice.changes, flags, strict=True):
        padded = flag.ljust(max(map(len, flags)))
        lines.append(f"  {change.saved / GB:7.2f} GB  {padded}  {change.cost}")
    if not with_combination:
        return lines
    total = f"{advice.result.fullest / GB:.2f} GB"
    if advice.result.fits:
        return [*lines, f"It fits, in {total}, with: {as_flags(advice.together)}"]
    return [*lines, f"No change of these settings makes it fit; at best it needs {total}."]


def layout_advice(planner: Planner) -> str:
    """Where to turn if the settings alone do not help."""
    plan = "`grpohub plan --gpus N` chooses a layout for N cards, and gives its command."
    if (
        planner.sharded
        and planner.hardware.is_cuda
        and planner.settings.sampling.backend == "local"
    ):
        return (
            "The local sampler needs a whole copy of a sharded model on each rank. Give vLLM cards "
            f"of its own instead, with sampling.backend = vllm and vllm.devices. {plan}"
        )
    return plan


def _fewest_changes(planner: Planner, candidates: Changes) -> Changes:
    """Make changes in order until the run fits, and then take back each that is not needed."""
    chosen: dict[str, Any] = {}
    best = planner.estimate()
    for setting, value in candidates.items():
        if best.fits:
            break
        # A change that saves nothing yet is kept, because it may once another phase is the peak.
        trial = _try(planner, chosen | {setting: value})
        if trial and trial.shortfall <= best.shortfall:
            chosen[setting] = value
            best = trial
    for setting in reversed(list(chosen)):
        others = {key: value for key, value in chosen.items() if key != setting}
        trial = _try(planner, others)
        if trial and trial.shortfall <= best.shortfall:
            chosen = others
    return chosen


def _try(planner: Planner, changes: Changes) -> Estimate | None:
    """None if a run would refuse these changes, as it does NF4 without an adapter."""
    try:
        return planner.estimate(changes)
    except UsageError:
        return None


def _candidates(planner: Planner, current: Estimate) -> Iterator[tuple[str, Any, str]]:
    """Each setting with its new value and its cost. Those that change only the speed come first."""
    yield from _speed_candidates(planner, current)
    settings = current.settings
    default_rank = Lora().rank
    has_no_adapter = planner.models.policy.source.adapter is None
    if planner.hardware.precision == "float32":
        yield "precision", "bfloat16", "It rounds more, and is slow without hardware for it."
    if not settings.lora.rank:
        if settings.optimizer.name == "adamw":
            yield "optimizer.name", "muon", "Muon keeps one state for a matrix, and AdamW two."
        # An adapter that was merged comes back with its own rank, which cannot be set.
        if has_no_adapter:
            yield "lora.rank", default_rank, "An adapter trains in place of all weights."
    elif settings.lora.rank > default_rank and has_no_adapter:
        yield "lora.rank", default_rank, "The adapter is smaller."
    if settings.quantization == "none":
        yield "quantization", "nf4", "The frozen linear weights are rounded to 4 bits (QLoRA)."
    if planner.is_sft and planner.sharded and settings.eval.every:
        yield "eval.every", 0, "Nothing is evaluated, so no rank needs a whole model."
    if settings.kl.weight:
        yield "kl.weight", 0, "There is no KL penalty."
    if settings.sampling.max_tokens > 1:
        yield "sampling.max_tokens", settings.sampling.max_tokens // 2, "Replies end earlier."
    if current.workload.turns > 1:
        workload = current.workload
        context = workload.prompt + math.ceil(workload.continuation / 2)
        yield "rollout.max_context", context, "Episodes end earlier."


def _speed_candidates(planner: Planner, current: Estimate) -> Iterator[tuple[str, Any, str]]:
    """The changes that cost time, and leave what is learned as it is."""
    settings = current.settings
    sampling = settings.sampling
    if planner.models.policy.shape.layers and not planner.checkpointing:
        yield CHECKPOINTING, True, "The trainer takes a third more time."
    if planner.sharded:
        yield FSDP, False, "Each rank holds one whole model, for its trainer and its sampler."
    elif planner.hardware.rank_count > 1:
        yield FSDP, True, "The ranks shard the model, and gather each layer for each pass."
    batch = current.workload.micro_batch
    if batch.tokens > batch.episode:
        # Under one episode, a lower budget makes no micro-batch smaller.
        budget = max(batch.episode, batch.tokens // 4)
        yield "learner.token_budget", budget, "There are more micro-batches."
    if sampling.backend == "local":
        cache = max(parts.get("kv_cache", 0) for parts in current.phases.values())
        if (cache_gb := round(cache / GB / 4, 2)) > 0:
            yield "sampling.cache_gb", cache_gb, "More sequences wait for the KV cache."
        if (rows := min(sampling.max_rows or math.inf, current.workload.episodes) // 4) > 0:
            yield "sampling.max_rows", int(rows), "Fewer sequences decode at once."
        if sampling.overlap:
            yield "sampling.overlap", False, "The sampler and the trainer take turns."
    elif not sampling.urls:
        if current.server and not current.vllm_fits:
            share = math.ceil(100 * current.server.need / current.capacity) / 100
            if share < 1:
                flags = [*settings.vllm.args, f"--gpu-memory-utilization={share}"]
                yield "vllm.args", flags, "vLLM takes more of the GPU."
        yield "sampling.backend", "local", "The local sampler shares the trainer's weights."
