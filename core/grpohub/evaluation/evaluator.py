"""Running held-out tasks: during training, and for `grpohub eval` and `gh.evaluate`."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from grpohub.api.errors import UsageError
from grpohub.evaluation.metrics import Evaluation, blend, summarise
from grpohub.factories.environments import build_rollout_env, closing, eval_tasks
from grpohub.factories.policies import PolicyFactory
from grpohub.factories.samplers import check_sampler_settings, frozen_logprobs, start_sampler
from grpohub.factories.sources import find_source
from grpohub.factories.tinker_settings import backend_settings
from grpohub.policy.source import Source
from grpohub.rollout.endpoint_policy import EndpointPolicy
from grpohub.rollout.groups import GroupRequest, RolloutEnv, run_groups
from grpohub.rollout.policies import SolvePolicy
from grpohub.rollout.tasks import SeededTask, Split
from grpohub.rollout.turn import RolloutPolicy
from grpohub.runs.folder import Groups
from grpohub.settings.mix import Mix
from grpohub.settings.plan import Plan
from grpohub.settings.schema import Settings

log = logging.getLogger(__name__)


class EvalSet(NamedTuple):
    env: RolloutEnv
    tasks: Sequence[SeededTask]
    policy: RolloutPolicy


class Evaluator:
    """Scores held-out tasks. `weights` has a mix's weights, or is None for one environment."""

    def __init__(
        self, sets: Sequence[EvalSet], samples_per_task: int, weights: Sequence[float] | None
    ) -> None:
        self._sets = sets
        self._samples_per_task = samples_per_task
        self._weights = weights

    def evaluate(self, save: Callable[[Groups], None] | None = None) -> Evaluation:
        """`save` gets the scored episodes of each task."""
        requests = [
            GroupRequest(env, policy, task, self._samples_per_task)
            for env, tasks, policy in self._sets
            for task in tasks
        ]
        groups = run_groups(requests)
        if save is not None:
            save([(group.env, group.episodes) for group in groups])
        labels = [eval_set.env.config.label for eval_set in self._sets]
        envs = {label: summarise([g for g in groups if g.env == label]) for label in labels}
        return envs[labels[0]] if self._weights is None else blend(envs, self._weights)


def run_evaluation(mix: Mix, solve: bool = False, url: str | None = None) -> Evaluation:
    """Evaluate the settings' model, or the endpoint at `url`, or each environment's `solve`."""
    settings = mix.settings
    with closing(*mix.plans), ExitStack() as stack:
        if url is not None and (solve or "model" not in mix.given.values):
            raise UsageError("with --url, give the endpoint's name for its model as --model.")
        tasks = [eval_tasks(plan) for plan in mix.plans]
        for plan, chosen in zip(mix.plans, tasks, strict=True):
            _tell_of_cap(plan, len(chosen))
        is_local_model = not solve and url is None
        source = find_source(mix.plans[0], settings.model)[0] if is_local_model else None
        envs = [build_rollout_env(plan) for plan in mix.plans]
        temperature = settings.eval.temperature or 0.0
        if not solve and settings.eval.draws > 1 and not temperature:
            log.warning(
                "At eval.temperature = 0 all samples of a task are the same; raise it for pass@k."
            )
        env_settings = [plan.settings for plan in mix.plans]
        policies: Sequence[RolloutPolicy] = [SolvePolicy()] * len(envs)
        if url is not None:
            policies = [_endpoint_policy(url, entry, stack) for entry in env_settings]
        elif source is not None:
            policies = frozen_policies(env_settings, source, temperature, stack)
        sets = list(map(EvalSet, envs, tasks, policies))
        weights = mix.weights if mix.labelled else None
        evaluation = Evaluator(sets, settings.eval.draws, weights).evaluate()
    cut_off = sum(episode.cut_off for episode in evaluation.episodes)
    if url is not None and cut_off:
        log.warning("%d episodes were cut off; see the setting sampling.max_tokens.", cut_off)
    return evaluation


def _tell_of_cap(plan: Plan, used: int) -> None:
    """Say so if `eval.tasks` leaves out some of the held-out tasks."""
    if used < plan.settings.eval.tasks:
        return
    available = len(Split(plan.env, "eval"))
    if used < available:
        log.info(
            "%s: evaluating %s of %s held-out tasks. To use them all: --set eval.tasks=%d",
            plan.label,
            f"{used:,}",
            f"{available:,}",
            available,
        )


def frozen_policies(
    env_settings: Sequence[Settings], source: Source, temperature: float, stack: ExitStack
) -> list[RolloutPolicy]:
    """A policy for each environment, from a model that does not train."""
    run_wide = env_settings[0].model_copy(update=backend_settings(env_settings[0], source))
    check_sampler_settings(run_wide, source)

    from grpohub.factories.models import policy_loader
    from grpohub.factories.tinker import TinkerFactory

    if run_wide.backend == "tinker":
        factory = TinkerFactory(run_wide, source, stack).for_evaluation(env_settings)
    else:
        model = policy_loader(run_wide, source, frozen=True)()
        model.place()
        start = functools.partial(start_sampler, model, env_settings, frozen_logprobs(model), stack)
        factory = PolicyFactory(model, env_settings, start)
    for line in factory.describe():
        log.info("%s", line)
    return [factory.model_policy(settings, temperature) for settings in env_settings]


def _endpoint_policy(url: str, settings: Settings, stack: ExitStack) -> RolloutPolicy:
    fields: dict[str, Any] = {
        "max_completion_tokens": settings.sampling.max_tokens,
        "temperature": settings.eval.temperature,
    }
    if settings.chat.template_kwargs:
        fields["chat_template_kwargs"] = settings.chat.template_kwargs
    fields |= settings.eval.request
    rollout = settings.rollout
    policy = EndpointPolicy(
        url, settings.model, fields, rollout.timeout, rollout.concurrency, settings.sampling.stop
    )
    stack.callback(policy.close)
    return policy
