"""Whether a run is certain not to fit, from the tensors whose sizes are known exactly."""

from dataclasses import replace

from grpohub.memory.estimate import Exact, estimate
from grpohub.memory.hardware import BFLOAT16, GB
from grpohub.memory.planner import Planner

_EXACT_PARTS = ("frozen_weights", "trainable_weights", "gradients", "optimizer_state", "teacher")
_LOADED_IN_FULL = (None, "mxfp4", "fp8")
"""A checkpoint that is quantized in another way may take less memory than the plan counts."""


def why_refused(planner: Planner) -> str | None:
    """The reason why the run cannot fit however short its episodes are, or None if it might."""
    hardware = planner.hardware
    if planner.is_plugin or planner.models.policy.shape.quantization not in _LOADED_IN_FULL:
        return None
    room = hardware.capacity + hardware.swap
    # A small run fits even by upper bounds, which are quicker to find.
    if _least_need(planner, "nothing") <= room:
        return None
    least = _least_need(planner, "weights")
    if least <= room:
        return None
    return (
        f"the weights, gradients and optimizer state alone take {least / GB:.2f} GB, and the "
        f"device ({hardware.device}) has {hardware.capacity / GB:.2f} GB"
    )


def _least_need(planner: Planner, exact: Exact) -> float:
    """The bytes that the run holds however short its episodes are."""
    models = planner.models
    hardware = planner.hardware
    policy = models.policy.shape
    teachers = tuple(each for each in models.teachers if each.quantization in _LOADED_IN_FULL)
    settings, lengths = planner.envs[0]
    found = estimate(replace(models, teachers=teachers), settings, hardware, lengths, exact)
    parts = found.phases.get("training") or found.phases["peak"]
    least = sum(parts[name] for name in _EXACT_PARTS)
    # Off CUDA the sampler's copy includes prepacked layers, which it can do without.
    if hardware.is_cuda:
        least += parts.get("sampler_copy", 0)
    shares_card = hardware.is_cuda and "vllm" in parts
    # The server's flags may quantize, shard or offload its weights.
    if shares_card and not settings.vllm.args and policy.quantization is None:
        least += BFLOAT16 * policy.parameters
    return least
