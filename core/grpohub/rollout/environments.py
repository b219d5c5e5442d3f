"""From an `EnvSpec` to its tasks, and to what a rollout worker needs to run and score them."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from grpohub.api.agent_env import AgentEnv
from grpohub.api.env import Env
from grpohub.api.parts import attribute_of, mark_of
from grpohub.api.tool_env import may_block
from grpohub.api.trl import NONE_IS_NOT_APPLICABLE
from grpohub.config.limits import check_episode_count
from grpohub.config.run_config import EnvSpec
from grpohub.errors import blame
from grpohub.isolation.calls import CLOSING_SECONDS, Caller
from grpohub.isolation.event_loop import submit
from grpohub.isolation.faults import Fault
from grpohub.registry.parts import bind
from grpohub.registry.reloading import holding_inputs
from grpohub.rollout.episode import EpisodeConfig
from grpohub.rollout.groups import RolloutEnv
from grpohub.rollout.scoring import RewardConfig, Scorer
from grpohub.rollout.tasks import Split, TaskOrder, held_out, warn_of_overlap
from grpohub.secrets.redaction import redact
from grpohub.types.trajectory import SeededTask


@dataclass(eq=False)
class EnvTasks:
    """The tasks that a run takes from one environment."""

    spec: EnvSpec
    order: TaskOrder
    """The training tasks, which `difficulty.narrow` may replace by fewer."""
    eval_tasks: Sequence[SeededTask] = ()
    eval_split: Split | None = None
    """What `eval_tasks` are a sample of, or None while evaluation is off."""

    @property
    def label(self) -> str:
        return self.spec.label


def load_tasks(spec: EnvSpec) -> EnvTasks:
    order = training_order(spec)
    if not spec.settings.eval.every:
        return EnvTasks(spec, order)
    eval_split = Split(spec.env, "eval")
    tasks = _held_out(spec, eval_split)
    warn_of_overlap(order.split, tasks)
    return EnvTasks(spec, order, tasks, eval_split)


def build_rollout_env(
    spec: EnvSpec, instance: Env | None = None, scored: bool = True
) -> RolloutEnv:
    """Each episode gets a new instance of the environment, unless `instance` is given."""
    settings = spec.settings
    rewards = [
        RewardConfig(
            label=label,
            table=f"{spec.prefix}rewards.{label}",
            build=functools.partial(bind, spec.rewards[label], table.options, f"rewards.{label}"),
            per_group=mark_of(spec.rewards[label]) == "group_reward",
            is_relative=label in spec.relative_rewards,
            none_is_not_applicable=bool(attribute_of(spec.rewards[label], NONE_IS_NOT_APPLICABLE)),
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
        label=spec.label,
        build=lambda: type(spec.env)(spec.env.config) if instance is None else instance,
        build_may_block=may_block(type(spec.env), "__init__"),
        max_turns=rollout.max_turns or spec.env.max_turns,
        timeout=rollout.timeout,
        system=settings.chat.system,
        token_limit=settings.sampling.max_tokens,
        is_agent=isinstance(spec.env, AgentEnv),
    )
    scorer = Scorer(rewards, rollout.concurrency)
    return RolloutEnv(config, scorer, rollout.concurrency, rollout.lockstep)


@contextmanager
def closing(*specs: EnvSpec) -> Iterator[None]:
    """Close the instances that were asked for tasks, as every other one is.

    Until then the environments are in use, so their files are not read again.
    """
    wait_seconds: float | None = CLOSING_SECONDS
    try:
        with holding_inputs():
            yield
        wait_seconds = None
    finally:
        for spec in specs:
            caller = Caller(spec.settings.rollout.timeout)
            # It was never reset, which its `close` need not expect.
            with suppress(Fault, TimeoutError):
                submit(caller.call(spec.env.close)).result(wait_seconds)
            caller.release()


def provenance(spec: EnvSpec) -> dict[str, Any]:
    with blame(f"{type(spec.env).__name__}.provenance failed"):
        return dict(redact(dict(spec.env.provenance())))


def training_order(spec: EnvSpec) -> TaskOrder:
    return TaskOrder(Split(spec.env, "train"), spec.settings.seed, spec.label)


def eval_tasks(spec: EnvSpec) -> list[SeededTask]:
    return _held_out(spec, Split(spec.env, "eval"))


def _held_out(spec: EnvSpec, split: Split) -> list[SeededTask]:
    settings = spec.settings
    count = min(settings.eval.tasks, len(split))
    check_episode_count({"eval.tasks": count, "eval.draws": settings.eval.draws})
    return held_out(split, count, settings.seed, spec.label)
