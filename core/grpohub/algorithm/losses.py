"""Losses: per-token values that the trainer averages over the whole step."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from grpohub.algorithm.objective import per_token
from grpohub.api.parts import LossBatch, loss

Losses = tuple[Tensor, dict[str, Tensor]]


@loss
@per_token
def ppo(batch: LossBatch, low: NonNegativeFloat = 0.2, high: NonNegativeFloat = 0.2) -> Losses:
    """-min(pA, clip(p, 1 - low, 1 + high) A), where p is the policy ratio. arXiv 1707.06347."""
    return _clipped(_ratio(batch.logprobs - batch.old_logprobs), batch.advantages, low, high)


@loss
def gspo(batch: LossBatch, low: NonNegativeFloat = 3e-4, high: NonNegativeFloat = 4e-4) -> Losses:
    """`ppo` on exp(mean log p) of the whole episode. GSPO, arXiv 2507.18071."""
    log_p = torch.where(batch.mask.bool(), batch.logprobs - batch.old_logprobs, 0.0)
    mean = log_p.sum(-1, keepdim=True) / batch.mask.sum(-1, keepdim=True).clamp(min=1)
    # The episode's value with each token's own gradient. Summed, that is the gradient of the
    # episode's ratio, and it stays right where a teacher gives each token its own advantage.
    ratio = _ratio(mean.detach() + (log_p - log_p.detach()))
    return _clipped(ratio, batch.advantages, low, high)


@loss
@per_token
def cispo(batch: LossBatch, cap: PositiveFloat = 5.0) -> Losses:
    """-stopgrad(min(p, cap)) A log pi: no token loses its gradient. CISPO, arXiv 2506.13585."""
    ratio = _ratio(batch.logprobs - batch.old_logprobs).detach()
    losses = -ratio.clamp(max=cap) * batch.advantages * batch.logprobs
    return losses, {"capped": (ratio > cap).float()}


def _ratio(log_ratio: Tensor) -> Tensor:
    # An infinite ratio would make the gradient NaN even where the clip removes it.
    return log_ratio.clamp(max=20).exp()


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Losses:
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(unclipped, clipped), {"clipped": (clipped < unclipped).float()}
