"""Running held-out tasks: during training, and for `grpohub eval` and `gh.evaluate`."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from grpohub.api.chat_client import KEY_VARIABLE, ChatClient
from grpohub.backends.build import build_for_evaluation
from grpohub.backends.tinker.settings import backend_settings
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.evaluation.metrics import Evaluation, blend, summarise
from grpohub.evaluation.run_settings import warn_of_other_settings
from grpohub.evaluation.saving import empty_folder, save_evaluation
from grpohub.isolation import watchdog
from grpohub.model.sources import find_source
from grpohub.rollout.endpoint_policy import EndpointPolicy
from grpohub.rollout.environments import build_rollout_env, closing, eval_tasks
from grpohub.rollout.forfeits import cap_forfeits
from grpohub.rollout.policies import SolvePolicy
from grpohub.rollout.tasks import Split
from grpohub.rollout.turn import RolloutPolicy
from grpohub.rollout.worker import RolloutWorker
from grpohub.runs.folder import Groups, RunFolder
from grpohub.runs.trained_chat import as_trained
from grpohub.types.episode import Episode
from grpohub.types.model_source import Source
from grpohub.types.trajectory import GroupSpec, SeededTask

log = logging.getLogger(__name__)


class Model(NamedTuple):
    """A model to evaluate. It has a `source` to load it from, or an endpoint's `url`."""

    name: str
    """For a run, this is the folder of its checkpoint."""
    source: Source | None = None
    url: str | None = None
    key_variable: str = KEY_VARIABLE
    """The environment variable with the endpoint's key, as `ChatClient` takes it."""


@dataclass(frozen=True)
class Evaluator:
    """Scores held-out tasks with the worker's policy "eval"."""

    worker: RolloutWorker
    tasks: Mapping[str, Sequence[SeededTask]]
    """Each environment's tasks, by label."""
    samples_per_task: int
    weights: Sequence[float] | None
    """The weights of a mix, or None for one environment."""

    def evaluate(self, save: Callable[[Groups], None] | None = None) -> Evaluation:
        """`save` gets the scored episodes of each task."""
        labels = list(self.tasks)
        specs = [
            GroupSpec(label, task, self.samples_per_task, policy="eval")
            for label in labels
            for task in self.tasks[label]
        ]
        groups = self.worker.run_batch_with_retry(specs)
        # A task may have a single episode, so one that failed is compared with all the others.
        by_env = {label: cap_forfeits([g for g in groups if g.env == label]) for label in labels}
        if save is not None:
            save([(group.env, group.episodes) for label in labels for group in by_env[label]])
        envs = {label: summarise(by_env[label]) for label in labels}
        return envs[labels[0]] if self.weights is None else blend(envs, self.weights)


def run_evaluation(
    config: RunConfig, solve: bool = False, url: str | None = None, out: Path | None = None
) -> Evaluation:
    """Evaluate the settings' model, or the endpoint at `url`, or each environment's `solve`.

    With `out`, the episodes and the scores are saved in that folder.
    """
    with closing(*config.envs), ExitStack() as stack:
        if url is not None and (solve or "model" not in config.request.values):
            raise UsageError("with --url, give the endpoint's name for its model as --model.")
        tasks = held_out_tasks(config)
        model = None if solve else find_model(config, config.settings.model, url)
        folder = None if out is None else stack.enter_context(empty_folder(out))
        if not solve:
            warn_of_equal_samples(config.settings)
        if model is not None and model.source is not None:
            warn_of_other_settings(config, Path(model.name))
        return evaluate_model(config, tasks, model, folder)[0]


def held_out_tasks(config: RunConfig) -> list[list[SeededTask]]:
    """Each environment's evaluation tasks, with their seeds."""
    tasks = [eval_tasks(spec) for spec in config.envs]
    for spec, chosen in zip(config.envs, tasks, strict=True):
        _tell_of_cap(spec, len(chosen))
    return tasks


def find_model(config: RunConfig, name: str, url: str | None) -> Model:
    """The model of this name at the endpoint, or without one, wherever `--model` looks."""
    if url is not None:
        return Model(name, url=url)
    source, resolved_name = find_source(config, name)
    return Model(resolved_name, source)


def check_model(config: RunConfig, model: Model) -> None:
    """Find the mistakes in a model's name or URL that show without loading any weights."""
    if model.url is not None:
        ChatClient(model.url, model.name, key_variable=model.key_variable).close()
    elif model.source is not None and model.source.factory is None:
        from grpohub.model.loading import load_config

        load_config(model.source.base)


def evaluate_model(
    config: RunConfig,
    tasks: Sequence[Sequence[SeededTask]],
    model: Model | None,
    folder: RunFolder | None,
) -> tuple[Evaluation, Groups]:
    """The scores, and each task's episodes. Without a model, the replies are those of `solve`."""
    if model is not None and model.source is not None:
        config = as_trained(config, model.name)
    groups: list[tuple[str, Sequence[Episode]]] = []
    with ExitStack() as stack:
        envs = [build_rollout_env(spec) for spec in config.envs]
        policies = _policies(config, model, stack)
        # The next model needs this one's memory, so no other thread may hold it afterwards. The
        # agents' server keeps episodes for a moment, so those get only weak references.
        labels = [spec.label for spec in config.envs]
        proxies = dict(zip(labels, map(weakref.proxy, policies), strict=True))
        worker = RolloutWorker(envs, {"eval": proxies})
        weights = config.weights if config.is_mix else None
        evaluator = Evaluator(
            worker, dict(zip(labels, tasks, strict=True)), config.settings.eval.draws, weights
        )
        with watchdog.watching("The evaluation ends here."):
            evaluation = evaluator.evaluate(groups.extend)
    cut_off = sum(episode.cut_off for episode in evaluation.episodes)
    if model is not None and model.url is not None and cut_off:
        log.warning("%d episodes were cut off; see the setting sampling.max_tokens.", cut_off)
    if folder is not None:
        save_evaluation(folder, evaluation, groups, _config(config, model))
    return evaluation, groups


def warn_of_equal_samples(settings: Settings) -> None:
    if settings.eval.draws > 1 and not settings.eval.temperature:
        log.warning(
            "At eval.temperature = 0 all samples of a task are the same; raise it for pass@k."
        )


def _policies(config: RunConfig, model: Model | None, stack: ExitStack) -> Sequence[RolloutPolicy]:
    """A policy for each environment."""
    env_settings = [spec.settings for spec in config.envs]
    if model is None:
        return [SolvePolicy()] * len(env_settings)
    if model.url is not None:
        return [_endpoint_policy(model.url, model, entry, stack) for entry in env_settings]
    assert model.source is not None
    temperature = config.settings.eval.temperature or 0.0
    return frozen_policies(env_settings, model.source, temperature, stack)


def _config(config: RunConfig, model: Model | None) -> str:
    """The settings as TOML, with those filled in that come with the model."""
    resolved: dict[str, Any] = {"model": None if model is None else model.name}
    if model is not None and model.source is not None:
        resolved["quantization"] = model.source.quantization
        resolved |= backend_settings(config.settings, model.source)
    return config.updated(resolved).to_toml()


def _tell_of_cap(spec: EnvSpec, used: int) -> None:
    """Say so if `eval.tasks` leaves out some of the held-out tasks."""
    if used < spec.settings.eval.tasks:
        return
    available = len(Split(spec.env, "eval"))
    if used < available:
        log.info(
            "%s: evaluating %s of %s held-out tasks. To use them all: --set eval.tasks=%d",
            spec.label,
            f"{used:,}",
            f"{available:,}",
            available,
        )


def frozen_policies(
    env_settings: Sequence[Settings], source: Source, temperature: float, stack: ExitStack
) -> list[RolloutPolicy]:
    """A policy for each environment, from a model that does not train."""
    factory = build_for_evaluation(env_settings, source, stack)
    for line in factory.describe():
        log.info("%s", line)
    return [factory.model_policy(settings, temperature) for settings in env_settings]


def _endpoint_policy(url: str, model: Model, settings: Settings, stack: ExitStack) -> RolloutPolicy:
    fields: dict[str, Any] = {
        "max_completion_tokens": settings.sampling.max_tokens,
        "temperature": settings.eval.temperature,
    }
    if settings.chat.template_kwargs:
        fields["chat_template_kwargs"] = settings.chat.template_kwargs
    fields |= settings.eval.request
    rollout = settings.rollout
    policy = EndpointPolicy(
        url,
        model.name,
        fields,
        rollout.timeout,
        rollout.concurrency,
        settings.sampling.stop,
        model.key_variable,
    )
    stack.callback(policy.close)
    return policy
