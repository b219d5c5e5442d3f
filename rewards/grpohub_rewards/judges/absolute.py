"""The judge that scores each episode alone."""

from dataclasses import dataclass

from pydantic import FiniteFloat

import grpohub as gh
from grpohub_rewards.judges.base import BaseJudge
from grpohub_rewards.judges.prompts import joined
from grpohub_rewards.judges.verdicts import Rejected, check_verdicts

YES_OR_NO = {"Yes": 1.0, "No": 0.0}
ONE_TO_FIVE = {str(grade): (grade - 1) / 4 for grade in range(1, 6)}


@gh.reward
@dataclass(kw_only=True, eq=False)
class Judge(BaseJudge):
    """A model's verdict on the episode, or on the attached picture `image`.

    The score is the mean of the `verdicts`' scores, weighted by their probabilities. A Yes to the
    question `veto` gives the lowest score, whatever the verdict.
    """

    verdicts: dict[str, FiniteFloat] | None = None
    veto: str = ""

    def __post_init__(self) -> None:
        graded = bool(self.rubric and not self.question)
        self._scores = self.verdicts or (ONE_TO_FIVE if graded else YES_OR_NO)
        check_verdicts(self._scores)
        if not self.question:
            subject = "image" if self.image else "reply"
            self.question = f"Does the {subject} do what the task asks?"
            if graded:
                self.question = f"What grade does the {subject} earn by this rubric?"
            if self.image:
                self.question = "The task: {prompt}\n" + self.question
        self._connect(list(self._scores), list(YES_OR_NO) if self.veto else ())

    def __call__(self, episode: gh.Episode) -> float | None:
        task = self._task([episode])
        lowest = min(self._scores.values())
        instruction = self._instruction(self.question, task, names := list(self._scores))
        if (candidate := self._candidate(episode, task)) is None:
            return lowest
        try:
            if self.veto:
                question = joined(*task.filled(self.veto), " Answer Yes or No.")
                veto = self._ask(task, {"": candidate}, question, list(YES_OR_NO))
                if veto is None or veto["Yes"] > 0.5:
                    return None if veto is None else lowest
            probs = self._ask(task, {"": candidate}, instruction, names)
        except Rejected:
            return lowest
        return None if probs is None else sum(p * self._scores[v] for v, p in probs.items())
