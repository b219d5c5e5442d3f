"""`gh.train`, `gh.sft`, `gh.evaluate` and `gh.play`. They import their work when called."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpohub.api.env import Env
from grpohub.api.errors import UsageError
from grpohub.api.values import Episode, Task

if TYPE_CHECKING:
    from grpohub.settings.mix import Mix
    from grpohub.training.measures import Evaluation
    from grpohub.training.results import Result

Rewards = Sequence[str] | Mapping[str, float]
Envs = str | type[Env] | Sequence[str | type[Env]] | Mapping[Any, float] | None


def train(
    env: Envs = None,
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
    """What `grpohub train` does. `settings` holds what `--set` would, as {"batch.prompts": 8}.

    For a mix, `env` is a list, or a dict of weights.
    """
    mix = _mix(env, config, rewards, settings, model=model, steps=steps, seed=seed)
    return _run(mix, out, quiet, supervised=False)


def sft(
    env: Envs = None,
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
    mix = _mix(env, config, (), settings, model=model, steps=steps, seed=seed)
    return _run(mix, out, quiet, supervised=True)


def evaluate(
    env: Envs = None,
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
    return run_evaluation(_mix(env, config, rewards, settings, model, True, seed=seed), solve)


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


def _run(mix: Mix, out: str | Path | None, quiet: bool, supervised: bool) -> Result:
    from grpohub.training.commands import run_training
    from grpohub.training.progress import PlainProgress, Progress

    path = None if out is None else Path(out)
    if quiet:
        return run_training(mix, path, Progress(), supervised)
    with (progress := PlainProgress()).showing_log():
        return run_training(mix, path, progress, supervised)


def _mix(
    env: Envs,
    config: str | Path | None,
    rewards: Rewards,
    settings: Mapping[str, Any] | None,
    model: str | Path | None = None,
    others_allowed: bool = False,
    **flags: int | None,
) -> Mix:
    from grpohub.settings.mix import make_mix
    from grpohub.settings.plan import gather

    if isinstance(env, Env):
        raise UsageError(
            "each rollout builds its own environment, so an instance's state would be lost; pass "
            f"the class {type(env).__name__}, and its options as settings={{'env.NAME': VALUE}}."
        )
    if isinstance(rewards, Mapping):
        rewards = [f"{name}={weight}" for name, weight in rewards.items()]
    names = [rewards] if isinstance(rewards, str) else rewards
    name = None if model is None else str(model)
    given = gather(config, names, settings or {}, {}, model=name, **flags)
    if isinstance(env, Mapping):
        return make_mix(list(env.items()), given, others_allowed)
    sources: Any = [] if env is None else env if isinstance(env, list | tuple) else [env]
    return make_mix([(source, None) for source in sources], given, others_allowed)
