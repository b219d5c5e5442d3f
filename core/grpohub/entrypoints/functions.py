"""`gh.train`, `gh.sft`, `gh.evaluate` and `gh.play`. Heavy imports wait for the call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpohub.api.env import Env
from grpohub.api.errors import UsageError
from grpohub.api.values import Episode, Task

if TYPE_CHECKING:
    from grpohub.entrypoints.result import Result
    from grpohub.evaluation.metrics import Evaluation
    from grpohub.settings.layers import Given
    from grpohub.settings.mix import Asked
    from grpohub.training.early_stopping import Callback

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
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    quiet: bool = False,
) -> Result:
    """Train with RL, like `grpohub train`. `settings` is like `--set`: {"batch.prompts": 8}.

    For a mix, `env` is a list, or a dict of weights. Each callback gets the metrics of each step,
    and ends the run by returning True.
    """
    given = as_given(config, rewards, settings, model, steps=steps, seed=seed)
    return _run("train", env, given, out, resume, quiet, callbacks)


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
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    quiet: bool = False,
) -> Result:
    """Run supervised fine-tuning, like `grpohub sft`."""
    settings = {**(settings or {}), **({"sft.data": data} if data else {})}
    given = as_given(config, (), settings, model, steps=steps, seed=seed)
    return _run("sft", env, given, out, resume, quiet, callbacks)


def evaluate(
    env: Envs = None,
    *,
    model: str | Path | None = None,
    solve: bool = False,
    url: str | None = None,
    seed: int | None = None,
    config: str | Path | None = None,
    rewards: Rewards = (),
    settings: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Evaluate a policy on held-out tasks, like `grpohub eval`."""
    from grpohub.evaluation.evaluator import run_evaluation
    from grpohub.settings.mix import make_mix

    if solve and model is not None:
        raise UsageError("give a model or solve=True, not both.")
    given = as_given(config, rewards, settings, model, seed=seed)
    return run_evaluation(make_mix(as_asked(env), given, others_allowed=True), solve, url)


def play(env: str | type[Env] | Env, task: Task, replies: Iterable[str]) -> Episode:
    """The scored episode of scripted replies. If they run out first, it stops at "max_turns"."""
    from grpohub.factories.environments import build_rollout_env
    from grpohub.rollout.groups import run_tasks
    from grpohub.rollout.policies import ScriptedPolicy
    from grpohub.rollout.tasks import SeededTask
    from grpohub.settings.layers import Given
    from grpohub.settings.plan import make_plan

    if not isinstance(task, Task):
        raise UsageError(f"play takes a grpohub.Task, such as env.tasks('eval')[0], not {task!r}.")
    plan = make_plan(env, Given())
    policy = ScriptedPolicy([replies] if isinstance(replies, str) else replies)
    (group,) = run_tasks(build_rollout_env(plan, plan.env), policy, [SeededTask(task, ("play",))])
    return group.episodes[0]


def _run(
    command: str,
    env: Envs,
    given: Given,
    out: str | Path | None,
    resume: bool,
    quiet: bool,
    callbacks: Sequence[Callback],
) -> Result:
    from grpohub.entrypoints.progress import PlainProgress, Progress
    from grpohub.entrypoints.result import describe_best
    from grpohub.entrypoints.run import Run
    from grpohub.learning.distributed import serve_rank_zero
    from grpohub.learning.ranks import is_worker_rank

    if is_worker_rank():
        return serve_rank_zero()
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise UsageError(
            "`callbacks` must be a list of functions that each take a step's metrics, such as "
            f"[lambda metrics: metrics['reward/mean'] > 0.9], not {callbacks!r:.80}."
        )
    arguments = (command, as_asked(env), given, None if out is None else Path(out), resume)
    if quiet:
        return Run(*arguments).run(Progress(), callbacks)
    progress = PlainProgress()
    with progress.showing_log():
        result = Run(*arguments).run(progress, callbacks)
    if (best := describe_best(result)) is not None:
        progress.say(best)
    return result


def as_asked(env: Envs) -> Asked:
    sources: Any = [] if env is None else env if isinstance(env, list | tuple | Mapping) else [env]
    for instance in (source for source in sources if isinstance(source, Env)):
        raise UsageError(
            "each rollout builds its own environment, so an instance's state would be lost; pass "
            f"the class {type(instance).__name__}, and its options as "
            "settings={'env.NAME': VALUE}."
        )
    return list(env.items()) if isinstance(env, Mapping) else [(s, None) for s in sources]


def as_given(
    config: str | Path | None,
    rewards: Rewards,
    settings: Mapping[str, Any] | None,
    model: str | Path | None,
    **flags: int | None,
) -> Given:
    from grpohub.settings.plan import gather

    if isinstance(rewards, Mapping):
        rewards = [f"{name}={weight}" for name, weight in rewards.items()]
    names = [rewards] if isinstance(rewards, str) else rewards
    name = None if model is None else str(model)
    return gather(config, names, settings or {}, {}, model=name, **flags)
