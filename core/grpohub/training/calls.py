"""`gh.train`, `gh.sft`, `gh.evaluate` and `gh.play`. They import their work when called."""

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
    env: str | type[Env] | None = None,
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
    plan = _plan(env, config, rewards, settings, model=model, steps=steps, seed=seed)
    return _run(plan, out, quiet, supervised=False)


def sft(
    env: str | type[Env] | None = None,
    *,
    data: str | Path | None = None,
    model: str | Path | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Result:
    """What `grpohub sft` does."""
    settings = {**(settings or {}), **({"sft.data": data} if data else {})}
    plan = _plan(env, config, (), settings, model=model, steps=steps, seed=seed)
    return _run(plan, out, quiet, supervised=True)


def evaluate(
    env: str | type[Env] | None = None,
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
    from grpohub.settings.layers import Given
    from grpohub.settings.plan import make_plan
    from grpohub.training.parts import build_arena

    if not isinstance(task, Task):
        raise UsageError(f"play takes a grpohub.Task, such as env.tasks('eval')[0], not {task!r}.")
    plan = make_plan(env, Given())
    player = scripted([replies] if isinstance(replies, str) else replies)
    (group,) = build_arena(plan, plan.env).play([Draw(task, ("play",))], 1, player)
    return group.episodes[0]


def _run(plan: Plan, out: str | Path | None, quiet: bool, supervised: bool) -> Result:
    from grpohub.training.commands import run_training
    from grpohub.training.progress import PlainProgress, Progress

    path = None if out is None else Path(out)
    if quiet:
        return run_training(plan, path, Progress(), supervised)
    with (progress := PlainProgress()).showing_log():
        return run_training(plan, path, progress, supervised)


def _plan(
    env: str | type[Env] | None,
    config: str | Path | None,
    rewards: Rewards,
    settings: Mapping[str, Any] | None,
    model: str | Path | None = None,
    **flags: int | None,
) -> Plan:
    from grpohub.settings.plan import gather, make_plan

    if isinstance(env, Env):
        raise UsageError(
            "each rollout builds its own environment, so an instance's state would be lost; pass "
            f"the class {type(env).__name__}, and its options as settings={{'env.NAME': VALUE}}."
        )
    if isinstance(rewards, Mapping):
        rewards = [f"{name}={weight}" for name, weight in rewards.items()]
    names = [rewards] if isinstance(rewards, str) else rewards
    name = None if model is None else str(model)
    return make_plan(env, gather(config, names, settings or {}, {}, model=name, **flags))
