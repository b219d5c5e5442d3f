"""A step of SFT, on episodes of the environment's `solve` or on conversations from a file."""

import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import PIL.Image

from grpohub.api.parts import LossBatch
from grpohub.backends.protocol import LossConfig, TrainingBackend
from grpohub.chat.protocol import Chat
from grpohub.chat.token_history import TokenHistory
from grpohub.errors import RunError
from grpohub.rollout.conversations import Conversations
from grpohub.rollout.scheduler import RolloutScheduler
from grpohub.rollout.tasks import Shuffle
from grpohub.runs.folder import RunFolder
from grpohub.training.loop import Step
from grpohub.training.weight_sync import WeightSync
from grpohub.types.content import ImagePart
from grpohub.types.images import MAX_IMAGE_PIXELS, Image
from grpohub.types.messages import Message
from grpohub.types.tokens import Branch, Sample


class Examples(Protocol):
    """Where a step's examples come from."""

    def batch(self, step: Step, folder: RunFolder) -> list[list[Branch]]:
        """The tokens of each of this step's examples."""


@dataclass
class Sft:
    examples: Examples
    backend: TrainingBackend
    loss: LossConfig
    weight_sync: WeightSync

    def train_step(self, step: Step, folder: RunFolder) -> None:
        self.weight_sync.release_sampler_memory()
        examples = self.examples.batch(step, folder)
        # All examples form one group, so that their system prompt is computed once.
        group = [Sample(branches, advantage=1.0) for branches in examples]
        metrics = self.backend.forward_backward([group], self.loss)
        # Nothing was sampled, so there is no sampler to compare with.
        del metrics["staleness/kl"]
        step.begin_update()
        metrics |= self.backend.optim_step(step.progress)
        self.weight_sync.record_version()
        step.commit(metrics)


def negative_log_likelihood(batch: LossBatch) -> Any:
    return -batch.logprobs, {}


@dataclass
class SolvedExamples:
    """Episodes of `solve`, from a scheduler whose policies record demonstrations."""

    rollouts: RolloutScheduler

    def batch(self, step: Step, folder: RunFolder) -> list[list[Branch]]:
        groups = self.rollouts.next_batch(step.number)
        no_advantages: list[list[dict[str, Any]]] = [[{}] for _ in groups]
        folder.add_episodes(step.number, [(g.env, g.episodes) for g in groups], no_advantages)
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        examples = [
            trajectory.branches
            for trajectory in trajectories
            if trajectory.branches and trajectory.episode.stop not in ("error", "timeout")
        ]
        if not examples:
            cause = trajectories[0].episode.error or "its replies do not fit rollout.max_context"
            raise RunError(f"`solve` gave no episode to learn from: {cause}")
        return examples


@dataclass
class FileExamples:
    """Conversations from a file. `system` and `tools` are the environment's."""

    conversations: Conversations
    order: Shuffle
    batch_size: int
    chat: Chat
    max_context: int
    system: str | None
    tools: Sequence[Any]

    def batch(self, step: Step, folder: RunFolder) -> list[list[Branch]]:
        numbers = range(step.examples_before, step.examples_before + self.batch_size)
        return [self._branches(self.order[number]) for number in numbers]

    def check_lengths(self, count: int) -> None:
        """Refuse now what would not fit the context among the run's first `count` examples.

        Pictures are decoded only for an example that is near the limit, and for the first that has
        any, which shows whether the model can see.
        """
        shared = len(json.dumps([self.system, list(self.tools)]))
        numbers = range(min(count, len(self.conversations)))
        needs_check = bytearray(len(self.conversations))
        for number in numbers:
            needs_check[self.order[number]] = True
        # Most are cleared in the order of the file, which is far quicker to read from the disk.
        for index in itertools.compress(itertools.count(), needs_check):
            may_not_fit = 2 * (self.conversations.size(index) + shared) > self.max_context
            needs_check[index] = may_not_fit or self.conversations.has_images(index)

        def indices() -> Iterator[int]:
            return filter(needs_check.__getitem__, map(self.order.__getitem__, numbers))

        if (first := next(filter(self.conversations.has_images, indices()), None)) is not None:
            self._branches(first)
        tokens_of_square = functools.cache(self._tokens_of_square)
        for index in indices():
            sides = map(_side_of_larger_square, self.conversations.pixels(index))
            room = self.max_context - sum(map(tokens_of_square, sides))
            # A token has at least one byte, and half of the room is left for the template's.
            if 2 * (self.conversations.size(index) + shared) > room:
                text = self._branches(index, with_images=False)
                if any(len(branch.input) > room for branch in text):
                    self._branches(index)

    def _tokens_of_square(self, side: int) -> int:
        blank = Image.of(PIL.Image.new("RGB", (side, side)))
        return len(TokenHistory(self.chat, ()).prompt([Message("user", (ImagePart(blank),))]))

    def _branches(self, index: int, with_images: bool = True) -> list[Branch]:
        return self.conversations.branches(
            index, self.chat, self.max_context, self.system, self.tools, with_images
        )


def _side_of_larger_square(pixels: int) -> int:
    """The side of a square that takes at least the tokens of a picture with so many pixels.

    The sides are few, because the processor has to run once for each.
    """
    return min((math.isqrt(pixels) // 128 + 2) * 128, math.isqrt(MAX_IMAGE_PIXELS))
