"""Putting a model on this rank's device, whole or as a shard."""

import torch

from grpohub.backends.local.learning.replicas import Replicas
from grpohub.backends.local.learning.shards import Fsdp, Shards
from grpohub.backends.ranks import current_rank
from grpohub.errors import UsageError
from grpohub.model.device import Placement, choose_placement
from grpohub.model.memory import memory_for, return_freed_tensors
from grpohub.model.quantization import is_quantized
from grpohub.model.trainable import TrainableModel
from grpohub.runs.pinned_weights import record_of


def own_placement(device: str, precision: str) -> Placement:
    """Under torchrun, this rank's GPU, which also becomes torch's current one."""
    rank = current_rank()
    placement = choose_placement(rank.own_device(device) if rank else device, precision)
    if rank and placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    return placement


def place_on_ranks(model: TrainableModel, fsdp: bool) -> Shards:
    """Move this rank's replica or shard to its device. All ranks must call it."""
    if not fsdp:
        model.place()
        return Replicas(model.model, model.placement)
    if is_quantized(model.model):
        raise UsageError(
            f"FSDP cannot shard the quantised weights of model {model.source.base!r}; --set "
            "learner.fsdp=false, or choose the model's 16-bit checkpoint."
        )
    if model.placement.is_cpu:
        # The weights that pass through a rank would leave it holding as much again as its shard.
        return_freed_tensors()
    with memory_for("loading"), torch.no_grad():
        shards = Fsdp(model.model, model.placement)
        # Shards of different models would add up to one that computes nonsense.
        record = record_of(model.source, with_adapter=True)
        shards.check_same_weights((record.digest, record.adapter_digest))
        shards.run(model.probe)
    return shards
