"""Building the sampler, the training backend and the teachers on a Tinker server."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from grpohub.backends.protocol import Groups, Logprobs, LossConfig, ModelParts
from grpohub.backends.teachers import check_teacher
from grpohub.backends.tinker.adapter import Adapter, SavedWeights
from grpohub.backends.tinker.address import default_url, key_for
from grpohub.backends.tinker.backend import TinkerBackend, sampled_logprobs
from grpohub.backends.tinker.loss import check_loss
from grpohub.backends.tinker.model import TinkerModel
from grpohub.backends.tinker.probe import clips_gradients, measure_reduction, samples_in_place
from grpohub.backends.tinker.sampler import TinkerSampler
from grpohub.backends.tinker.service import Service
from grpohub.backends.tinker.settings import UnconfirmedTinker, source_objections
from grpohub.backends.tinker.storage import Storage
from grpohub.config import schema
from grpohub.config.schema import Settings
from grpohub.errors import UsageError, within
from grpohub.model.chat_templates import read_template, set_template
from grpohub.model.sources import TEACHER_SETTING
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.runs.tinker_checkpoint import TinkerSource
from grpohub.types.model_source import Source
from grpohub.types.sampling import Weights
from grpohub.types.seeds import derive

log = logging.getLogger(__name__)


def build_for_training(
    settings: Settings,
    env_settings: Sequence[Settings],
    source: Source,
    loss: LossConfig,
    stack: ExitStack,
) -> ModelParts:
    check_loss(loss)
    session = Session(settings, source, stack)
    backend, policies = session.for_training(env_settings)
    hardware = {"device": "tinker", "precision": "the server's precision"}
    return ModelParts(backend, policies, session.load_teacher, hardware, defaults={})


class Session:
    """The connection to the server for one model. It lasts until `stack` closes."""

    def __init__(self, settings: Settings, source: Source, stack: ExitStack) -> None:
        self._settings = settings
        self._source = source
        self._stack = stack
        url = settings.tinker.url or default_url()
        key = key_for(url, was_given=not isinstance(settings.tinker, UnconfirmedTinker))
        self._service = Service(url, key, settings.tinker.timeout)
        stack.callback(self._service.close)
        self._served = self._service.find_model(
            settings.tinker.model or source.base,
            "Give one as --model, or as tinker.model if it is the same model under another name.",
        )
        chat = settings.chat
        self._model = TinkerModel(source, needs_template=not (chat.renderer or chat.template))
        if chat.template:
            set_template(self._model.tokenizer, read_template(chat.template))

    def for_evaluation(self, env_settings: Sequence[Settings]) -> PolicyFactory:
        def client_for(weights: Weights) -> Any:
            if isinstance(self._source, TinkerSource):
                # SkyRL cannot sample from the saved weights of an adapter that it has unloaded.
                return self._adapter_of(self._source, self._served.name).sampling_client()
            return self._service.sampling_client(self._served.name)

        return self._policies(env_settings, client_for)

    def for_training(self, env_settings: Sequence[Settings]) -> tuple[TinkerBackend, PolicyFactory]:
        settings = self._settings
        name = self._served.name
        trainer = Adapter(self._service, name, settings.lora.rank, derive(settings.seed, "lora"))
        scratch = trainer.fresh()
        reduction = measure_reduction(scratch)
        _check_clip(settings.optimizer.clip, scratch)
        # Without a lag, only the trainer's present weights are ever sampled from.
        in_place = bool(settings.sampling.lag) and samples_in_place(scratch)
        if isinstance(self._source, TinkerSource):
            trainer.load_state(self._source.checkpoint.state)
        storage = Storage(self._service)
        self._stack.callback(storage.close)
        backend = TinkerBackend(
            trainer, storage, self._model.preprocessor, settings.optimizer, reduction, in_place
        )

        def client_for(weights: Weights) -> Any:
            if not isinstance(weights, SavedWeights):
                if not in_place:
                    return trainer.sampling_client()
                weights = backend.saved_weights()
            if not weights.is_state:
                return self._service.sampling_client(name, weights.path)
            # The weights go through another adapter, so that the trainer keeps its own.
            scratch.load_state(weights.path)
            return scratch.sampling_client()

        return backend, self._policies(env_settings, client_for)

    def load_teacher(
        self, name: str, source: Source, max_context: int
    ) -> Callable[[Groups], Logprobs]:
        """The teacher runs on the server too, so it is one of its models or a run on it."""
        with within(TEACHER_SETTING):
            if reason := next(source_objections(source), None):
                raise UsageError(f"with backend = tinker, {reason}")
            base = source.checkpoint.model if isinstance(source, TinkerSource) else source.base
            if base == self._source.base:
                # The server may know the policy's base model only by the name in `tinker.model`.
                base = self._served.name
            served = self._service.find_model(base, "Give one of them, or a run on that server.")
            teacher = TinkerModel(source, needs_template=False)
        limits = filter(None, (teacher.context_length, served.max_context))
        teacher.context_length = min(limits, default=None)
        check_teacher(name, teacher, self._model, max_context)
        return functools.partial(sampled_logprobs, self._adapter_of(source, served.name))

    def _adapter_of(self, source: Source, name: str) -> Adapter:
        """A new adapter changes nothing, so without a checkpoint it is the base model."""
        if not isinstance(source, TinkerSource):
            return Adapter(self._service, name, rank=1)
        adapter = Adapter(self._service, name, source.checkpoint.rank)
        adapter.load_state(source.checkpoint.state)
        return adapter

    def _policies(
        self, env_settings: Sequence[Settings], client_for: Callable[[Weights], Any]
    ) -> PolicyFactory:
        def start_sampler() -> TinkerSampler:
            sampler = TinkerSampler(self._service, client_for, self._served.max_context)
            self._stack.callback(sampler.close)
            sampler.sync_weights(Weights(0, {}))
            return sampler

        return PolicyFactory(self._model, env_settings, start_sampler)


def _check_clip(clip: float, scratch: Adapter) -> None:
    if not clip or clips_gradients(scratch):
        return
    if clip != schema.Optimizer().clip:
        raise UsageError(
            f"this Tinker server does not clip gradients, so optimizer.clip = {clip:g} would do "
            "nothing; --set optimizer.clip=0."
        )
    log.warning(
        "This Tinker server does not clip gradients, so the default optimizer.clip does nothing."
    )
