"""Showing what `grpohub plan` found."""

from collections.abc import Iterator, Sequence
from typing import Any

from grpohub.backends.vllm.gpus import gpus_per_replica
from grpohub.cli import terminal
from grpohub.memory.advice import advice_lines
from grpohub.memory.estimate import PARTS, Estimate, Parts
from grpohub.memory.hardware import GB
from grpohub.memory.layouts import Layout
from grpohub.memory.plan import Plan
from grpohub.memory.refusal import why_refused

_LABELS = {
    "sampler_model": "sampler's model",
    "sampler_copy": "sampler's copy",
    "sampler_workspace": "sampler's workspace",
    "tower_workspace": "tower's workspace",
    "image_features": "cache of pictures",
    "kl_reference": "KL reference",
    "kv_cache": "KV cache",
    "vllm": "vLLM",
    "ray_workers": "Ray workers",
}


def as_json(plan: Plan) -> dict[str, Any]:
    layout = plan.layout
    planner = layout.planner
    estimate = layout.estimate
    advice = layout.advice
    changes = [
        {"setting": change.setting, "value": change.value, "saves_gb": change.saved / GB}
        for change in (advice.changes if advice else ())
    ]
    return {
        "total_gb": estimate.fullest / GB,
        "fits": estimate.fits,
        "host_gb": estimate.host / GB,
        "command": plan.command,
        "cards": [
            {"number": number, "role": role, "gb": size / GB}
            for role, numbers, size in _cards(layout)
            for number in numbers
        ],
        "refused": why_refused(planner) is not None,
        "activation_checkpointing": planner.checkpointing,
        "parts": _in_gb(_fullest_card(estimate)),
        "device": planner.hardware.device,
        "precision": planner.hardware.precision,
        "available_gb": estimate.capacity / GB,
        "phases": {name: _in_gb(parts) for name, parts in estimate.phases.items()},
        "main_memory": _in_gb(estimate.main_memory),
        "changes": changes,
        "fits_with": dict(advice.together) if advice and advice.result.fits else None,
        "notes": list(plan.notes),
    }


def show(title: str, plan: Plan) -> None:
    layout = plan.layout
    estimate = layout.estimate
    hardware = layout.planner.hardware
    terminal.say(f"{title} ({hardware.device}, {hardware.precision})\n", "bold")
    if lines := list(_layout_lines(layout)):
        terminal.say("\n".join([*lines, ""]))
    phases = estimate.phases.values()
    heading = (
        "GB" if not hardware.ranks else "GB of a rank" if hardware.is_cuda else "GB of a machine"
    )
    terminal.say(_row(heading, list(estimate.phases)), "bold")
    for name in PARTS:
        if any(parts.get(name) for parts in phases):
            sizes = [f"{parts[name] / GB:.2f}" if parts.get(name) else "" for parts in phases]
            terminal.say(_row(_label(name), sizes))
    terminal.say(_row("total", [f"{sum(parts.values()) / GB:.2f}" for parts in phases]), "bold")
    terminal.say("\n".join(["", *plan.notes, ""]))
    _show_verdict(plan)
    lead = "Run:" if estimate.fits else "The command, without those changes, is:"
    terminal.say(f"\n{lead}\n{plan.command}")


def _show_verdict(plan: Plan) -> None:
    layout = plan.layout
    estimate = layout.estimate
    verdict = "It fits" if estimate.fits else "It does not fit"
    need = f"{estimate.fullest / GB:.2f} GB of {estimate.capacity / GB:.2f} GB"
    but = "" if estimate.vllm_fits else ", and vLLM has too little room to start"
    terminal.say(f"{verdict}: it needs about {need}{but}.", "bold")
    if reason := why_refused(layout.planner):
        terminal.say(f"`grpohub train` refuses this run: {reason}.")
    elif not estimate.fits:
        terminal.say("`grpohub train` would start it, because it may need less than the estimate.")
    for line in advice_lines(layout.advice) if layout.advice else ():
        terminal.say(line)
    if plan.other_hardware:
        terminal.say(plan.other_hardware)


def _layout_lines(layout: Layout) -> Iterator[str]:
    """What each card of a machine is for, and what it and the main memory hold."""
    estimate = layout.estimate
    hardware = layout.planner.hardware
    if hardware.ranks:
        machines = f" on {hardware.machines} machines" if hardware.machines > 1 else ""
        holds = "shard the model" if layout.planner.sharded else "each hold the whole model"
        yield f"{hardware.ranks} ranks{machines} {holds}."
    for role, numbers, size in _cards(layout):
        yield f"{_row(_span(numbers), [f'{size / GB:.2f} GB'])}  {_use(role, estimate)}"
    if estimate.main_memory:
        parts = [(size, name) for name, size in estimate.main_memory.items() if size]
        listed = ", ".join(f"{_label(name)} {size / GB:.2f}" for size, name in sorted(parts)[::-1])
        yield f"{_row('main memory', [f'{estimate.host / GB:.2f} GB'])}  {listed}"


def _cards(layout: Layout) -> Iterator[tuple[str, Sequence[int], float]]:
    """The cards of one machine by their role, with the bytes that each needs."""
    estimate = layout.estimate
    hardware = layout.planner.hardware
    if hardware.is_cuda:
        yield "trainer", range(hardware.ranks_per_machine), estimate.total
    if estimate.server and (devices := estimate.settings.vllm.devices):
        yield "vllm", sorted(devices), estimate.server.need


def _fullest_card(estimate: Estimate) -> Parts:
    if estimate.fullest > estimate.total:
        return dict.fromkeys(PARTS, 0.0) | {"vllm": estimate.fullest}
    return estimate.parts


def _use(role: str, estimate: Estimate) -> str:
    settings = estimate.settings
    if role == "trainer":
        return "training and sampling" if settings.sampling.backend == "local" else "training"
    size = gpus_per_replica(settings.vllm.devices, settings.vllm.args)
    replicas = len(settings.vllm.devices) // size
    return f"vLLM: {_counted(replicas, 'replica')} of {_counted(size, 'card')}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _span(numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"card {numbers[0]}"
    is_range = numbers[-1] - numbers[0] == len(numbers) - 1
    return f"cards {f'{numbers[0]} to {numbers[-1]}' if is_range else ', '.join(map(str, numbers))}"


def _label(name: str) -> str:
    return _LABELS.get(name, name.replace("_", " "))


def _row(label: str, cells: list[str]) -> str:
    return f"  {label:<20}{''.join(cell.rjust(10) for cell in cells)}".rstrip()


def _in_gb(parts: Parts) -> dict[str, float]:
    return {name: size / GB for name, size in parts.items()}
