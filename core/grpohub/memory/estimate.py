"""A run's peak memory, part by part."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from grpohub.config.schema import Settings
from grpohub.memory.hardware import BFLOAT16, FLOAT32, GB, Hardware
from grpohub.memory.lengths import Lengths
from grpohub.memory.model_shape import ModelShape
from grpohub.memory.planned_model import PlannedModel
from grpohub.memory.sampler import SamplerMemory, ServerMemory
from grpohub.memory.trainer import TrainerMemory
from grpohub.memory.workload import Workload, workload_of

RUNTIME_ON_CPU = 0.4 * GB
"""Python with torch, transformers and PEFT: the whole peak of a step with a tiny model."""
RUNTIME_ON_CUDA = 1.0 * GB
"""An allowance for the CUDA context, the libraries' kernels and workspaces, and CUDA graphs."""
RUNTIME_OF_NCCL = 1.0 * GB
"""An allowance for the buffers through which a card talks to the others."""
RUNTIME_BESIDE_CUDA = 3.0 * GB
"""An allowance for the main memory of a process that has loaded CUDA's libraries."""
RUNTIME_OF_RAY = 1.0 * GB
"""An allowance for the servers of a local Ray cluster."""
FRAGMENTATION = 0.1
"""An allowance for what the allocator cannot reuse, as a share of the short-lived tensors."""
ACTIVATION_MARGIN = 0.25
"""The share by which the activations may exceed their estimate."""

PARTS = (
    *("frozen_weights", "trainable_weights", "gradients", "optimizer_state", "gathered_layers"),
    *("sampler_model", "sampler_copy", "kl_reference", "teacher", "judge", "kv_cache"),
    *("sampler_workspace", "activations", "logits", "tower_workspace", "image_features", "vllm"),
    *("ray_workers", "runtime"),
)
_SHORT_LIVED = ("gathered_layers", "sampler_workspace", "activations", "logits", "tower_workspace")
_EXACT = (
    *("frozen_weights", "trainable_weights", "gradients", "optimizer_state", "teacher"),
    "sampler_model",
)
_ONCE_ON_A_MACHINE = ("judge", "vllm", "ray_workers")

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
    """What rank 0's device holds in each phase of a step. There is one if no memory changes hands.

    A CPU is one device for all the ranks of its machine.
    """
    capacity: float
    main_memory: Parts
    """What a run on CUDA keeps off the cards, on rank 0's machine."""
    cache_growth: float
    """The size that a KV cache which sizes itself reaches where memory is free."""
    server: ServerMemory | None
    """The run's own vLLM server, if it is on a GPU."""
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
    def fullest(self) -> float:
        """The need of the fullest device, which may be one of vLLM's."""
        return max(self.total, self.server.need if self.server else 0)

    @property
    def cautious_total(self) -> float:
        """The peak if the activations were underestimated."""
        return max(
            sum(parts.values()) + ACTIVATION_MARGIN * parts.get("activations", 0)
            for parts in self.phases.values()
        )

    @property
    def least(self) -> float:
        """The part of the peak that is known exactly, and does not depend on the episodes."""
        return max(sum(parts.get(name, 0) for name in _EXACT) for parts in self.phases.values())

    @property
    def host(self) -> float:
        """The main memory of rank 0's machine."""
        return sum(self.main_memory.values()) or self.total

    @property
    def vllm_fits(self) -> bool:
        return self.server is None or self.server.need <= self.server.room

    @property
    def shortfall(self) -> float:
        """The bytes that the trainer's device and one of the server's lack together."""
        of_server = self.server.need - self.server.room if self.server else 0
        return max(0, self.total - self.capacity) + max(0, of_server)

    @property
    def fits(self) -> bool:
        return not self.shortfall


def estimate(
    models: Models,
    settings: Settings,
    hardware: Hardware,
    lengths: Lengths,
    exact: Exact = "all",
    is_sft: bool = False,
) -> Estimate:
    """The peak of a run with one environment's settings."""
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
    trainer = TrainerMemory(model, models.teachers, weights, settings, hardware)
    sampler = SamplerMemory(model, sizes.cached, hardware, settings, workload)

    resident = trainer.resident() | _beside_trainer(models, settings, hardware)
    main_memory = _main_memory_parts(models, trainer)
    encoding: Parts = {}
    if model.tower and (images := lengths.images):
        compute = hardware.compute_bytes
        encoding["tower_workspace"] = model.tower.workspace(images, compute)
        features = model.tower.features(images, settings, workload.turns, compute)
        main_memory["image_features"] = features
    if not hardware.is_cuda:
        resident = _added(resident, main_memory)
        main_memory = {}
    training = trainer.working(sizes.saved, batch.tokens) | encoding

    sampling: Parts = {}
    server = None
    cache_growth = 0.0
    # A sharded model is copied for SFT's evaluations alone, and the copy is freed after each.
    copies_to_evaluate = is_sft and trainer.is_sharded
    is_local = settings.sampling.backend == "local"
    if is_local and copies_to_evaluate and not settings.eval.every:
        pass
    elif is_local:
        copies = sampler.copies(weights, packs=hardware.packs_weights and not copies_to_evaluate)
        if not copies_to_evaluate:
            resident = _added(resident, copies)
            copies = {}
        free = hardware.capacity - sum(_added(resident, copies).values())
        workspace = sampler.workspace() + weights.dequantized
        sampling = copies | encoding | {"kv_cache": sampler.cache(free)}
        sampling["sampler_workspace"] = workspace
        if sampler.cache_sizes_itself and not settings.sampling.overlap:
            cache_growth = max(0, min(sampler.wanted_cache, free))
    elif settings.sampling.urls:
        # The servers are somebody else's, and take no memory here.
        pass
    elif not hardware.is_cuda:
        resident["vllm"] = RUNTIME_ON_CPU + sampler.vllm_on_cpu()
    else:
        server = sampler.vllm_on_gpus(RUNTIME_ON_CUDA)
        if not settings.vllm.devices:
            resident["vllm"] = max(server.need, server.room)
        main_memory["vllm"] = server.processes * RUNTIME_BESIDE_CUDA

    # On CUDA the sampler and the trainer hand memory to each other. Elsewhere the allocator keeps
    # what one has freed, and the other's tensors have other sizes.
    take_turns = copies_to_evaluate or (hardware.is_cuda and not settings.sampling.overlap)
    if sampling and take_turns:
        phases = {"sampling": _phase(resident, sampling), "training": _phase(resident, training)}
    else:
        phases = {"peak": _phase(resident, sampling | training)}
    if not hardware.is_cuda:
        phases = {name: _on_machine(parts, hardware) for name, parts in phases.items()}
    return Estimate(
        settings=settings,
        workload=workload,
        phases=phases,
        capacity=hardware.capacity,
        main_memory=_on_machine(main_memory, hardware),
        cache_growth=cache_growth,
        server=server,
        why_untraced=sizes.why_untraced,
    )


def _beside_trainer(models: Models, settings: Settings, hardware: Hardware) -> Parts:
    """What else stays on rank 0's device for the whole run."""
    if not hardware.is_cuda:
        return {"runtime": RUNTIME_ON_CPU}
    judges = sum(judge.parameters for judge, device in models.judges if device != "cpu")
    runtime = RUNTIME_ON_CUDA + (RUNTIME_OF_NCCL if hardware.rank_count > 1 else 0)
    # A judge on CUDA is in bfloat16, whatever the run's precision.
    judge: float = BFLOAT16 * judges
    if judge and (workers := _workers_on_machine(settings, hardware)):
        judge = workers * (judge + RUNTIME_ON_CUDA)
    return {"judge": judge, "runtime": runtime}


def _workers_on_machine(settings: Settings, hardware: Hardware) -> int:
    """Each loads its own judges. A running Ray cluster is taken to be on the ranks' machines."""
    return math.ceil(settings.rollout.workers / (hardware.machines if settings.ray.address else 1))


def _main_memory_parts(models: Models, trainer: TrainerMemory) -> Parts:
    """What rank 0 and its Ray workers keep in main memory on any device.

    The KL reference visits a GPU only for a pass without gradients, in less room than they take.
    """
    settings = trainer.settings
    is_cuda = trainer.hardware.is_cuda
    sampling = settings.sampling
    version = trainer.share * trainer.weights.inference_copy
    lagged_copies = sampling.lag + 1 if sampling.lag and not sampling.overlap else 0
    on_cpu = [judge for judge, device in models.judges if not is_cuda or device == "cpu"]
    workers = _workers_on_machine(settings, trainer.hardware)
    parts = {
        "sampler_copy": lagged_copies * version,
        "kl_reference": version if settings.kl.weight else 0,
        "judge": max(1, workers) * FLOAT32 * sum(judge.parameters for judge in on_cpu),
        "ray_workers": RUNTIME_OF_RAY + workers * RUNTIME_ON_CPU if workers else 0,
    }
    if is_cuda:
        parts |= {"loading": trainer.loading(), "runtime": RUNTIME_BESIDE_CUDA}
    return parts


def _on_machine(parts: Parts, hardware: Hardware) -> Parts:
    """Rank 0's parts, with those of the other ranks that share its main memory."""
    ranks = hardware.ranks_per_machine
    return {
        name: size * (1 if name in _ONCE_ON_A_MACHINE else ranks) for name, size in parts.items()
    }


def _phase(resident: Parts, working: Parts) -> Parts:
    short_lived = sum(working.get(name, 0) for name in _SHORT_LIVED)
    return _added(resident, working | {"runtime": FRAGMENTATION * short_lived})


def _added(first: Parts, second: Parts) -> Parts:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}
