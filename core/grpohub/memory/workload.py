"""How long a step's episodes are, and how they fill the trainer's micro-batches."""

import math
from dataclasses import dataclass

from grpohub.backends.local.learning import batches
from grpohub.backends.local.settings import token_budget
from grpohub.config.schema import Settings
from grpohub.memory.lengths import Lengths
from grpohub.memory.model_shape import ModelShape


@dataclass(frozen=True)
class MicroBatch:
    """The largest micro-batch of a step: its distinct tokens, and the groups that they are of."""

    tokens: int
    on_tree: bool
    prompt: int
    episode: int
    group_size: int


@dataclass(frozen=True)
class Workload:
    """A step in which each episode takes all its turns, and each reply all its tokens."""

    prompt: int
    episode: int
    turns: int
    episodes: int
    micro_batch: MicroBatch

    @property
    def continuation(self) -> int:
        """The tokens of an episode that its group does not share."""
        return self.episode - self.prompt


def workload_of(settings: Settings, lengths: Lengths, model: ModelShape, on_cpu: bool) -> Workload:
    turns = 1 if lengths.ends_at_once else settings.rollout.max_turns or 1
    sampled = turns * settings.sampling.max_tokens
    episode = lengths.prompt + sampled + (turns - 1) * lengths.observation
    episode = max(2, min(episode, settings.rollout.max_context or model.context_length or episode))
    prompt = min(lengths.prompt, episode - 1)
    on_tree = model.has_tree and settings.learner.prefix_tree
    tokens = _micro_batch_tokens(settings, prompt, episode, on_tree, on_cpu)
    group_size = settings.batch.group_size
    micro_batch = MicroBatch(tokens, on_tree, prompt, episode, group_size)
    return Workload(prompt, episode, turns, settings.batch.prompts * group_size, micro_batch)


def _micro_batch_tokens(
    settings: Settings, prompt: int, episode: int, on_tree: bool, on_cpu: bool
) -> int:
    """An upper bound under the rules of `batches`, which shorter episodes may reach too."""
    budget = token_budget(settings.learner, on_cpu)
    groups = math.ceil(settings.batch.prompts / settings.algorithm.minibatches)
    group_size = settings.batch.group_size
    if not on_tree:
        return max(episode, min(budget, groups * group_size * episode))
    group = prompt + group_size * (episode - prompt)
    limit = batches.OVERSIZE_ALLOWANCE * episode if episode > budget else budget
    share = batches.PACKING_SHARE_ON_CPU if on_cpu else batches.PACKING_SHARE_ON_GPU
    return int(max(min(group, limit), min(groups * group, share * budget)))
