"""The decorators for rewards, tools, advantages and losses, with `Reward` and `LossBatch`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Part = TypeVar("Part", bound=Callable[..., Any])
_MARK = "__grpohub_part__"


def reward(part: Part) -> Part:
    """Mark `f(episode, **options) -> float | None`, or a class built once with the options.

    None means "could not be scored". Give a bad reply a low score instead.
    """
    return _mark(part, "reward")


def group_reward(part: Part) -> Part:
    """Mark `f(episodes, **options) -> list[float | None]`, which sees one task's whole group."""
    return _mark(part, "group_reward")


def advantage(part: Part) -> Part:
    """Mark `f(rewards, **options)`, which maps a group's scored rewards to one advantage each.

    It may also name `episodes`, and `state`: a JSON dict that lasts for the run. In place of an
    episode's advantage, it may return one for each of that episode's turns.
    """
    return _mark(part, "advantage")


def loss(part: Part) -> Part:
    """Mark `f(batch, **options)`, which returns per-token losses and a dict of metrics."""
    return _mark(part, "loss")


def tool(method: Part) -> Part:
    """Mark a method of a `ToolEnv`. Its type hints and docstring describe it to the model."""
    return _mark(method, "tool")


def _mark(part: Part, mark: str) -> Part:
    setattr(part, _MARK, mark)
    return part


def attribute_of(part: object, name: str) -> Any:
    """A part's attribute, or None. A `functools.partial` has those of its function."""
    while isinstance(part, functools.partial) and not hasattr(part, name):
        part = part.func
    return getattr(part, name, None)


def mark_of(part: object) -> str | None:
    """The name of the decorator that marked this part, if any."""
    mark = attribute_of(part, _MARK)
    return mark if isinstance(mark, str) else None


class Reward:
    """A value for `Env.rewards`: a reward by name or as a callable, with its weight and options."""

    def __init__(
        self, name_or_callable: str | Callable[..., Any], /, weight: float = 1.0, **options: Any
    ) -> None:
        self.source = name_or_callable
        self.weight = weight
        self.options = options

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        return f"Reward({self.source!r}, weight={self.weight!r}{options})"


@dataclass(frozen=True)
class LossBatch:
    """What a loss sees. Every tensor is [episodes, tokens], and holds whole episodes."""

    logprobs: Tensor
    """The current policy's log-probs, at the sampling temperature. Carries the gradient."""
    old_logprobs: Tensor
    """The denominator of the policy ratio: the sampler's log-probs or, with a mismatch
    correction, the trainer's at the start of the step."""
    sampler_logprobs: Tensor
    advantages: Tensor
    mask: Tensor
    """1.0 on sampled tokens and 0.0 on padding."""
    entropy: Tensor
    """The entropy of the full distribution at each token. Carries a gradient too."""
    ref_logprobs: Tensor | None = None
    """The reference model's log-probs. None unless `kl.weight` is above 0."""
