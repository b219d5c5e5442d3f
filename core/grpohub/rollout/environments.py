"""Building the environments that a plan names, with their rewards and their tasks."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from grpohub.api.agent_env import AgentEnv
from grpohub.api.env import Env
from grpohub.api.parts import attribute_of, mark_of
from grpohub.api.tool_env import may_block
from grpohub.api.trl import NONE_IS_NOT_APPLICABLE
from grpohub.config.limits import check_episode_count
from grpohub.config.mix import Mix
from grpohub.config.plan import Plan
from grpohub.errors import blame
from grpohub.isolation.calls import CLOSING_SECONDS, Caller
from grpohub.isolation.event_loop import submit
from grpohub.isolation.faults import Fault
from grpohub.registry.parts import bind
from grpohub.registry.reloading import holding_inputs
from grpohub.rollout.episode import EpisodeConfig
from grpohub.rollout.scoring import RewardConfig, Scorer
from grpohub.rollout.tasks import Split, TaskOrder, held_out, warn_of_overlap
from grpohub.rollout.worker import RolloutEnv
from grpohub.secrets.redaction import redact
from grpohub.types.trajectory import SeededTask


@dataclass(eq=False)
class RunEnv:
    """One environment of a run."""

    plan: Plan
    weight: float
    """Its share of the training tasks. At 0 it is only evaluated."""
    order: TaskOrder
    eval_tasks: list[SeededTask]
    rollout_env: RolloutEnv
    eval_split: Split | None = None
    """What `eval_tasks` are a sample of, or None while evaluation is off."""

    @property
    def label(self) -> str:
        return self.plan.label


def build_run_envs(mix: Mix) -> list[RunEnv]:
    envs = []
    for plan, weight in zip(mix.plans, mix.weights, strict=True):
        order = training_order(plan)
        eval_split = Split(plan.env, "eval") if plan.settings.eval.every else None
        tasks = [] if eval_split is None else _held_out(plan, eval_split)
        warn_of_overlap(order.split, tasks)
        envs.append(RunEnv(plan, weight, order, tasks, build_rollout_env(plan), eval_split))
    return envs


def build_rollout_env(plan: Plan, instance: Env | None = None, scored: bool = True) -> RolloutEnv:
    """Each episode gets a new instance of the environment, unless `instance` is given."""
    settings = plan.settings
    rewards = [
        RewardConfig(
            label=label,
            table=f"{plan.table}rewards.{label}",
            build=functools.partial(bind, plan.rewards[label], table.options, f"rewards.{label}"),
            per_group=mark_of(plan.rewards[label]) == "group_reward",
            none_is_not_applicable=bool(attribute_of(plan.rewards[label], NONE_IS_NOT_APPLICABLE)),
            sums_steps=table.name in ("env", "grpohub/env"),
            weight=table.weight,
            timeout=table.timeout,
            isolate=table.isolate,
            on_failure=table.on_failure,
        )
        for label, table in settings.rewards.items()
        if scored
    ]
    rollout = settings.rollout
    config = EpisodeConfig(
        label=plan.label,
        build=lambda: type(plan.env)(plan.env.config) if instance is None else instance,
        build_may_block=may_block(type(plan.env), "__init__"),
        max_turns=rollout.max_turns or plan.env.max_turns,
        timeout=rollout.timeout,
        system=settings.chat.system,
        token_limit=settings.sampling.max_tokens,
        is_agent=isinstance(plan.env, AgentEnv),
    )
    scorer = Scorer(rewards, rollout.concurrency)
    return RolloutEnv(config, scorer, rollout.concurrency, rollout.lockstep)


@contextmanager
def closing(*plans: Plan) -> Iterator[None]:
    """Close the instances that were asked for tasks, as every other one is.

    Until then the plans are in use, so their files are not read again.
    """
    wait_seconds: float | None = CLOSING_SECONDS
    try:
        with holding_inputs():
            yield
        wait_seconds = None
    finally:
        for plan in plans:
            caller = Caller(plan.settings.rollout.timeout)
            # It was never reset, which its `close` need not expect.
            with suppress(Fault, TimeoutError):
                submit(caller.call(plan.env.close)).result(wait_seconds)
            caller.release()


def provenance(plan: Plan) -> dict[str, Any]:
    with blame(f"{type(plan.env).__name__}.provenance failed"):
        return dict(redact(dict(plan.env.provenance())))


def training_order(plan: Plan) -> TaskOrder:
    return TaskOrder(Split(plan.env, "train"), plan.settings.seed, plan.label)


def eval_tasks(plan: Plan) -> list[SeededTask]:
    return _held_out(plan, Split(plan.env, "eval"))


def _held_out(plan: Plan, split: Split) -> list[SeededTask]:
    settings = plan.settings
    count = min(settings.eval.tasks, len(split))
    check_episode_count({"eval.tasks": count, "eval.draws": settings.eval.draws})
    return held_out(split, count, settings.seed, plan.label)
