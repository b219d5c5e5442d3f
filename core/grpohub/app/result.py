"""What a finished run returns."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from grpohub.evaluation.metrics import Evaluation, Metrics, as_json, from_json
from grpohub.runs import checkpoints
from grpohub.runs.best import describe_metric, find_fall
from grpohub.runs.names import BEST, advise_best
from grpohub.runs.reading import read_metrics
from grpohub.training.checkpointer import Checkpointer


@dataclass(frozen=True)
class Result:
    """A finished run."""

    path: Path
    """The run folder."""
    checkpoint: Path
    """The folder of the final weights."""
    before: Evaluation | None
    after: Evaluation | None
    """The first and the last evaluation, or None when evaluation is off. An evaluation from
    before the run was resumed has no episodes."""
    metrics: list[Metrics] = field(repr=False)
    """The lines of metrics.jsonl."""
    best: Path | None = None
    """The checkpoint with the highest `checkpoint.metric`. None if that was step 0's."""
    best_step: int | None = None
    """The step with the highest `checkpoint.metric`. 0 is the model before training."""
    scored_since: int = 0
    """If a resume altered the held-out reward, as a new `eval.tasks` does, the step that it went
    on from. `before` is then that step's under the new settings, and `best` is none earlier."""


def read_result(run: Path, checkpointer: Checkpointer) -> Result:
    evaluations = checkpointer.evaluations
    return Result(
        path=run,
        checkpoint=checkpoints.latest(run),
        before=evaluations[0] if evaluations else None,
        after=evaluations[-1] if evaluations else None,
        metrics=read_metrics(run),
        best=checkpointer.best_checkpoint,
        best_step=checkpointer.best_step,
        scored_since=checkpointer.state.training.scored_since,
    )


def without_episodes(result: Result) -> Result:
    """For the other ranks. Episodes may hold anything, so they may not be picklable."""
    if result.before is None or result.after is None:
        return result
    before = from_json(as_json(result.before))
    return replace(result, before=before, after=from_json(as_json(result.after)))


def describe_best(result: Result, metric: str) -> str | None:
    """What to know of a run whose final weights are not its best, or whose score was altered."""
    sentences = []
    if result.scored_since:
        sentences.append(
            f"The held-out rewards are compared from step {result.scored_since} on, after which "
            "the settings or the code changed."
        )
    best = f"The best {describe_metric(metric)} was that of step {result.best_step}"
    if result.best_step == 0:
        sentences.append(f"{best}, before training: no later evaluation beat it.")
    if (fall := find_fall(result.path)) is not None:
        sentences += [f"The {fall.describe()}.", advise_best(result.path, fall)]
    elif result.best_step and result.best_step != checkpoints.step_of(result.checkpoint):
        sentences.append(f"{best}, but the last is not shown to be worse.")
    return " ".join(sentences) or None


def name_to_use(result: Result) -> str:
    """The run's name as a model: `RUN:best` if that is clearly better than its final weights."""
    has_fallen = result.best is not None and find_fall(result.path) is not None
    return f"{result.path}:{BEST}" if has_fallen else str(result.path)
