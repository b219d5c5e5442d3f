"""Loading the model on this machine, and building its training backend and its sampler."""

import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from grpohub.backends.distributed import Coordinator, OnRanks
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.learning.placing import own_placement
from grpohub.backends.local.learning.ranks_backend import RanksBackend, RankTrainer
from grpohub.backends.local.learning.torch_backend import TorchBackend
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.local.sampling.ranks_sampler import RankSampler, RanksSampler
from grpohub.backends.local.settings import max_rows, token_budget, uses_fsdp
from grpohub.backends.local.teachers import load_teacher
from grpohub.backends.protocol import Groups, Logprobs, ModelParts, PlainLogprobs
from grpohub.backends.ranks import current_rank
from grpohub.chat.codec import Codec
from grpohub.chat.renderer import renderer_config
from grpohub.config.schema import Sampling, Settings
from grpohub.model.chat_templates import read_template, set_template
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.types.model_source import Source
from grpohub.types.sampling import Sampler
from grpohub.types.seeds import derive

StartSampler = Callable[[TrainableModel, PlainLogprobs, Callable[[], Sampler]], Sampler]
"""Starts the sampler that the settings choose. It gets a function that starts the local one."""


def build_for_training(
    settings: Settings,
    env_settings: Sequence[Settings],
    source: Source,
    coordinator: Coordinator | None,
    start_sampler: StartSampler,
    samples_rollouts: bool,
) -> ModelParts:
    backend: TorchBackend | RanksBackend
    start_local: Callable[[], Sampler]
    sampling = settings.sampling
    if coordinator is None:
        backend, model = build_backend(settings, source)
        start_local = functools.partial(start_local_sampler, model, sampling)
    else:
        backend = _build_on_ranks(settings, source, coordinator)
        model = backend.trainers.local.model
        on_demand = uses_fsdp(settings) and not samples_rollouts
        start_local = functools.partial(
            _start_on_ranks, coordinator, backend.trainers, settings, on_demand
        )
    start = functools.partial(start_sampler, model, backend.plain_logprobs, start_local)
    return ModelParts(
        backend=backend,
        policies=PolicyFactory(model, env_settings, start),
        load_teacher=functools.partial(load_teacher, model, settings, coordinator),
        hardware=model.placement.describe(),
        defaults={
            "sampling.max_rows": max_rows(settings.sampling, model.placement.is_cpu),
            "learner.token_budget": token_budget(settings.learner, model.placement.is_cpu),
        },
    )


def build_for_evaluation(
    settings: Settings,
    env_settings: Sequence[Settings],
    source: Source,
    start_sampler: StartSampler,
) -> PolicyFactory:
    model = _model_loader(settings, source, frozen=True)()
    model.place()
    start_local = functools.partial(start_local_sampler, model, settings.sampling)
    start = functools.partial(start_sampler, model, frozen_logprobs(model), start_local)
    return PolicyFactory(model, env_settings, start)


def start_local_sampler(
    model: TrainableModel, sampling: Sampling, packs: bool = True
) -> LocalSampler:
    cache_bytes = None if sampling.cache_gb is None else int(sampling.cache_gb * 2**30)
    rows = max_rows(sampling, model.placement.is_cpu)
    return LocalSampler(model, rows, cache_bytes, sampling.overlap, packs)


def build_backend(settings: Settings, source: Source) -> tuple[TorchBackend, TrainableModel]:
    """The training backend of a single process, and its model."""
    model = _model_loader(settings, source, frozen=False)()
    model.place()
    return TorchBackend(model, settings.optimizer, settings.learner), model


def _build_on_ranks(settings: Settings, source: Source, coordinator: Coordinator) -> RanksBackend:
    fsdp = uses_fsdp(settings)
    load_model = _model_loader(settings, source, frozen=False)
    trainers = coordinator.build(
        RankTrainer, load_model, settings.optimizer, settings.learner, fsdp
    )
    return RanksBackend(coordinator, trainers, fsdp)


def _start_on_ranks(
    coordinator: Coordinator, trainers: OnRanks[RankTrainer], settings: Settings, on_demand: bool
) -> RanksSampler:
    samplers = coordinator.build(_start_rank_sampler, trainers, settings.sampling, on_demand)
    return RanksSampler(coordinator, samplers, settings.batch.prompts)


def _start_rank_sampler(trainer: RankTrainer, sampling: Sampling, on_demand: bool) -> RankSampler:
    def start() -> LocalSampler:
        # An evaluation now and then is not worth a further copy of the weights on every rank.
        return start_local_sampler(trainer.model_for_sampler(), sampling, packs=not on_demand)

    return RankSampler(start, Codec(trainer.model.tokenizer), trainer.weights_of, on_demand)


def frozen_logprobs(model: TrainableModel) -> PlainLogprobs:
    """What a server is checked against in an evaluation, which has no training backend."""
    runner = LogprobRunner(model.network, 1.0, token_budget=1, prefix_tree=False)

    def logprobs(groups: Groups, tensors: Mapping[str, Tensor] | None) -> Logprobs:
        with model.substituted(tensors or {}):
            return runner.logprobs(groups)

    return logprobs


def _model_loader(settings: Settings, source: Source, frozen: bool) -> Callable[[], TrainableModel]:
    """A function that loads the same model on any rank, and leaves it on the CPU.

    It is pickled for the other ranks, so it holds only the settings that it uses.
    """
    chat = settings.chat
    if chat.renderer:
        # A wrong name is refused before the weights load.
        renderer_config(chat.renderer)
    template = read_template(chat.template) if chat.template else None
    needs_template = not (chat.renderer or chat.template)
    device = settings.device
    precision = settings.precision
    max_pixels = settings.vision.max_pixels
    lora = None
    if settings.lora.rank and not frozen:
        alpha = settings.lora.alpha or 2 * settings.lora.rank
        lora = Lora(settings.lora.rank, alpha, settings.lora.targets, derive(settings.seed, "lora"))

    def load() -> TrainableModel:
        placement = own_placement(device, precision)
        model = TrainableModel(
            source,
            placement,
            lora,
            frozen=frozen,
            needs_template=needs_template,
            placed=False,
            defers=current_rank() is not None,
            max_pixels=max_pixels,
        )
        if template is not None:
            set_template(model.tokenizer, template)
        return model

    return load
