"""A run's peak memory, part by part."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from grpohub.backends.local.learning import head
from grpohub.backends.vllm.gpus import gpus_per_replica
from grpohub.config.schema import Settings
from grpohub.memory.hardware import BFLOAT16, FLOAT32, GB, Hardware
from grpohub.memory.lengths import Lengths
from grpohub.memory.model_shape import ModelShape
from grpohub.memory.planned_model import PlannedModel
from grpohub.memory.sampler import SamplerMemory, vllm_share
from grpohub.memory.tracing import Saved
from grpohub.memory.weights import WeightBytes
from grpohub.memory.workload import Workload, workload_of

RUNTIME_ON_CPU = 0.4 * GB
"""Python with torch, transformers and PEFT: the whole peak of a step with a tiny model."""
RUNTIME_ON_CUDA = 1.0 * GB
"""An allowance for the CUDA context, the libraries' kernels and workspaces, and CUDA graphs."""
FRAGMENTATION = 0.1
"""An allowance for what the allocator cannot reuse, as a share of the short-lived tensors."""
ACTIVATION_MARGIN = 0.25
"""The share by which the activations may exceed their estimate."""

PARTS = (
    *("frozen_weights", "trainable_weights", "gradients", "optimizer_state", "sampler_copy"),
    *("kl_reference", "teacher", "judge", "kv_cache", "sampler_workspace", "activations"),
    *("logits", "tower_workspace", "image_features", "vllm", "runtime"),
)
_SHORT_LIVED = ("sampler_workspace", "activations", "logits", "tower_workspace")

Parts = dict[str, float]
"""Bytes by the part's name."""
Exact = Literal["nothing", "weights", "all"]
"""What an estimate measures, from the quickest to the slowest. The rest gets upper bounds."""


@dataclass(frozen=True)
class Models:
    """Every model that a run holds."""

    policy: PlannedModel
    teachers: tuple[ModelShape, ...] = ()
    judges: tuple[tuple[ModelShape, str], ...] = ()
    """The models that rewards load into the run's process, each with its device."""


@dataclass(frozen=True)
class Estimate:
    settings: Settings
    workload: Workload
    phases: Mapping[str, Parts]
    """What the device holds in each phase of a step. There is one if no memory changes hands."""
    capacity: float
    main_memory: Parts
    """What a run on CUDA keeps off the device."""
    cache_growth: float
    """The size that a KV cache which sizes itself reaches where memory is free."""
    vllm_need: float
    """The least memory that the run's own server starts with on each of its GPUs."""
    vllm_room: float
    why_untraced: str | None

    @property
    def parts(self) -> Parts:
        """The parts at the peak, which add up to `total`."""
        peak = max(self.phases.values(), key=lambda parts: sum(parts.values()))
        return {name: peak.get(name, 0.0) for name in PARTS}

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def cautious_total(self) -> float:
        """The peak if the activations were underestimated."""
        return max(
            sum(parts.values()) + ACTIVATION_MARGIN * parts.get("activations", 0)
            for parts in self.phases.values()
        )

    @property
    def vllm_fits(self) -> bool:
        return self.vllm_need <= self.vllm_room

    @property
    def fits(self) -> bool:
        return self.total <= self.capacity and self.vllm_fits


def estimate(
    models: Models, settings: Settings, hardware: Hardware, lengths: Lengths, exact: Exact = "all"
) -> Estimate:
    """The peak of `grpohub train` on one device or on rank 0, with one environment's settings."""
    policy = models.policy
    model = policy.shape
    workload = workload_of(settings, lengths, model, hardware.is_cpu)
    batch = workload.micro_batch
    if exact == "nothing":
        weights = policy.weight_bounds(settings, hardware)
    else:
        weights = policy.weights(settings, hardware)
    if exact == "all":
        sizes = policy.traced_sizes(settings, hardware, batch)
    else:
        sizes = policy.upper_bounds(batch)
    sampler = SamplerMemory(model, sizes.cached, hardware, settings, workload)

    resident = _resident_parts(models, weights, hardware)
    main_memory = _main_memory_parts(models, weights, settings, hardware)
    encoding: Parts = {}
    if model.tower and (images := lengths.images):
        compute = hardware.compute_bytes
        encoding["tower_workspace"] = model.tower.workspace(images, compute)
        features = model.tower.features(images, settings, workload.turns, compute)
        main_memory["image_features"] = features
    if not hardware.is_cuda:
        resident = _added(resident, main_memory)
        main_memory = {}
    training = {
        "gradients": weights.trainable,
        "activations": _activations(model, sizes.saved, weights, settings, hardware, batch.tokens),
        "logits": _logits(model, weights, hardware, batch.tokens),
        **encoding,
    }
    if hardware.ranks:
        # With vLLM, rank 0 keeps its unsharded model in main memory.
        whole_copies = 0 if hardware.is_cuda and settings.sampling.backend == "vllm" else 1
        resident["frozen_weights"] *= whole_copies + 1 / hardware.ranks
        resident["frozen_weights"] += weights.towers * (1 - 1 / hardware.ranks)
        resident["trainable_weights"] *= whole_copies + 1 / hardware.ranks
        resident["optimizer_state"] /= hardware.ranks
        training["gradients"] /= hardware.ranks
    sampling: Parts = {}
    vllm_need = vllm_room = cache_growth = 0.0
    if settings.sampling.backend == "local":
        packed = weights.packed if hardware.packs_weights else 0
        snapshot = weights.inference_copy + weights.untied_head + packed
        resident = _added(resident, {"sampler_copy": snapshot})
        free = hardware.capacity - sum(resident.values())
        sampling = {
            "kv_cache": sampler.cache(free),
            "sampler_workspace": sampler.workspace() + weights.dequantized,
            **encoding,
        }
        if sampler.cache_sizes_itself and not settings.sampling.overlap:
            cache_growth = max(0, min(sampler.wanted_cache, free))
    elif settings.sampling.urls:
        # The servers are somebody else's, and take no memory here.
        pass
    elif not hardware.is_cuda:
        resident["vllm"] = RUNTIME_ON_CPU + sampler.vllm_need() + sampler.wanted_cache
    elif settings.vllm.devices:
        gpus = gpus_per_replica(settings.vllm.devices, settings.vllm.args)
        vllm_need = sampler.vllm_need() / gpus + RUNTIME_ON_CUDA
        vllm_room = hardware.capacity
    else:
        vllm_need = sampler.vllm_need() + RUNTIME_ON_CUDA
        vllm_room = vllm_share(settings, model, hardware) * hardware.capacity
        resident["vllm"] = max(vllm_need, vllm_room)

    # On CUDA the sampler and the trainer hand memory to each other. Elsewhere the allocator keeps
    # what one has freed, and the other's tensors have other sizes.
    if hardware.is_cuda and sampling and not settings.sampling.overlap:
        phases = {"sampling": _phase(resident, sampling), "training": _phase(resident, training)}
    else:
        phases = {"peak": _phase(resident, sampling | training)}
    return Estimate(
        settings=settings,
        workload=workload,
        phases=phases,
        capacity=hardware.capacity,
        main_memory=main_memory,
        cache_growth=cache_growth,
        vllm_need=vllm_need,
        vllm_room=vllm_room,
        why_untraced=sizes.why_untraced,
    )


def _resident_parts(models: Models, weights: WeightBytes, hardware: Hardware) -> Parts:
    """What stays on the device for the whole run."""
    on_cuda = [judge for judge, device in models.judges if hardware.is_cuda and device != "cpu"]
    return {
        "frozen_weights": weights.frozen,
        "trainable_weights": weights.trainable,
        "optimizer_state": weights.optimizer,
        "teacher": sum(teacher.parameters for teacher in models.teachers) * hardware.compute_bytes,
        # A judge on CUDA is in bfloat16, whatever the run's precision.
        "judge": BFLOAT16 * sum(judge.parameters for judge in on_cuda),
        "runtime": RUNTIME_ON_CUDA if hardware.is_cuda else RUNTIME_ON_CPU,
    }


def _main_memory_parts(
    models: Models, weights: WeightBytes, settings: Settings, hardware: Hardware
) -> Parts:
    """What stays in main memory on any device.

    The KL reference visits a GPU only for a pass without gradients, in less room than they take.
    """
    sampling = settings.sampling
    lagged_copies = sampling.lag + 1 if sampling.lag and not sampling.overlap else 0
    on_cpu = [judge for judge, device in models.judges if not hardware.is_cuda or device == "cpu"]
    return {
        "sampler_copy": lagged_copies * weights.inference_copy,
        "kl_reference": weights.inference_copy if settings.kl.weight else 0,
        "judge": FLOAT32 * sum(judge.parameters for judge in on_cpu),
    }


def _activations(
    model: ModelShape,
    saved: Saved,
    weights: WeightBytes,
    settings: Settings,
    hardware: Hardware,
    tokens: int,
) -> float:
    """All that a micro-batch saves, and the gradients inside the layer that runs backward."""
    features = tokens * model.hidden_size
    # The output head keeps its input and that input's gradient.
    total = saved.outside_layers + 2 * FLOAT32 * features + weights.dequantized
    if settings.learner.activation_checkpointing is not True:
        return total + saved.in_layers + saved.in_largest_layer
    # Only each layer's input is saved, which is float32 if the embeddings train.
    inputs = model.layers * features * (hardware.compute_bytes if settings.lora.rank else FLOAT32)
    return total + inputs + 2 * saved.in_largest_layer + weights.autocast_copies


def _logits(model: ModelShape, weights: WeightBytes, hardware: Hardware, tokens: int) -> float:
    """One chunk of the output head."""
    compute = hardware.compute_bytes
    rounded = 0 if compute == FLOAT32 else compute
    elements = min(head.ROWS.get(hardware.device, head.ROWS_ON_GPU), tokens) * model.vocabulary
    # The logits, their log-softmax and the probabilities are float32.
    whole_rows = elements * (3 * FLOAT32 + rounded)
    if weights.head_trains:
        # Each chunk makes a gradient of the whole head, under autocast from a rounded copy.
        return whole_rows + model.vocabulary * model.hidden_size * (FLOAT32 + 2 * rounded)
    if model.plain_head and hardware.is_cuda:
        return 2 * elements * compute
    if model.plain_head and hardware.is_cpu and compute == FLOAT32:
        return 3 * math.prod(head.TILE) * FLOAT32
    return whole_rows


def _phase(resident: Parts, working: Parts) -> Parts:
    short_lived = sum(working.get(name, 0) for name in _SHORT_LIVED)
    return _added(resident, working | {"runtime": FRAGMENTATION * short_lived})


def _added(first: Parts, second: Parts) -> Parts:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}
