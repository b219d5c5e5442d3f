"""Loading the model on this machine, and building its training backend, sampler and teachers."""

import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from grpohub.backends.distributed import Coordinator
from grpohub.backends.local.learning.fsdp_backend import FsdpBackend
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.learning.torch_backend import TorchBackend
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.local.settings import max_rows, token_budget
from grpohub.backends.protocol import Groups, Logprobs, ModelParts, PlainLogprobs
from grpohub.backends.ranks import current_rank
from grpohub.backends.teachers import check_teacher, check_teacher_sees
from grpohub.chat.renderer import renderer_config
from grpohub.config.schema import Sampling, Settings
from grpohub.errors import UsageError, within
from grpohub.model.chat_templates import read_template, set_template
from grpohub.model.device import choose_placement
from grpohub.model.quantization import is_quantized
from grpohub.model.sources import TEACHER_SETTING
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.runs.tinker_checkpoint import require_local_weights
from grpohub.types.model_source import Source
from grpohub.types.sampling import Sampler
from grpohub.types.seeds import derive

StartSampler = Callable[[TrainableModel, PlainLogprobs], Sampler]
"""Starts the sampler that the settings choose, which need not be the local one."""


def build_for_training(
    settings: Settings,
    env_settings: Sequence[Settings],
    source: Source,
    coordinator: Coordinator | None,
    start_sampler: StartSampler,
) -> ModelParts:
    backend, model = build_backend(settings, source, coordinator)
    start = functools.partial(start_sampler, model, backend.plain_logprobs)
    return ModelParts(
        backend=backend,
        policies=PolicyFactory(model, env_settings, start),
        load_teacher=functools.partial(_load_teacher, model, settings),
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
    return PolicyFactory(model, env_settings, lambda: start_sampler(model, frozen_logprobs(model)))


def start_local_sampler(model: TrainableModel, sampling: Sampling) -> LocalSampler:
    cache_bytes = None if sampling.cache_gb is None else int(sampling.cache_gb * 2**30)
    rows = max_rows(sampling, model.placement.is_cpu)
    return LocalSampler(model, rows, cache_bytes, sampling.overlap)


def build_backend(
    settings: Settings, source: Source, coordinator: Coordinator | None
) -> tuple[TorchBackend | FsdpBackend, TrainableModel]:
    """The training backend, and the unsharded model that it keeps up to date."""
    load_model = _model_loader(settings, source, frozen=False)
    model = load_model()
    if coordinator is not None and is_quantized(model.model):
        raise UsageError(
            f"FSDP cannot shard the quantised weights of model {source.base!r}; run one process "
            "without torchrun, or choose the model's 16-bit checkpoint."
        )
    # With FSDP and vLLM nothing runs the unsharded model, so it stays in main memory.
    if coordinator is None or settings.sampling.backend == "local":
        model.place()
    if coordinator is None:
        return TorchBackend(model, settings.optimizer, settings.learner), model
    return FsdpBackend(coordinator, load_model, settings.optimizer, settings.learner, model), model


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
        rank = current_rank()
        placement = choose_placement(rank.own_device(device) if rank else device, precision)
        model = TrainableModel(
            source,
            placement,
            lora,
            frozen=frozen,
            needs_template=needs_template,
            placed=False,
            max_pixels=max_pixels,
        )
        if template is not None:
            set_template(model.tokenizer, template)
        return model

    return load


def _load_teacher(
    student: TrainableModel, settings: Settings, name: str, source: Source, max_context: int
) -> Callable[[Groups], Logprobs]:
    """The last three parameters are those of a `TeacherLoader`."""
    with within(TEACHER_SETTING):
        require_local_weights(source, "backend = local", "--set backend=tinker.")
        teacher = TrainableModel(
            source,
            student.placement,
            frozen=True,
            needs_template=False,
            max_pixels=settings.vision.max_pixels,
        )
    check_teacher(name, teacher, student, max_context)
    # At the student's temperature, a student that equals its teacher has nothing to learn.
    temperature = settings.sampling.temperature
    budget = token_budget(settings.learner, student.placement.is_cpu)
    runner = LogprobRunner(teacher.network, temperature, budget, settings.learner.prefix_tree)

    def logprobs(groups: Groups) -> Logprobs:
        check_teacher_sees(name, teacher.images, groups)
        return runner.logprobs(groups)

    return logprobs
