"""A run's row in the table at the top of a report."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from grpohub.config.schema import HELD_OUT_REWARD
from grpohub.evaluation.best_metric import is_altered
from grpohub.runs import score_gaps
from grpohub.runs.best import describe_metric
from grpohub.runs.changes import Change, comparable_from
from grpohub.runs.reading import EVAL, episode_files, read_early_stop, read_rows
from grpohub.tools.report.loading import Run
from grpohub.tools.report.verdict import Verdict, judge


class Score(NamedTuple):
    """The held-out reward at one step."""

    step: int
    reward: float


@dataclass(frozen=True)
class Summary:
    name: str
    command: str
    envs: str
    model: str
    progress: str
    minutes: float
    scores: list[Score]
    """The last held-out reward, and the earlier ones that were measured in the same way."""
    has_earlier_scores: bool
    resumes: list[str]
    metric: str
    """What `checkpoint.metric` is, in words."""
    ranked: list[score_gaps.Score]
    """That metric's values at the evaluations among which the trainer chooses the best."""
    verdict: Verdict | None

    @property
    def best(self) -> score_gaps.Score:
        """The earliest of the highest scores, as the trainer chooses it."""
        return max(self.ranked, key=lambda score: score.value)

    @property
    def warning(self) -> str:
        if self.verdict == "constant":
            return f"The {self.metric} never changed, so it does not show whether the run learned."
        if self.verdict == "worse":
            return f"This run only got worse: its {self.metric} is clearly below that of step 0."
        return ""

    @property
    def remarks(self) -> list[str]:
        remarks = []
        if self.has_earlier_scores:
            first = self.scores[0].step
            remarks.append(f"From step {first} on. Earlier evaluations had other settings.")
        if self.verdict == "unclear":
            remarks.append(f"The change in {self.metric} since step 0 is within the noise.")
        if not self.ranked:
            return remarks
        best = f"{self.figure(self.best.value)}, at step {self.best.step}"
        last = self.figure(self.ranked[-1].value)
        if self.metric != describe_metric(HELD_OUT_REWARD):
            remarks.append(f"The best {self.metric} is {best}. The last is {last}.")
        elif self.best.step != 0 and self.figure(self.best.value) != last:
            remarks.append(f"The best is {best}.")
        return remarks

    def figure(self, value: float) -> str:
        """It has three decimals, or as many as it takes to show that the run got worse."""
        decimals = 3
        if self.verdict == "worse":
            fall = self.ranked[0].value - self.ranked[-1].value
            decimals = max(decimals, math.ceil(-math.log10(fall)))
        return f"{value:.{decimals}f}"


def summarise(run: Run) -> Summary:
    labels = (key.split(".")[1] for key in run.settings if key.startswith("envs."))
    rewards = _values(run, HELD_OUT_REWARD)
    first = comparable_from(run.resumes, max(rewards, default=0))
    for step in _mostly_unscored_steps(run):
        rewards.pop(step, None)
    scores = [Score(step, reward) for step, reward in rewards.items() if step >= first]
    metric = str(run.settings.get("checkpoint.metric", HELD_OUT_REWARD))
    ranked = _ranked(run, metric, [score.step for score in scores])
    tasks = run.settings.get("eval.tasks")
    return Summary(
        name=run.name,
        command=run.about.command,
        envs=", ".join(dict.fromkeys(labels)) or _short_name(run.settings.get("environment", "")),
        model=_short_name(run.settings.get("model", "")),
        progress=_progress(run),
        minutes=sum(_values(run, "time/step").values()) / 60,
        scores=scores,
        has_earlier_scores=len(scores) < len(rewards),
        resumes=[_describe(resume) for resume in run.resumes if resume.settings or resume.inputs],
        metric=describe_metric(metric),
        ranked=ranked,
        verdict=judge(run.path, metric, ranked, tasks if isinstance(tasks, int) else None),
    )


def _ranked(run: Run, metric: str, steps: list[int]) -> list[score_gaps.Score]:
    """The metric at these steps, since the last resume that chose it or altered it."""
    first = 0
    for resume in run.resumes:
        if is_altered(metric, resume) and resume.scored_from <= max(steps, default=0):
            first = resume.scored_from
        elif "checkpoint.metric" in resume.settings:
            first = max(first, resume.step)
    values = _values(run, metric)
    key = score_gaps.stderr_key(metric)
    errors = _values(run, key) if key else {}
    counted = (step for step in steps if step >= first and step in values)
    return [score_gaps.Score(step, values[step], errors.get(step)) for step in counted]


def _mostly_unscored_steps(run: Run) -> list[int]:
    """The evaluations that the trainer left out, as most of an environment's episodes failed."""
    files = episode_files(run.path, EVAL)
    steps = []
    for step, count in _values(run, "eval/unscored").items():
        if not count or step not in files:
            continue
        scored = Counter[str]()
        unscored = Counter[str]()
        for episode in read_rows(files[step], "group"):
            counter = unscored if episode.get("reward") is None else scored
            counter[str(episode.get("env"))] += 1
        if any(unscored[env] > scored[env] for env in unscored):
            steps.append(step)
    return steps


def _describe(resume: Change) -> str:
    def text(value: Any) -> str:
        return "not set" if value is None else str(value)[:80]

    changes = [
        f"{key} {text(value.old)} → {text(value.new)}" for key, value in resume.settings.items()
    ]
    changes += [changed.describe(key) for key, changed in resume.inputs.items()]
    return f"After step {resume.step}: {', '.join(changes)}."


def _progress(run: Run) -> str:
    done = max((row["step"] for row in run.rows), default=0)
    planned = run.settings.get("steps")
    if not isinstance(planned, int) or done >= planned:
        return f"{done:,}"
    stop = read_early_stop(run.path)
    state = "unfinished" if stop is None else f"ended by {stop.cause}"
    return f"{done:,} of {planned:,}, {state}"


def _values(run: Run, key: str) -> dict[int, float]:
    """A metric by step, where it is a finite number."""
    return {
        row["step"]: row[key]
        for row in run.rows
        if isinstance(row.get(key), int | float) and math.isfinite(row[key])
    }


def _short_name(name: Any) -> str:
    path = Path(str(name))
    return "/".join(path.parts[-3:]) if path.is_absolute() else str(name)
