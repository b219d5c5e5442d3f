"""`gh.train`, `gh.sft`, `gh.evaluate` and `gh.play`. Heavy imports wait for the call."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

from grpohub.api.env import Env
from grpohub.api.parts import Reward
from grpohub.errors import UsageError
from grpohub.types.episode import Episode
from grpohub.types.task import Task

if TYPE_CHECKING:
    from grpohub.app.result import Result
    from grpohub.config.request import RunRequest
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
Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def with_trl_hints(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Answer a keyword argument of TRL's with what takes its place."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
        from grpohub.config.trl_names import SETTINGS, trl_hint

        names = [name for name in keywords if name not in known and trl_hint(name)]
        sentences = [f"unknown argument {name!r}{trl_hint(name)}" for name in names]
        if settings := [SETTINGS[name] for name in names if name in SETTINGS]:
            sentences.append(f"Pass a setting as settings={{{settings[0]!r}: VALUE}}.")
        if sentences:
            raise UsageError("\n".join(sentences))
        return function(*arguments, **keywords)

    return checked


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
    from_step: int | None = None,
    quiet: bool = False,
) -> Result:
    """Train with RL, like `grpohub train`. `settings` is like `--set`: {"batch.prompts": 8}.

    `env` is an environment, a list or a dict of weights for a mix, or a dataset's rows. `rewards`
    takes functions and names, as a list or a dict of weights. `model` may be (model, tokenizer), of
    which a copy is trained. Each callback gets the metrics of each step, and ends the run by
    returning True. With `resume`, `from_step` goes back to that step's checkpoint.
    """
    from grpohub.app.arguments import python_request

    make_request = functools.partial(
        python_request, env, config, rewards, settings, model, steps=steps, epochs=epochs, seed=seed
    )
    return _run("train", make_request, out, resume, from_step, quiet, callbacks)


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
    from_step: int | None = None,
    quiet: bool = False,
) -> Result:
    """Run supervised fine-tuning, like `grpohub sft`."""
    from grpohub.app.arguments import python_request

    table = {"data": data} if data else None
    make_request = functools.partial(
        python_request,
        env,
        config,
        (),
        settings,
        model,
        steps=steps,
        epochs=epochs,
        seed=seed,
        sft=table,
    )
    return _run("sft", make_request, out, resume, from_step, quiet, callbacks)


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
    from grpohub.app.arguments import python_request
    from grpohub.app.log_levels import showing_log
    from grpohub.config.resolve import resolve
    from grpohub.evaluation.standalone import run_evaluation
    from grpohub.model.given_models import saved_for_call

    if solve and model is not None:
        raise UsageError("give a model or solve=True, not both.")
    if url is not None and not isinstance(model, str | Path | None):
        raise UsageError("with `url`, `model` is the endpoint's name for its model, not an object.")
    request = python_request(env, config, rewards, settings, model, seed=seed)
    with showing_log(logging.WARNING), saved_for_call(request) as request:
        return run_evaluation(resolve(request, may_pick=True), solve, url)


def play(env: str | type[Env] | Env, task: Task, replies: Iterable[str]) -> Episode:
    """The scored episode of scripted replies. If they run out first, it stops at "max_turns"."""
    from grpohub.config.request import EnvArgument, RunRequest
    from grpohub.config.resolve import resolve
    from grpohub.rollout.environments import build_rollout_env
    from grpohub.rollout.policies import ScriptedPolicy
    from grpohub.rollout.worker import run_tasks
    from grpohub.types.trajectory import SeededTask

    if not isinstance(task, Task):
        raise UsageError(f"play takes a grpohub.Task, such as env.tasks('eval')[0], not {task!r}.")
    (spec,) = resolve(RunRequest([EnvArgument(env)])).envs
    policy = ScriptedPolicy([replies] if isinstance(replies, str) else replies)
    (group,) = run_tasks(build_rollout_env(spec, spec.env), policy, [SeededTask(task, ("play",))])
    return group.episodes[0]


def _run(
    command: str,
    make_request: Callable[[], RunRequest],
    out: str | Path | None,
    resume: bool,
    from_step: int | None,
    quiet: bool,
    callbacks: Sequence[Callback],
) -> Result:
    from grpohub.app.log_levels import showing_log
    from grpohub.app.progress import PlainProgress, Progress
    from grpohub.app.result import describe_best
    from grpohub.app.run import Run
    from grpohub.app.run_log import RunLog
    from grpohub.backends.ranks import is_worker_rank
    from grpohub.backends.worker_ranks import serve_rank_zero

    if is_worker_rank():
        make_request()
        return serve_rank_zero()
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise UsageError(
            "`callbacks` must be a list of functions that each take a step's metrics, such as "
            f"[lambda metrics: metrics['reward/mean'] > 0.9], not {callbacks!r:.80}."
        )
    folder = None if out is None else Path(out)
    progress = Progress() if quiet else PlainProgress()
    run_log = RunLog()
    with showing_log(logging.WARNING if quiet else logging.INFO), run_log.capturing():
        run = Run(command, make_request(), folder, resume, from_step, run_log)
        result = run.run(progress, callbacks)
    metric = run.config.settings.checkpoint.metric
    if isinstance(progress, PlainProgress) and (best := describe_best(result, metric)):
        progress.say(best)
    return result
