"""`gh.train`, `gh.evaluate` and `gh.play`. They import what they need when first called."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpohub.api.env import Env
from grpohub.api.errors import UsageError
from grpohub.api.values import Episode, Task

if TYPE_CHECKING:
    from grpohub.settings.plan import Plan
    from grpohub.training.measures import Evaluation
    from grpohub.training.results import Result

Rewards = Sequence[str] | Mapping[str, float]


def train(
    env: str | type[Env] | Env | None = None,
    *,
    model: str | Path | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    rewards: Rewards = (),
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Result:
    """What `grpohub train` does. `settings` holds what `--set` would, as {"batch.prompts": 8}."""
    from grpohub.training.commands import run_training
    from grpohub.training.progress import PlainProgress, Progress

    plan = _plan(env, config, rewards, settings, model=model, steps=steps, seed=seed)
    progress = Progress() if quiet else PlainProgress()
    return run_training(plan, None if out is None else Path(out), progress)


def evaluate(
    env: str | type[Env] | Env | None = None,
    *,
    model: str | Path | None = None,
    solve: bool = False,
    seed: int | None = None,
    config: str | Path | None = None,
    rewards: Rewards = (),
    settings: Mapping[str, Any] | None = None,
) -> Evaluation:
    """What `grpohub eval` does."""
    from grpohub.training.commands import run_evaluation

    if solve and model is not None:
        raise UsageError("give a model or solve=True, not both.")
    return run_evaluation(_plan(env, config, rewards, settings, model=model, seed=seed), solve)


def play(env: str | type[Env] | Env, task: Task, replies: Iterable[str]) -> Episode:
    """The scored episode of scripted replies. If they run out first, it stops at "max_turns"."""
    from grpohub.rollout.playing import scripted
    from grpohub.rollout.tasks import Draw
    from grpohub.training.parts import build_arena

    if not isinstance(task, Task):
        raise UsageError(f"play takes a grpohub.Task, such as env.tasks('eval')[0], not {task!r}.")
    plan = _plan(env, None, (), None)
    player = scripted([replies] if isinstance(replies, str) else replies)
    (group,) = build_arena(plan, plan.env).play([Draw(task, ("play",))], 1, player)
    return group.episodes[0]


def _plan(
    env: str | type[Env] | Env | None,
    config: str | Path | None,
    rewards: Rewards,
    settings: Mapping[str, Any] | None,
    model: str | Path | None = None,
    **flags: int | None,
) -> Plan:
    from grpohub.settings.plan import gather, make_plan

    if isinstance(rewards, Mapping):
        rewards = [f"{name}={weight}" for name, weight in rewards.items()]
    names = [rewards] if isinstance(rewards, str) else rewards
    name = None if model is None else str(model)
    return make_plan(env, gather(config, names, settings or {}, {}, model=name, **flags))
