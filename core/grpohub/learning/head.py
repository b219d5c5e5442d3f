"""The output head in chunks, so that the logits of only one chunk exist at a time."""

from typing import Any

import torch
from torch import Tensor

from grpohub.policy import products
from grpohub.policy.network import Network

ROWS = {"cpu": 96}
ROWS_ON_GPU = 1024
TILE = (512, 1024)
"""Positions by words, of logits that stay in a CPU's cache."""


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
        on_cpu_in_float32 = states.is_cpu and network.placement.dtype == torch.float32
        if network.kernels.log_softmax is not None:
            scores, chunks = _by_fused_kernel, _chunks(states)
        elif network.plain_head and on_cpu_in_float32:
            scores, chunks = _by_tiles, _chunks(states, TILE[0])
        else:
            scores, chunks = _by_whole_rows, _chunks(states)
        logprobs, entropies, slopes = zip(
            *(scores(network, states[rows], targets[rows], temperature, keep) for rows in chunks),
            strict=True,
        )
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


def _by_whole_rows(
    network: Network, states: Tensor, targets: Tensor, temperature: float, keep: bool
) -> tuple[Tensor, Tensor, Any]:
    """Log-probs, entropies and, if they are to be kept, the log-probs' gradients."""
    states, target, slope = states.detach().requires_grad_(keep), targets[:, None], None
    with torch.set_grad_enabled(keep):
        logits = network.logits(states)
    log_p, p = _distribution(logits, temperature)
    logprobs, entropy = log_p.gather(1, target)[:, 0], -log_p.mul_(p).sum(-1)
    if keep:
        slope = torch.autograd.grad(logits, states, _minus_target(p, target))[0] / -temperature
    return logprobs, entropy, slope


def _by_fused_kernel(
    network: Network, states: Tensor, targets: Tensor, temperature: float, keep: bool
) -> tuple[Tensor, Tensor, Any]:
    """The same for a head that is one matmul, without any float32 copy of the logits."""
    assert network.kernels.log_softmax is not None
    dtype = network.placement.dtype
    weight = network.model.get_output_embeddings().weight.to(dtype)
    logits = states.to(dtype) @ weight.T
    # As a tensor, a new temperature does not make the kernel compile again.
    divisor = torch.full((), temperature, device=states.device)
    logprobs, entropy, by_logit = network.kernels.log_softmax(logits, targets, divisor)
    return logprobs, entropy, (by_logit @ weight).float() / temperature if keep else None


def _by_tiles(
    network: Network, states: Tensor, targets: Tensor, temperature: float, keep: bool
) -> tuple[Tensor, Tensor, Any]:
    """The same by a running softmax over the vocabulary, which reads the weight only once.

    A log-prob's gradient is its target's row of the weight, less the mean row under the policy.
    """
    weight, x = network.model.get_output_embeddings().weight, states / temperature
    top = x.new_full((len(x), 1), torch.finfo(x.dtype).min / 2)
    mass, moment, mean = torch.zeros_like(top), torch.zeros_like(top), torch.zeros_like(x)
    times = products.direct if products.is_direct(x, weight) else torch.nn.functional.linear
    for words in weight.split(TILE[1]):
        logits = times(x, words)
        shift = top - (top := torch.maximum(top, logits.amax(1, keepdim=True)))
        # Floored, because a CPU is many times slower on numbers near underflow.
        p, decay = logits.sub_(top).clamp_(min=-60).exp(), shift.exp()
        moment = (moment + mass * shift) * decay + logits.mul_(p).sum(1, keepdim=True)
        mass = mass * decay + p.sum(1, keepdim=True)
        if keep:
            mean = times(p, words.T).addcmul_(mean, decay)
    chosen = weight[targets]
    logprobs = (x * chosen).sum(1, keepdim=True) - top - mass.log()
    return logprobs[:, 0], (mass.log() - moment / mass)[:, 0], (chosen - mean / mass) / temperature


def _chunks(states: Tensor, size: int = 0) -> list[slice]:
    size = size or ROWS.get(states.device.type, ROWS_ON_GPU)
    return [slice(start, start + size) for start in range(0, len(states), size)]


def _distribution(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """log p, floored so that a banned token's p log p is 0, and p."""
    scaled = logits.detach() if temperature == 1 else logits.detach() / temperature
    log_p = scaled.log_softmax(-1).clamp_(min=-1e4)
    return log_p, log_p.exp()


def _minus_target(p: Tensor, target: Tensor) -> Tensor:
    return p.scatter_(1, target, p.gather(1, target) - 1)
