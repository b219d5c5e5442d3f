"""A supervised step, on episodes that `solve` plays or on conversations from a file."""

from typing import Any

from grpohub.api.errors import RunError
from grpohub.api.parts import LossBatch
from grpohub.api.tokens import Branch, Sample
from grpohub.rollout.demonstrations import Conversations, Demonstrator
from grpohub.rollout.playing import solver
from grpohub.rollout.tasks import Shuffle
from grpohub.runs.folder import RunFolder
from grpohub.settings.plan import Plan
from grpohub.training.measures import Metrics
from grpohub.training.parts import build_arena, training_order
from grpohub.training.setup import Setup


class Imitation:
    command = "sft"
    temperature = 1.0
    filled: dict[str, Any] = {}

    def __init__(self, plan: Plan) -> None:
        self.order, path = training_order(plan), plan.settings.sft.data
        self._file = Conversations(path.expanduser()) if path else None
        self._tools = getattr(plan.env, "tool_schemas", ())
        self._player: Demonstrator | None = None
        if self._file:
            self._lines = Shuffle(len(self._file), plan.settings.seed, "sft")
        else:  # an environment without `solve` is refused before the model loads
            build_arena(plan, scored=False).play(self.order.batch(1, 1), 1, solver)

    @staticmethod
    def loss(batch: LossBatch) -> Any:
        """The negative log-likelihood of the assistant's tokens."""
        return -batch.logprobs, {}

    def backward(self, setup: Setup, step: int, folder: RunFolder) -> Metrics:
        setup.actor.sampler.release()
        count, chat, system = (
            setup.settings.batch.prompts,
            setup.actor.chat,
            setup.settings.chat.system,
        )
        if self._file:
            lines = (self._lines[n] for n in range((step - 1) * count, step * count))
            limit = setup.actor.limits[1]
            examples = [self._file.branches(n, chat, limit, system, self._tools) for n in lines]
        else:
            examples = self._solved(setup, step, folder)
        # One group, so that all examples share their system prompt.
        metrics = setup.learner.backward([[Sample(branches, 1.0) for branches in examples]])
        del metrics["staleness/kl"]  # nothing was sampled
        return metrics

    def _solved(self, setup: Setup, step: int, folder: RunFolder) -> list[list[Branch]]:
        self._player = self._player or Demonstrator(setup.actor.chat, *setup.actor.limits)
        groups = setup.arena.play(
            self.order.batch(step, setup.settings.batch.prompts), 1, self._player
        )
        folder.add_episodes(step, setup.label, [g.episodes for g in groups], [[None]] * len(groups))
        whole = [
            g for g in groups if g.branches[0] and g.episodes[0].stop not in ("error", "timeout")
        ]
        if not whole:
            cause = groups[0].episodes[0].error or "its replies do not fit rollout.max_context"
            raise RunError(f"`solve` played no episode to learn from: {cause}")
        return [group.branches[0] for group in whole]
