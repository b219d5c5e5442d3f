"""Showing what `grpohub plan` found."""

from collections.abc import Iterator
from typing import Any

from grpohub.cli import terminal
from grpohub.memory.advice import Advice, advice_lines
from grpohub.memory.estimate import PARTS, Estimate, Parts
from grpohub.memory.hardware import GB
from grpohub.memory.planner import Planner
from grpohub.memory.refusal import why_refused

_LABELS = {
    "sampler_copy": "sampler's copy",
    "sampler_workspace": "sampler's workspace",
    "tower_workspace": "tower's workspace",
    "image_features": "cache of pictures",
    "kl_reference": "KL reference",
    "kv_cache": "KV cache",
    "vllm": "vLLM",
}


def as_json(planner: Planner, estimate: Estimate, advice: Advice | None) -> dict[str, Any]:
    changes = [
        {"setting": change.setting, "value": change.value, "saves_gb": change.saved / GB}
        for change in (advice.changes if advice else ())
    ]
    return {
        "total_gb": estimate.total / GB,
        "fits": estimate.fits,
        "refused": why_refused(planner) is not None,
        "activation_checkpointing": planner.checkpointing,
        "parts": _in_gb(estimate.parts),
        "device": planner.hardware.device,
        "precision": planner.hardware.precision,
        "available_gb": estimate.capacity / GB,
        "phases": {name: _in_gb(parts) for name, parts in estimate.phases.items()},
        "main_memory": _in_gb(estimate.main_memory),
        "changes": changes,
        "fits_with": dict(advice.together) if advice and advice.result.fits else None,
        "notes": list(_notes(planner, estimate)),
    }


def show(title: str, planner: Planner, estimate: Estimate, advice: Advice | None) -> None:
    hardware = planner.hardware
    terminal.say(f"{title} ({hardware.device}, {hardware.precision})\n", "bold")
    phases = estimate.phases.values()
    terminal.say(_row("GB", list(estimate.phases)), "bold")
    for name in PARTS:
        if any(parts.get(name) for parts in phases):
            sizes = [f"{parts[name] / GB:.2f}" if parts.get(name) else "" for parts in phases]
            terminal.say(_row(_label(name), sizes))
    terminal.say(_row("total", [f"{sum(parts.values()) / GB:.2f}" for parts in phases]), "bold")
    terminal.say("\n".join(["", *_notes(planner, estimate), ""]))
    verdict = "It fits" if estimate.fits else "It does not fit"
    need = f"{estimate.total / GB:.2f} GB of {estimate.capacity / GB:.2f} GB"
    but = "" if estimate.vllm_fits else ", and vLLM has too little room to start"
    terminal.say(f"{verdict}: it needs about {need}{but}.", "bold")
    if reason := why_refused(planner):
        terminal.say(f"`grpohub train` refuses this run: {reason}.")
    elif not estimate.fits:
        terminal.say("`grpohub train` would start it, because it may need less than the estimate.")
    for line in advice_lines(advice) if advice else ():
        terminal.say(line)


def _notes(planner: Planner, estimate: Estimate) -> Iterator[str]:
    workload = estimate.workload
    yield (
        f"This assumes prompts of {workload.prompt:,} tokens, episodes of {workload.episode:,} and "
        f"micro-batches of {workload.micro_batch.tokens:,}."
    )
    if planner.why_checkpointing:
        yield planner.why_checkpointing
    if estimate.why_untraced:
        yield (
            "The activations and the KV cache are upper bounds, because the model does not run on "
            f"fake tensors ({estimate.why_untraced})."
        )
    if workload.turns > 1:
        yield f"Each episode is counted with all {workload.turns} turns of rollout.max_turns."
    if estimate.cache_growth:
        yield (
            "The KV cache is counted with one episode. It grows into free memory, up to "
            f"{estimate.cache_growth / GB:.2f} GB."
        )
    if estimate.vllm_need:
        yield (
            f"vLLM needs at least {estimate.vllm_need / GB:.2f} GB on each of its GPUs, and gets "
            f"{estimate.vllm_room / GB:.2f} GB."
        )
    for name, size in estimate.main_memory.items():
        if size:
            yield f"The {_label(name)} takes {size / GB:.2f} GB of main memory."
    yield from planner.notes


def _label(name: str) -> str:
    return _LABELS.get(name, name.replace("_", " "))


def _row(label: str, cells: list[str]) -> str:
    return f"  {label:<20}{''.join(cell.rjust(10) for cell in cells)}".rstrip()


def _in_gb(parts: Parts) -> dict[str, float]:
    return {name: size / GB for name, size in parts.items()}
