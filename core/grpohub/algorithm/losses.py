"""Losses: per-token values that the learner averages over the whole step."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from grpohub.api.parts import LossBatch, loss


@loss
def ppo(
    batch: LossBatch, low: NonNegativeFloat = 0.2, high: NonNegativeFloat = 0.2
) -> tuple[Tensor, dict[str, Tensor]]:
    """-min(pA, clip(p, 1 - low, 1 + high) A), where p is the policy ratio. arXiv 1707.06347."""
    ratio = (batch.logprobs - batch.old_logprobs).exp()
    free = ratio * batch.advantages
    clipped = ratio.clamp(1 - low, 1 + high) * batch.advantages
    return -torch.minimum(free, clipped), {"clipped": (clipped < free).float()}
