"""The output head in chunks, so that the logits of only one chunk exist at a time."""

from typing import Any

import torch
from torch import Tensor

from grpohub.policy.network import Network

ROWS = {"cpu": 96}
ROWS_ON_GPU = 1024


def score(
    network: Network, states: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each target's log-prob and each position's entropy, from `states` [positions, width]."""
    learning = torch.is_grad_enabled()
    if learning and not states.requires_grad:  # only the head trains, and `backward` must run
        states = states.detach().requires_grad_()
    return _Score.apply(states, targets, network, temperature, learning and not network.head_trains)


class _Score(torch.autograd.Function):
    """A log-prob depends on its own state alone.

    So under a frozen head its gradient is one vector, found while the logits are at hand. Only a
    head that trains, or a loss that uses the entropy, makes the backward pass compute them again.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, targets: Tensor, network: Network, temperature: float, keep: bool
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropies, slopes = [], [], []
        for rows in _chunks(states):
            chunk, target = states[rows].detach().requires_grad_(keep), targets[rows, None]
            with torch.set_grad_enabled(keep):
                logits = network.logits(chunk)
            log_p, p = _distribution(logits, temperature)
            logprobs.append(log_p.gather(1, target)[:, 0])
            entropies.append(-log_p.mul_(p).sum(-1))
            if keep:
                (slope,) = torch.autograd.grad(logits, chunk, _minus_target(p, target))
                slopes.append(slope / -temperature)
            del logits, log_p, p
        entropy = torch.cat(entropies)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, targets, entropy, torch.cat(slopes) if keep else None)
        ctx.network, ctx.temperature = network, temperature
        return torch.cat(logprobs), entropy

    @staticmethod
    def backward(ctx: Any, by_logprob: Tensor | None, by_entropy: Tensor | None) -> Any:
        states, targets, entropy, slopes = ctx.saved_tensors
        by_logprob = torch.zeros_like(entropy) if by_logprob is None else by_logprob
        if slopes is not None and by_entropy is None:
            return by_logprob[:, None] * slopes, None, None, None, None
        by_state = []
        for rows in _chunks(states):
            chunk = states[rows].detach().requires_grad_()
            with torch.enable_grad():
                logits = ctx.network.logits(chunk)
            log_p, p = _distribution(logits, ctx.temperature)
            # d entropy / d logits = -p (log p + entropy), and d log-prob / d logits = target - p.
            spread = None if by_entropy is None else log_p.add_(entropy[rows, None]).mul_(p)
            by_logit = _minus_target(p, targets[rows, None]).mul_(by_logprob[rows, None])
            if spread is not None and by_entropy is not None:
                by_logit.addcmul_(spread, by_entropy[rows, None])
            logits.backward(by_logit.div_(-ctx.temperature))
            by_state.append(chunk.grad)
        return torch.cat(by_state), None, None, None, None


def _chunks(states: Tensor) -> list[slice]:
    size = ROWS.get(states.device.type, ROWS_ON_GPU)
    return [slice(start, start + size) for start in range(0, len(states), size)]


def _distribution(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """log p, floored so that a banned token's p log p is 0, and p."""
    scaled = logits.detach() if temperature == 1 else logits.detach() / temperature
    log_p = scaled.log_softmax(-1).clamp_(min=-1e4)
    return log_p, log_p.exp()


def _minus_target(p: Tensor, target: Tensor) -> Tensor:
    return p.scatter_(1, target, p.gather(1, target) - 1)
