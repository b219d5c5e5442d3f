"""A supervised step, on episodes that `solve` plays or on conversations from a file."""

from collections.abc import Mapping
from typing import Any

from grpohub.api.errors import RunError, UsageError
from grpohub.api.parts import LossBatch
from grpohub.api.tokens import Branch, Sample
from grpohub.rollout.demonstrations import Conversations, Demonstrator
from grpohub.rollout.playing import solver
from grpohub.rollout.tasks import Shuffle
from grpohub.runs.folder import RunFolder
from grpohub.training.curriculum import Curriculum
from grpohub.training.measures import Metrics
from grpohub.training.parts import build_arena
from grpohub.training.setup import Setup


class Imitation:
    filled: Mapping[str, Any] = {}
    own: Mapping[str, Mapping[str, Any]] = {}

    def __init__(self, curriculum: Curriculum) -> None:
        self._plan = plan = curriculum.trained[0].plan
        path = plan.settings.sft.data
        if path and len(curriculum.trained) > 1:
            raise UsageError(
                "sft.data takes its tools and system message from one environment; give the "
                "others weight 0, which only evaluates them."
            )
        self._file = Conversations(path.expanduser()) if path else None
        if self._file:
            self._lines = Shuffle(len(self._file), plan.settings.seed, "sft")
        else:  # an environment without `solve` is refused before the model loads
            for course in curriculum.trained:
                build_arena(course.plan, scored=False).play([course.order.draw(0)], 1, solver)

    def prepare(self, setup: Setup) -> None:
        from grpohub.algorithm.objective import Objective, per_token

        self._setup, actor = setup, setup.actor
        setup.trainee.aim(Objective(per_token(_surprise)), 1.0)
        self._players = {
            course: Demonstrator(actor.chat, *actor.limits(course.plan.settings))
            for course in setup.curriculum.trained
        }

    def step(self, step: int, folder: RunFolder) -> Metrics:
        actor, settings = self._setup.actor, self._plan.settings
        actor.rest()
        if self._file:
            count, tools = settings.batch.prompts, getattr(self._plan.env, "tool_schemas", ())
            context = (actor.chat, actor.limits(settings)[1], settings.chat.system, tools)
            lines = (self._lines[n] for n in range((step - 1) * count, step * count))
            examples = [self._file.branches(n, *context) for n in lines]
        else:
            examples = self._solved(step, folder)
        # One group, so that all examples share their system prompt.
        metrics = self._setup.trainee.backward([[Sample(branches, 1.0) for branches in examples]])
        del metrics["staleness/kl"]  # nothing was sampled
        return metrics | self._setup.update(step)

    def _solved(self, step: int, folder: RunFolder) -> list[list[Branch]]:
        curriculum, groups = self._setup.curriculum, []
        for course, draws in curriculum.draw(self._plan.settings.batch.prompts):
            groups += course.arena.play(draws, 1, self._players[course])
            curriculum.settle(course, draws)
        folder.add_episodes(step, [(g.env, g.episodes) for g in groups], [[None]] * len(groups))
        whole = [
            g for g in groups if g.branches[0] and g.episodes[0].stop not in ("error", "timeout")
        ]
        if not whole:
            cause = groups[0].episodes[0].error or "its replies do not fit rollout.max_context"
            raise RunError(f"`solve` played no episode to learn from: {cause}")
        return [group.branches[0] for group in whole]


def _surprise(batch: LossBatch) -> Any:
    """The negative log-likelihood of the assistant's tokens."""
    return -batch.logprobs, {}
