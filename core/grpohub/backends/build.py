"""Building all that depends on where the weights are, which the setting `backend` says."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from grpohub.backends.distributed import Coordinator
from grpohub.backends.local.build import build_backend, token_budget
from grpohub.backends.protocol import TrainingBackend
from grpohub.backends.samplers import max_rows, start_sampler
from grpohub.backends.teachers import TeacherLoader, load_teacher
from grpohub.backends.tinker.build import TinkerFactory
from grpohub.config.schema import Settings
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.types.model_source import Source


@dataclass(frozen=True)
class ModelParts:
    backend: TrainingBackend
    policies: PolicyFactory
    load_teacher: TeacherLoader
    hardware: Mapping[str, str | int]
    defaults: Mapping[str, Mapping[str, Any]]
    """The settings that depend on the device, by table."""


def build_model_parts(
    settings: Settings,
    env_settings: Sequence[Settings],
    source: Source,
    coordinator: Coordinator | None,
    without_interrupts: Callable[[], AbstractContextManager[None]],
    stack: ExitStack,
) -> ModelParts:
    if settings.backend == "tinker":
        factory = TinkerFactory(settings, source, stack)
        tinker_backend, policies = factory.for_training(env_settings)
        hardware = {"device": "tinker", "precision": "the server's precision"}
        return ModelParts(tinker_backend, policies, factory.load_teacher, hardware, defaults={})
    backend, model = build_backend(settings, source, coordinator, without_interrupts)
    start = functools.partial(start_sampler, model, env_settings, backend.plain_logprobs, stack)
    budget = token_budget(settings, model)
    return ModelParts(
        backend=backend,
        policies=PolicyFactory(model, env_settings, start),
        load_teacher=functools.partial(load_teacher, model, settings, budget),
        hardware=model.placement.describe(),
        defaults={
            "sampling": {"max_rows": max_rows(settings, model)},
            "learner": {"token_budget": budget},
        },
    )
