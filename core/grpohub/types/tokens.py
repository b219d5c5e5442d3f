"""An episode as token ids: what rollouts record and the trainer trains on."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from grpohub.types.model_input import ModelInput
from grpohub.types.token_masks import TokenMask


@dataclass(frozen=True)
class Branch:
    """A token sequence exactly as the sampler saw it.

    An episode has one branch, and one more each time its chat template rewrites history.
    """

    input: ModelInput
    trained: list[int]
    """The positions in `ids` that the model sampled and had a choice at. No other gets loss."""
    logprobs: list[float]
    """The sampler's log-probability at each of those positions."""
    masks: Mapping[int, TokenMask] = field(default_factory=dict)
    """The tokens that it could choose from, at those of the positions that a grammar limited."""

    @property
    def ids(self) -> list[int]:
        return self.input.ids


@dataclass(frozen=True)
class Sample:
    """One episode as the training backend gets it: its tokens and its advantage."""

    branches: Sequence[Branch]
    advantage: float
    rank: int = 1
    """The episode's rank in its group by reward, from 1 for the highest."""
    max_sampled_tokens: int = 1
    """The most tokens that the episode could have sampled."""
    token_advantages: Sequence[float] | None = None
    """An advantage for each sampled token, added to `advantage`."""
    start_logprobs: Sequence[float] | None = None
    """The trainer's log-probs before the step's first optimizer step, if later ones need them."""
    ref_logprobs: Sequence[float] | None = None

    @property
    def logprobs(self) -> list[float]:
        return list(itertools.chain.from_iterable(branch.logprobs for branch in self.branches))

    @property
    def sampled_tokens(self) -> int:
        return sum(len(branch.trained) for branch in self.branches)


def with_turn(
    branches: list[Branch],
    prompt: ModelInput,
    reply: list[int],
    logprobs: list[float],
    masks: Sequence[TokenMask] = (),
) -> list[Branch]:
    """Add a turn, to the last branch if the prompt continues it and as a new branch if not."""
    whole = prompt.extended(reply)
    trained = list(range(len(prompt), len(whole)))
    choices = {len(prompt) + n: mask for n, mask in enumerate(masks) if not mask.is_forced}
    if masks:
        trained = list(choices)
        logprobs = [logprobs[position - len(prompt)] for position in trained]
    if branches and prompt.starts_with(branches[-1].input):
        last = branches[-1]
        choices = {**last.masks, **choices}
        longer = Branch(whole, last.trained + trained, last.logprobs + logprobs, choices)
        return [*branches[:-1], longer]
    return [*branches, Branch(whole, trained, logprobs, choices)]
