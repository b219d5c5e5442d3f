"""A run's whole per-token loss: the chosen one, with the terms that go with any of them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from grpohub.algorithm.diagnostics import k3
from grpohub.api.parts import LossBatch
from grpohub.errors import RunError, describe

Loss = Callable[[LossBatch], Any]
LossFunction = TypeVar("LossFunction", bound=Callable[..., Any])
Correction = Callable[[Tensor], Tensor]
"""Maps the importance ratio k (trainer at the step's start / sampler) to a token's weight."""

_PER_TOKEN = "__grpohub_per_token__"


def tis(k: Tensor, low: float, high: float) -> Tensor:
    """Truncated importance sampling: min(k, high)."""
    return k.clamp(max=high)


def icepop(k: Tensor, low: float, high: float) -> Tensor:
    """k inside [low, high], and 0 outside."""
    return torch.where((low <= k) & (k <= high), k, 0.0)


CORRECTIONS = {"tis": tis, "icepop": icepop}


def per_token(loss: LossFunction) -> LossFunction:
    """Mark a loss whose value and metrics at a token depend on no other token."""
    vars(loss)[_PER_TOKEN] = True
    return loss


@dataclass(frozen=True)
class Objective:
    """weight(k) x loss + kl_weight x k3 - entropy_bonus x entropy, each only if it is on."""

    loss: Loss
    correction: Correction | None = None
    kl_weight: float = 0.0
    entropy_bonus: float = 0.0

    @property
    def is_per_token(self) -> bool:
        function = self.loss.func if isinstance(self.loss, functools.partial) else self.loss
        # `functools.wraps` copies the mark to a wrapper, which may well mix tokens.
        return hasattr(function, _PER_TOKEN) and not hasattr(function, "__wrapped__")

    def as_seen(self, batch: LossBatch) -> LossBatch:
        """The batch as the loss sees it. Without a correction, `old_logprobs` are the sampler's."""
        return batch if self.correction else replace(batch, old_logprobs=batch.sampler_logprobs)

    def __call__(self, batch: LossBatch) -> tuple[Tensor, dict[str, Tensor | float]]:
        losses, metrics = _checked(self.loss, self.as_seen(batch))
        if self.correction is not None:
            k = (batch.old_logprobs - batch.sampler_logprobs).exp()
            weight = self.correction(k)
            losses = losses * weight
            metrics["corrected"] = (weight != k).float()
        if self.kl_weight:
            assert batch.ref_logprobs is not None
            kl = k3(batch.ref_logprobs - batch.logprobs)
            losses = losses + self.kl_weight * kl
            metrics["kl"] = kl
        if self.entropy_bonus:
            losses = losses - self.entropy_bonus * batch.entropy
        return losses, metrics


def _checked(loss: Loss, batch: LossBatch) -> tuple[Tensor, dict[str, Tensor | float]]:
    try:
        result = loss(batch)
    except Exception as error:
        raise RunError(f"the loss failed: {describe(error)}") from error
    match result:
        case (Tensor() as losses, Mapping() as metrics) if (
            losses.shape == batch.mask.shape
            and losses.requires_grad
            and all(_is_metric(value, batch) for value in metrics.values())
        ):
            return losses, dict(metrics)
    raise RunError(
        "a loss must return (losses, metrics): a tensor of shape [episodes, tokens] that depends "
        "on batch.logprobs, and a dict of numbers or of such tensors. The trainer averages them."
    )


def _is_metric(value: Any, batch: LossBatch) -> bool:
    if isinstance(value, Tensor):
        return value.shape in ((), batch.mask.shape, (len(batch.mask), 1))
    return isinstance(value, int | float)
