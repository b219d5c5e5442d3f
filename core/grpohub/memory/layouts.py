"""Choosing how a run uses several cards: its ranks, whether they shard, and vLLM's cards."""

import bisect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from grpohub.backends.vllm.gpus import DATA, TENSOR, check_devices, given_sizes, parallel_flags
from grpohub.config.derived import with_derived
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.memory.advice import Advice, advise
from grpohub.memory.estimate import Estimate
from grpohub.memory.planner import FSDP, Changes, Planner

USEFUL_EPISODES = 32
"""A vLLM replica whose KV cache holds fewer whole episodes than this decodes inefficiently."""
USABLE_SHARE = 0.97
"""A card has a little less memory than its label says, so a fuller layout is a last resort."""
MAX_SUGGESTED_MACHINES = 64
SHARED_FOLDER = "runs/vllm-weights"


class _Split(NamedTuple):
    """The cards of one machine that are ranks, and the settings that give vLLM the others."""

    ranks: int
    changes: Changes


@dataclass(frozen=True)
class Layout:
    planner: Planner
    """It has the layout's ranks and settings."""
    changes: Changes
    """The settings that the layout adds to the user's."""

    @cached_property
    def estimate(self) -> Estimate:
        return self.planner.estimate()

    @cached_property
    def advice(self) -> Advice | None:
        return None if self.estimate.fits else advise(self.planner)

    @property
    def has_margin(self) -> bool:
        return self.estimate.total <= USABLE_SHARE * self.estimate.capacity

    @property
    def cache_room(self) -> float:
        """The share of a useful KV cache that a vLLM replica has room for, at most 1."""
        if (server := self.estimate.server) is None:
            return 1
        return min(1, server.episodes / min(USEFUL_EPISODES, server.wanted_episodes))


@dataclass(frozen=True)
class LayoutSearch:
    """The layouts of one run on machines with `gpus` devices each."""

    planner: Planner
    gpus: int
    given: Collection[str]
    """The keys of the settings that the user gave, which a layout leaves as they are."""

    def best(self, machines: int) -> Layout:
        """The simplest layout that fits, or else the one to give advice for."""
        layouts = []
        for layout in self._layouts(machines):
            if layout.estimate.fits and layout.has_margin and layout.cache_room == 1:
                return layout
            layouts.append(layout)
        if fitting := [layout for layout in layouts if layout.estimate.fits]:
            return max(fitting, key=lambda layout: (layout.has_margin, layout.cache_room))
        closest = min(layouts, key=lambda layout: layout.estimate.shortfall)
        # The simplest may fit with a change that the closest cannot take, such as NF4.
        helped = (each for each in (closest, layouts[0]) if each.advice and each.advice.result.fits)
        return next(helped, closest)

    def machines_needed(self) -> int | None:
        """The fewest machines on which the run fits as it is."""

        def fits(machines: int) -> bool:
            return any(layout.estimate.fits for layout in self._layouts(machines))

        counts = range(1, MAX_SUGGESTED_MACHINES + 1)
        if not fits(counts[-1]):
            return None
        return counts[bisect.bisect_left(counts, True, key=fits)]

    def _layouts(self, machines: int) -> Iterator[Layout]:
        """Each layout that the user's settings allow, the preferred first."""
        settings = self.planner.settings
        is_one_process = self.gpus * machines == 1
        if not is_one_process and settings.device not in ("auto", "cpu", "cuda"):
            raise UsageError(
                f"with --gpus, the plan gives each process its card, so device cannot be "
                f"{settings.device!r}; leave it out, and choose cards with CUDA_VISIBLE_DEVICES."
            )
        apart = self._with_vllm_apart(machines)
        together = [] if apart and settings.vllm.devices else [_Split(self.gpus, {})]
        # The local sampler needs a whole model on each rank, so sharding saves most without it.
        simplest = together if settings.sampling.backend == "local" and together else apart
        choices = [
            *((False, each) for each in simplest),
            *((True, each) for each in apart),
            *((False, each) for each in apart + together if each not in simplest),
            *((True, each) for each in together),
        ]
        for sharded, (ranks, changes) in choices:
            if ranks * machines == 1:
                could_shard = together and not is_one_process
                is_allowed = not sharded and not (settings.learner.fsdp is True and could_shard)
            elif settings.learner.fsdp == "auto":
                is_allowed = not (sharded and self.planner.stays_quantized(settings))
            else:
                is_allowed = sharded == settings.learner.fsdp
            if is_allowed:
                yield self._layout(machines, ranks, sharded, changes)

    def _layout(self, machines: int, ranks: int, sharded: bool, changes: Changes) -> Layout:
        """`ranks` are those of one machine."""
        total = None if ranks * machines == 1 else ranks * machines
        hardware = replace(self.planner.hardware, ranks=total, machines=machines)
        envs = [(with_derived(each.updated(changes)), size) for each, size in self.planner.envs]
        planner = replace(self.planner, hardware=hardware, envs=envs).decided()
        if planner.sharded != sharded:
            return self._layout(machines, ranks, sharded, {**changes, FSDP: sharded})
        return Layout(planner, changes)

    def _with_vllm_apart(self, machines: int) -> list[_Split]:
        """Each way to give vLLM cards of its own."""
        planner = self.planner
        settings = planner.settings
        sampling = settings.sampling
        is_asked_for = sampling.backend == "vllm"
        may_be_chosen = not (
            "sampling.backend" in self.given
            or planner.is_plugin
            or planner.stays_quantized(settings)
        )
        if sampling.urls or not planner.hardware.is_cuda or not (is_asked_for or may_be_chosen):
            return []
        shared: dict[str, Any] = {} if is_asked_for else {"sampling.backend": "vllm"}
        shared |= self._without_idling()
        if machines > 1 and settings.vllm.folder is None:
            shared["vllm.folder"] = SHARED_FOLDER
        ways = []
        for devices in self._vllm_devices():
            placed = {} if settings.vllm.devices else {"vllm.devices": devices}
            for flags in self._parallel_sizes(devices):
                arguments = {"vllm.args": [*settings.vllm.args, *flags]} if flags else {}
                changes = dict(sorted((shared | placed | arguments).items()))
                ways.append(_Split(min(devices), changes))
        if not ways and self.gpus > 1:
            raise self._no_way_to_spread()
        return ways

    def _without_idling(self) -> Changes:
        """The settings with which the trainer's cards and vLLM's work at the same time."""
        settings = self.planner.settings
        changes = {}
        if not (settings.sampling.overlap or {"sampling.overlap", "sampling.lag"} & {*self.given}):
            changes["sampling.overlap"] = True
        waits_for_turns = any(_waits_for_turns(each) for each, _ in self.planner.envs)
        if waits_for_turns and "rollout.lockstep" not in self.given:
            changes["rollout.lockstep"] = False
        return changes

    def _vllm_devices(self) -> list[list[int]]:
        """The last cards, since the ranks take the first. The most even split comes first."""
        vllm = self.planner.settings.vllm
        if not vllm.devices:
            counts = sorted(range(1, self.gpus), key=lambda count: abs(2 * count - self.gpus))
            return [list(range(self.gpus - count, self.gpus)) for count in counts]
        check_devices(vllm.devices, vllm.args, self.gpus, ranks=0)
        if min(vllm.devices) == 0:
            raise UsageError(
                "vllm.devices names GPU 0, but the ranks take the first cards of each machine. "
                "Name the last ones, or leave the setting out for the plan to choose."
            )
        return [vllm.devices]

    def _parallel_sizes(self, devices: list[int]) -> Iterator[list[str]]:
        """The flags for each way to spread vLLM over these cards, with the most replicas first."""
        settings = self.planner.settings
        model = self.planner.models.policy.shape
        # vLLM splits experts over all replicas' cards, and fails if those do not divide them.
        most = 1 if model.in_experts or given_sizes(settings.vllm.args) else len(devices)
        for replicas in range(most, 0, -1):
            flags = [f"{DATA}={replicas}"] if replicas > 1 else []
            arguments = [*settings.vllm.args, *flags]
            try:
                sizes = given_sizes([*arguments, *parallel_flags(devices, arguments)])
            except UsageError:
                continue
            # Under data parallelism, vLLM cannot load adapters for a mixture of experts.
            loses_adapter = sizes.get(DATA, 1) > 1 and model.in_experts and settings.lora.rank
            if model.splits_over(sizes[TENSOR]) and not loses_adapter:
                yield flags

    def _no_way_to_spread(self) -> UsageError:
        model = self.planner.models.policy.shape
        sizes = [size for size in range(1, self.gpus) if model.splits_over(size)]
        one_replica = " With LoRA on a mixture of experts, it must be one replica."
        return UsageError(
            "vLLM cannot spread this model as vllm.devices and vllm.args say. Beside a trainer on "
            f"{self.gpus} cards, its tensor-parallel size can be {', '.join(map(str, sizes))}."
            f"{one_replica if model.in_experts and self.planner.settings.lora.rank else ''}"
        )


def _waits_for_turns(settings: Settings) -> bool:
    return settings.rollout.lockstep and settings.rollout.max_turns != 1
