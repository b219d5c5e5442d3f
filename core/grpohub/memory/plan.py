"""What `grpohub plan` answers: a layout, the command that starts it, and what to know of it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from grpohub.config.dicts import flatten
from grpohub.config.mix import without_env_prefix
from grpohub.config.run_config import RunConfig
from grpohub.memory.advice import as_flags, layout_advice
from grpohub.memory.hardware import GB
from grpohub.memory.layouts import Layout, LayoutSearch
from grpohub.memory.model_shape import is_of_experts
from grpohub.memory.planner import make_planner

ASSUMED_GPU_GB = 80


@dataclass(frozen=True)
class Plan:
    layout: Layout
    command: str
    notes: Sequence[str]
    other_hardware: str | None
    """What more cards would do, if the run does not fit."""


def make_plan(
    config: RunConfig,
    arguments: Sequence[str],
    gpu_gb: float | None,
    gpus: int | None,
    machines: int,
) -> Plan:
    """`arguments` are the user's own for `grpohub train`. Without `gpus`, no layout is chosen."""
    notes = []
    if (
        gpus
        and gpu_gb is None
        and config.settings.device != "cpu"
        and not torch.cuda.is_available()
    ):
        gpu_gb = ASSUMED_GPU_GB
        notes.append(
            f"This machine has no GPU, so this assumes cards of {gpu_gb} GB. See --gpu-gb."
        )
    planner = make_planner(config, gpu_gb)
    if gpus is None:
        layout = Layout(planner, {})
        other_hardware = None if layout.estimate.fits else layout_advice(planner)
    else:
        given = set(map(without_env_prefix, flatten(config.request.values)))
        search = LayoutSearch(planner, gpus, given)
        layout = search.best(machines)
        other_hardware = None if layout.estimate.fits else _more_machines(search)
    notes = [*_on_estimate(layout), *notes, *_on_learning(layout), *_on_cards(layout, gpus)]
    return Plan(layout, _command(layout, arguments), notes, other_hardware)


def _more_machines(search: LayoutSearch) -> str:
    if (machines := search.machines_needed()) is None:
        return "More machines do not help. More cards in each, or larger ones, may."
    return f"As it is, the run fits with --gpus {search.gpus} --nodes {machines}."


def _command(layout: Layout, arguments: Sequence[str]) -> str:
    """One line for a POSIX shell, which is the same on each machine."""
    hardware = layout.planner.hardware
    words = []
    if hardware.ranks:
        words += ["torchrun", f"--nproc-per-node {hardware.ranks_per_machine}"]
        if hardware.machines > 1:
            # A c10d rendezvous would choose rank 0's machine itself, and with it the run folder's.
            words += [f"--nnodes {hardware.machines}", '--node-rank "${NODE_RANK:?}"']
            words += ['--master-addr "${MASTER_ADDR:?}"']
        words.append("-m")
    words += ["grpohub", "train", shlex.join(arguments), as_flags(layout.changes)]
    return " ".join(filter(None, words))


def _on_estimate(layout: Layout) -> Iterator[str]:
    estimate = layout.estimate
    workload = estimate.workload
    yield (
        f"This assumes prompts of {workload.prompt:,} tokens, episodes of {workload.episode:,} and "
        f"micro-batches of {workload.micro_batch.tokens:,}."
    )
    yield from layout.planner.reasons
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
    if server := estimate.server:
        yield (
            f"vLLM needs at least {server.need / GB:.2f} GB on each of its GPUs, and gets "
            f"{server.room / GB:.2f} GB. A replica's KV cache then holds {server.episodes:,} whole "
            "episodes."
        )
    yield from layout.planner.notes


def _on_learning(layout: Layout) -> Iterator[str]:
    """What changes the result of the run, and not only its speed."""
    planner = layout.planner
    policy = planner.models.policy
    if policy.shape.in_experts:
        trainable = policy.trainable(planner.settings, planner.hardware).trainable
        if not any(map(is_of_experts, trainable)):
            share = policy.shape.in_experts / policy.shape.parameters
            yield (
                f"LoRA leaves the experts untrained, which hold {share:.0%} of this model's "
                "weights. With --set lora.rank=0, all weights train."
            )
    if "sampling.overlap" in layout.changes:
        yield (
            "With sampling.overlap, no card waits for another, and rollouts are up to one step "
            "old. For on-policy rollouts, --set sampling.overlap=false."
        )


def _on_cards(layout: Layout, gpus: int | None) -> Iterator[str]:
    """What wastes the cards' time, and what several machines need."""
    settings = layout.estimate.settings
    hardware = layout.planner.hardware
    ranks = hardware.rank_count
    minibatches = settings.algorithm.minibatches
    if ranks > 1 and settings.batch.prompts < ranks * minibatches:
        split = f", in {minibatches} minibatches," if minibatches > 1 else ""
        yield (
            f"batch.prompts = {settings.batch.prompts}{split} is fewer groups than the {ranks} "
            "ranks. So groups are split, and several ranks compute each prompt. Use --set "
            f"batch.prompts={ranks * minibatches} or more."
        )
    episodes = layout.estimate.workload.episodes
    if ranks > 1 and episodes > settings.rollout.concurrency:
        yield (
            f"Only {settings.rollout.concurrency:,} of a step's {episodes:,} episodes run at once, "
            f"on all cards together. If the environment can, --set rollout.concurrency={episodes}."
        )
    has_cards = layout.estimate.server is not None
    used = hardware.ranks_per_machine + (len(settings.vllm.devices) if has_cards else 0)
    if gpus and used < gpus:
        yield f"Only {used} of {gpus} cards are used, as the ranks take those below vllm.devices."
    if hardware.machines > 1:
        yield (
            "On each machine, export MASTER_ADDR as the first machine's address, and NODE_RANK as "
            "the machine's own number, from 0. Run the command in a folder that they all share."
        )
