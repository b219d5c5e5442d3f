"""A run's peak memory, part by part."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from grpohub.backends.vllm.gpus import gpus_per_replica
from grpohub.config.schema import Settings
from grpohub.memory.activations import TrainerPass
from grpohub.memory.hardware import FLOAT32, GB, Hardware
from grpohub.memory.model_shape import ModelShape
from grpohub.memory.sampler import Sampling, vllm_share
from grpohub.memory.weights import SavedAdapter, WeightBytes, weight_bytes
from grpohub.memory.workload import (
    Lengths,
    MicroBatch,
    Workload,
    largest_micro_batch,
    workload_of,
)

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
    *("logits", "vllm", "runtime"),
)
_SHORT_LIVED = ("sampler_workspace", "activations", "logits")

Parts = dict[str, float]
"""Bytes by the part's name."""


@dataclass(frozen=True)
class Judge:
    """A model that a reward loads into the run's process."""

    parameters: int
    device: str


@dataclass(frozen=True)
class Models:
    """Every model that a run holds."""

    policy: ModelShape
    adapter: SavedAdapter | None = None
    teachers: tuple[ModelShape, ...] = ()
    judges: tuple[Judge, ...] = ()


@dataclass(frozen=True)
class Estimate:
    phases: Mapping[str, Parts]
    """What the device holds in each phase of a step. There is one if no memory changes hands."""
    capacity: float
    workload: Workload
    batch: MicroBatch
    main_memory: Parts = field(default_factory=dict)
    """What a run on CUDA keeps off the device."""
    cache_growth: float = 0
    """The size that a KV cache which sizes itself reaches where memory is free."""
    vllm_need: float = 0
    """The least memory that the run's own server starts with on each of its GPUs."""
    vllm_room: float = 0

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


def estimate(models: Models, settings: Settings, hardware: Hardware, lengths: Lengths) -> Estimate:
    """The peak of `grpohub train` on one device or on rank 0, with one environment's settings."""
    model = models.policy
    weights = weight_bytes(model, settings, hardware, models.adapter)
    workload = workload_of(settings, lengths, model.context_length)
    batch = largest_micro_batch(workload, settings, model.has_tree, hardware.is_cpu)
    trainer = TrainerPass(
        model=model,
        hardware=hardware,
        workload=workload,
        batch=batch,
        all_weights=settings.lora.rank == 0,
        quantized=bool(weights.dequantized),
    )
    sampler = Sampling(model, hardware, settings, workload)

    resident = _resident_parts(models, weights, hardware)
    main_memory = _main_memory_parts(models, weights, settings, hardware)
    if not hardware.is_cuda:
        resident = _added(resident, main_memory)
        main_memory = {}
    training = _training_parts(trainer, weights, settings.learner.activation_checkpointing is True)
    if hardware.ranks:
        # With vLLM, rank 0 keeps its unsharded model in main memory.
        whole_copies = 0 if hardware.is_cuda and settings.sampling.backend == "vllm" else 1
        resident["frozen_weights"] *= whole_copies + 1 / hardware.ranks
        resident["trainable_weights"] *= whole_copies + 1 / hardware.ranks
        resident["optimizer_state"] /= hardware.ranks
        training["gradients"] /= hardware.ranks
    sampling: Parts = {}
    vllm_need = vllm_room = cache_growth = 0.0
    if settings.sampling.backend == "local":
        resident = _added(resident, {"sampler_copy": _sampler_copy(model, weights, hardware)})
        sampling = {
            "kv_cache": sampler.cache(free=hardware.capacity - sum(resident.values())),
            "sampler_workspace": sampler.workspace() + weights.dequantized,
        }
        if sampler.cache_sizes_itself and not settings.sampling.overlap:
            free = hardware.capacity - sum(resident.values())
            cache_growth = max(0, min(sampler.wanted_cache, free))
    elif settings.sampling.urls:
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
        phases=phases,
        capacity=hardware.capacity,
        workload=workload,
        batch=batch,
        main_memory=main_memory,
        cache_growth=cache_growth,
        vllm_need=vllm_need,
        vllm_room=vllm_room,
    )


def _resident_parts(models: Models, weights: WeightBytes, hardware: Hardware) -> Parts:
    """What stays on the device for the whole run."""
    on_cuda = [judge for judge in models.judges if hardware.is_cuda and judge.device != "cpu"]
    return {
        "frozen_weights": weights.frozen,
        "trainable_weights": weights.trainable,
        "optimizer_state": weights.optimizer,
        "teacher": sum(teacher.parameters for teacher in models.teachers) * hardware.compute_bytes,
        # A judge on CUDA is in bfloat16, whatever the run's precision.
        "judge": 2 * sum(judge.parameters for judge in on_cuda),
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
    on_cpu = [judge for judge in models.judges if not hardware.is_cuda or judge.device == "cpu"]
    return {
        "sampler_copy": lagged_copies * weights.inference_copy,
        "kl_reference": weights.inference_copy if settings.kl.weight else 0,
        "judge": FLOAT32 * sum(judge.parameters for judge in on_cpu),
    }


def _training_parts(trainer: TrainerPass, weights: WeightBytes, checkpointing: bool) -> Parts:
    # With checkpointing, only the layer that runs keeps its merged experts.
    merged = weights.merged_experts / (len(trainer.model.layers) if checkpointing else 1)
    weight_copies = weights.autocast_copies + weights.dequantized + merged
    return {
        "gradients": weights.gradients,
        "activations": trainer.activations(checkpointing) + weight_copies,
        "logits": trainer.logits(weights.head_trains),
    }


def _sampler_copy(model: ModelShape, weights: WeightBytes, hardware: Hardware) -> float:
    """What `Snapshot` holds besides the frozen weights that it shares with the trainer."""
    unties_head = model.is_tied and weights.head_trains and hardware.compute_bytes != FLOAT32
    rounded_head = unties_head * model.head_elements * hardware.compute_bytes
    return weights.inference_copy + rounded_head + weights.packed


def _phase(resident: Parts, working: Parts) -> Parts:
    short_lived = sum(working.get(name, 0) for name in _SHORT_LIVED)
    return _added(resident, working | {"runtime": FRAGMENTATION * short_lived})


def _added(first: Parts, second: Parts) -> Parts:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}
