"""Whether a run is certain not to fit, from the tensors whose sizes are known exactly."""

from dataclasses import replace

from grpohub.memory.estimate import Exact
from grpohub.memory.hardware import BFLOAT16, GB
from grpohub.memory.planner import Planner


def why_refused(planner: Planner) -> str | None:
    """The reason why the run cannot fit however short its episodes are, or None if it might."""
    hardware = planner.hardware
    if planner.is_plugin or planner.models.policy.shape.stays_quantized:
        return None
    room = hardware.capacity + hardware.swap
    # A small run fits even by upper bounds, which are quicker to find.
    if _least_need(planner, "nothing") <= room:
        return None
    least = _least_need(planner, "weights")
    if least <= room:
        return None
    ranks = hardware.ranks_per_machine
    where = "" if ranks == 1 else " on each rank" if hardware.is_cuda else f" on {ranks} ranks"
    return (
        f"the weights, gradients and optimizer state alone take {least / GB:.2f} GB{where}, and "
        f"the device ({hardware.device}) has {hardware.capacity / GB:.2f} GB"
    )


def _least_need(planner: Planner, exact: Exact) -> float:
    """The bytes that the run holds however short its episodes are."""
    models = planner.models
    hardware = planner.hardware
    policy = models.policy.shape
    teachers = tuple(each for each in models.teachers if not each.stays_quantized)
    counted = replace(planner, models=replace(models, teachers=teachers))
    found = next(counted.estimates({}, exact))
    parts = found.phases.get("training") or found.phases["peak"]
    least = found.least
    # Off CUDA the sampler's copy includes prepacked layers, which it can do without.
    if hardware.is_cuda:
        least += parts.get("sampler_copy", 0)
    shares_card = hardware.is_cuda and "vllm" in parts
    # The server's flags may quantize, shard or offload its weights.
    if shares_card and not found.settings.vllm.args and policy.quantization is None:
        least += BFLOAT16 * policy.parameters
    return least
