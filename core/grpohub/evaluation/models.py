"""The model to evaluate: finding it by name or at an endpoint, and building its policies."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from grpohub.api.chat_client import KEY_VARIABLE, ChatClient
from grpohub.backends.build import build_for_evaluation
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.config.schema import Settings
from grpohub.model.sources import find_source
from grpohub.rollout.policies import SolvePolicy
from grpohub.rollout.remote_policy import MAX_REQUESTS, RemotePolicy
from grpohub.rollout.turn import RolloutPolicy
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)


class Model(NamedTuple):
    """A model to evaluate. It has a `source` to load it from, or an endpoint's `url`."""

    name: str
    """For a run, this is the folder of its checkpoint."""
    source: Source | None = None
    url: str | None = None
    key_variable: str = KEY_VARIABLE
    """The environment variable with the endpoint's key, as `ChatClient` takes it."""


def find_model(
    config: RunConfig, name: str, url: str | None, key_variable: str = KEY_VARIABLE
) -> Model:
    """The model of this name at the endpoint, or without one, wherever `--model` looks."""
    if url is not None:
        return Model(name, url=url, key_variable=key_variable)
    source, resolved_name = find_source(config, name)
    return Model(resolved_name, source)


def check_model(model: Model) -> None:
    """Find the mistakes in a model's name or URL that show without loading any weights."""
    if model.url is not None:
        ChatClient(model.url, model.name, key_variable=model.key_variable).close()
    elif model.source is not None and model.source.factory is None:
        from grpohub.model.loading import load_config

        load_config(model.source.base)


def eval_policies(
    config: RunConfig, model: Model | None, stack: ExitStack
) -> dict[str, RolloutPolicy]:
    """A policy for each environment, by label. Without a model, the replies are `solve`'s."""
    if model is None:
        return {spec.label: SolvePolicy() for spec in config.envs}
    if model.source is None:
        return {spec.label: _remote_policy(model, spec.settings, stack) for spec in config.envs}
    temperature = config.settings.eval.temperature or 0.0
    return frozen_policies(config.envs, model.source, temperature, stack)


def frozen_policies(
    envs: Sequence[EnvSpec], source: Source, temperature: float, stack: ExitStack
) -> dict[str, RolloutPolicy]:
    """A policy for each environment, by label, from a model that does not train."""
    factory = build_for_evaluation([spec.settings for spec in envs], source, stack)
    for line in factory.describe():
        log.info("%s", line)
    return {spec.label: factory.model_policy(spec.settings, temperature) for spec in envs}


def _remote_policy(model: Model, settings: Settings, stack: ExitStack) -> RolloutPolicy:
    assert model.url is not None
    fields: dict[str, Any] = {
        "max_completion_tokens": settings.sampling.max_tokens,
        "temperature": settings.eval.temperature,
    }
    if settings.chat.template_kwargs:
        fields["chat_template_kwargs"] = settings.chat.template_kwargs
    fields |= settings.eval.request
    rollout = settings.rollout
    # Each worker has a copy of the policy, and the endpoint's rate limit is for all of them.
    share = max(1, MAX_REQUESTS // (rollout.workers or 1))
    policy = RemotePolicy(
        model.url,
        model.name,
        fields,
        rollout.timeout,
        min(rollout.concurrency, share),
        settings.sampling.stop,
        model.key_variable,
        settings.vision.max_pixels,
    )
    stack.callback(policy.close)
    return policy
