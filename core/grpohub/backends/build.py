"""Choosing a run's training backend and its sampler.

The setting `backend` says where the weights are. A Tinker server both trains and samples. For
weights on this machine, `sampling.backend` says what samples from them.

Each backend has a folder with a `settings.py`, which refuses what it cannot do, and a `build.py`.
To add one:

- Write those two, and call them here.
- If its settings depend on the model, save them in app/preparing.py and evaluation/standalone.py.
- Add its name and its table to config/schema.py and docs/settings.md, and say in
  runs/resume/changeable.py which of its settings a resume may change.
- For a sampler in the trainer's process, have local/build.py start one on each rank too.
- For weights on a server, give checkpoints a record like runs/tinker_checkpoint.py. Its importers
  are the places that treat such a checkpoint differently. Also refuse model objects for it, in
  model/given_models.py.

A `build.py` imports torch, which takes seconds, so it is imported only when it is needed.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from grpohub.backends.distributed import Coordinator
from grpohub.backends.local import settings as local_settings
from grpohub.backends.protocol import LossConfig, ModelParts, PlainLogprobs
from grpohub.backends.tinker import settings as tinker_settings
from grpohub.backends.vllm import settings as vllm_settings
from grpohub.config.schema import Settings
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.types.model_source import Source
from grpohub.types.sampling import Sampler

if TYPE_CHECKING:
    from grpohub.model.trainable import TrainableModel


def resolve_backend(
    settings: Settings, source: Source, trains: bool, url_was_given: bool = True
) -> Settings:
    """Fill in `backend` and `tinker`, and refuse what the chosen backends cannot do.

    It loads no model. `url_was_given` is False if `tinker.url` may come from a resumed run's
    folder, in which case that server gets no credentials.
    """
    resolved = tinker_settings.backend_settings(settings, source, url_was_given)
    settings = settings.updated(resolved)
    # A backend that is not chosen only warns of its settings, because a resumed run cannot take
    # its saved ones away.
    tinker_settings.check_settings(settings, source, trains)
    vllm_settings.check_settings(settings, source)
    local_settings.check_settings(settings, source, trains)
    return settings


def has_local_weights(settings: Settings) -> bool:
    """Whether the weights load on this machine. Only then can a run pin them and plan memory."""
    return settings.backend == "local"


def build_for_training(
    settings: Settings,
    env_settings: Sequence[Settings],
    source: Source,
    loss: LossConfig,
    coordinator: Coordinator | None,
    stack: ExitStack,
    samples_rollouts: bool = True,
) -> ModelParts:
    """`settings` come from `resolve_backend`. The parts last until `stack` closes.

    Without `samples_rollouts`, as in SFT, only evaluations use the sampler.
    """
    if settings.backend == "tinker":
        from grpohub.backends.tinker import build as tinker

        return tinker.build_for_training(settings, env_settings, source, loss, stack)
    from grpohub.backends.local import build as local

    start_sampler = functools.partial(_start_sampler, env_settings, coordinator, stack)
    return local.build_for_training(
        settings, env_settings, source, coordinator, start_sampler, samples_rollouts
    )


def build_for_evaluation(
    env_settings: Sequence[Settings], source: Source, stack: ExitStack
) -> PolicyFactory:
    """Check the settings, and start a sampler for a model that does not train."""
    settings = resolve_backend(env_settings[0], source, trains=False)
    if settings.backend == "tinker":
        from grpohub.backends.tinker import build as tinker

        return tinker.Session(settings, source, stack).for_evaluation(env_settings)
    from grpohub.backends.local import build as local

    start_sampler = functools.partial(_start_sampler, env_settings, None, stack)
    return local.build_for_evaluation(settings, env_settings, source, start_sampler)


def _start_sampler(
    env_settings: Sequence[Settings],
    coordinator: Coordinator | None,
    stack: ExitStack,
    model: "TrainableModel",
    trainer_logprobs: PlainLogprobs,
    start_local: Callable[[], Sampler],
) -> Sampler:
    """The sampler for weights on this machine."""
    from grpohub.model.cpu_threads import yielding_to_other_processes

    sampling = env_settings[0].sampling
    sampler: Sampler
    if sampling.backend == "vllm":
        from grpohub.backends.vllm.build import start_vllm_sampler

        sampler = start_vllm_sampler(model, env_settings, trainer_logprobs, coordinator)
    else:
        sampler = start_local()
    stack.callback(sampler.close)
    if model.placement.is_cpu:
        stack.enter_context(yielding_to_other_processes())
    return sampler
