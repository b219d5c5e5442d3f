"""`gh.train`, `gh.sft`, `gh.evaluate` and `gh.play`. Heavy imports wait for the call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from grpohub.api.env import Env
from grpohub.api.parts import Reward
from grpohub.app.arguments import as_asked, as_given, with_rows, with_trl_hints
from grpohub.errors import UsageError
from grpohub.types.episode import Episode
from grpohub.types.task import Task

if TYPE_CHECKING:
    from grpohub.app.result import Result
    from grpohub.config.layers import Given
    from grpohub.evaluation.metrics import Evaluation
    from grpohub.training.loop import Callback


class Table(Protocol):
    """A `datasets.Dataset` or a data frame."""

    @property
    def shape(self) -> Any: ...


class Module(Protocol):
    """A transformers model or a PeftModel."""

    def state_dict(self) -> Any: ...


Rewards = Sequence[str | Callable[..., Any] | Reward] | Mapping[Any, Any]
Model = str | Path | Module | tuple[Module, Any]
Rows = Table | Sequence[Mapping[str, Any]] | Mapping[str, Any]
Envs = str | type[Env] | Sequence[str | type[Env]] | Mapping[Any, float] | None


@with_trl_hints
def train(
    env: Envs | Rows = None,
    *,
    model: Model | None = None,
    steps: int | None = None,
    epochs: float | None = None,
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

    `env` is an environment, a list or a dict of weights for a mix, or a dataset's rows. `rewards`
    takes functions and names, as a list or a dict of weights. `model` may be (model, tokenizer), of
    which a copy is trained. Each callback gets the metrics of each step, and ends the run by
    returning True.
    """
    env, settings = with_rows(env, settings)
    given = as_given(config, rewards, settings, model, steps=steps, epochs=epochs, seed=seed)
    return _run("train", env, given, out, resume, quiet, callbacks)


@with_trl_hints
def sft(
    env: Envs | Rows = None,
    *,
    data: str | Path | None = None,
    model: Model | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    quiet: bool = False,
) -> Result:
    """Run supervised fine-tuning, like `grpohub sft`."""
    env, settings = with_rows(env, settings)
    settings = {**settings, **({"sft.data": data} if data else {})}
    given = as_given(config, (), settings, model, steps=steps, epochs=epochs, seed=seed)
    return _run("sft", env, given, out, resume, quiet, callbacks)


@with_trl_hints
def evaluate(
    env: Envs | Rows = None,
    *,
    model: Model | None = None,
    solve: bool = False,
    url: str | None = None,
    seed: int | None = None,
    config: str | Path | None = None,
    rewards: Rewards = (),
    settings: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Evaluate a policy on held-out tasks, like `grpohub eval`."""
    from grpohub.app.progress import showing_log
    from grpohub.config.mix import make_mix
    from grpohub.evaluation.evaluator import run_evaluation
    from grpohub.model.given_models import saved_for_call

    if solve and model is not None:
        raise UsageError("give a model or solve=True, not both.")
    if url is not None and not isinstance(model, str | Path | None):
        raise UsageError("with `url`, `model` is the endpoint's name for its model, not an object.")
    env, settings = with_rows(env, settings)
    asked = as_asked(env)
    given = as_given(config, rewards, settings, model, seed=seed)
    with showing_log(logging.WARNING), saved_for_call(given) as given:
        return run_evaluation(make_mix(asked, given, others_allowed=True), solve, url)


def play(env: str | type[Env] | Env, task: Task, replies: Iterable[str]) -> Episode:
    """The scored episode of scripted replies. If they run out first, it stops at "max_turns"."""
    from grpohub.config.layers import Given
    from grpohub.config.plan import make_plan
    from grpohub.rollout.environments import build_rollout_env
    from grpohub.rollout.policies import ScriptedPolicy
    from grpohub.rollout.worker import run_tasks
    from grpohub.types.trajectory import SeededTask

    if not isinstance(task, Task):
        raise UsageError(f"play takes a grpohub.Task, such as env.tasks('eval')[0], not {task!r}.")
    plan = make_plan(env, Given())
    policy = ScriptedPolicy([replies] if isinstance(replies, str) else replies)
    (group,) = run_tasks(build_rollout_env(plan, plan.env), policy, [SeededTask(task, ("play",))])
    return group.episodes[0]


def _run(
    command: str,
    env: Envs | Rows,
    given: Given,
    out: str | Path | None,
    resume: bool,
    quiet: bool,
    callbacks: Sequence[Callback],
) -> Result:
    from grpohub.app.progress import PlainProgress, Progress, showing_log
    from grpohub.app.result import describe_best
    from grpohub.app.run import Run
    from grpohub.backends.distributed import serve_rank_zero
    from grpohub.backends.ranks import is_worker_rank

    if is_worker_rank():
        return serve_rank_zero()
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise UsageError(
            "`callbacks` must be a list of functions that each take a step's metrics, such as "
            f"[lambda metrics: metrics['reward/mean'] > 0.9], not {callbacks!r:.80}."
        )
    arguments = (command, as_asked(env), given, None if out is None else Path(out), resume)
    if quiet:
        with showing_log(logging.WARNING):
            return Run(*arguments).run(Progress(), callbacks)
    progress = PlainProgress()
    with showing_log(logging.INFO):
        result = Run(*arguments).run(progress, callbacks)
    if (best := describe_best(result)) is not None:
        progress.say(best)
    return result
