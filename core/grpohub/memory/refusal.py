"""Whether a run is certain not to fit, from the tensors whose sizes are known exactly."""

from dataclasses import replace

from grpohub.memory.estimate import estimate
from grpohub.memory.hardware import BFLOAT16, GB
from grpohub.memory.model_shape import ModelShape
from grpohub.memory.planner import Planner

_EXACT_PARTS = (
    *("frozen_weights", "trainable_weights", "gradients", "optimizer_state"),
    *("sampler_copy", "teacher"),
)
_LOADED_IN_FULL = (None, "mxfp4", "fp8")
"""A checkpoint that is quantized in another way may take less memory than the plan counts."""


def why_refused(planner: Planner) -> str | None:
    """The reason why the run cannot fit however short its episodes are, or None if it might."""
    models = planner.models
    hardware = planner.hardware
    if planner.is_plugin or models.policy.quantization not in _LOADED_IN_FULL:
        return None
    teachers = [each for each in models.teachers if each.quantization in _LOADED_IN_FULL]
    models = replace(
        models, policy=_text_only(models.policy), teachers=tuple(map(_text_only, teachers))
    )
    settings, lengths = planner.envs[0]
    phases = estimate(models, settings, hardware, lengths).phases
    parts = phases.get("training") or phases["peak"]
    # Off CUDA the sampler's copy includes prepacked layers, which it can do without.
    names = [name for name in _EXACT_PARTS if hardware.is_cuda or name != "sampler_copy"]
    least = sum(parts.get(name, 0) for name in names)

    sampling = settings.sampling
    is_own_server = sampling.backend == "vllm" and not sampling.urls
    shares_card = is_own_server and hardware.is_cuda and not settings.vllm.devices
    # The server's flags may quantize, shard or offload its weights.
    if shares_card and not settings.vllm.args and models.policy.quantization is None:
        least += BFLOAT16 * models.policy.parameters
    if least <= hardware.capacity + hardware.swap:
        return None
    return (
        f"the weights, gradients and optimizer state alone take {least / GB:.2f} GB, and the "
        f"device ({hardware.device}) has {hardware.capacity / GB:.2f} GB"
    )


def _text_only(model: ModelShape) -> ModelShape:
    """Some checkpoints load without their vision tower."""
    return replace(model, weights=tuple(weight for weight in model.weights if weight.is_text))
