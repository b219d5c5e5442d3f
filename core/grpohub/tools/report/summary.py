"""A run's row in the table at the top of a report."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from grpohub.runs.changes import Change, comparable_from
from grpohub.runs.reading import EVAL, episode_files, read_early_stop, read_rows
from grpohub.tools.report.loading import Run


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

    @property
    def best(self) -> Score:
        """The earliest of the highest scores, as the trainer chooses it."""
        return max(self.scores, key=lambda score: score.reward)

    @property
    def warning(self) -> str:
        """A sentence for a run in which no evaluation beat the model that it started with."""
        if len(self.scores) < 2 or self.best.step != 0:
            return ""
        if all(math.isclose(score.reward, self.best.reward) for score in self.scores):
            return "The held-out reward never changed, so it does not show whether the run learned."
        if self.scores[-1].reward < self.best.reward:
            return "This run only got worse: its best held-out reward is that of step 0."
        return "This run did not improve: no evaluation beat that of step 0."


def summarise(run: Run) -> Summary:
    labels = (key.split(".")[1] for key in run.settings if key.startswith("envs."))
    rewards = _values(run, "eval/reward")
    first = comparable_from(run.resumes, max(rewards, default=0))
    for step in _mostly_unscored_steps(run):
        rewards.pop(step, None)
    scores = [Score(step, reward) for step, reward in rewards.items() if step >= first]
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
    )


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
