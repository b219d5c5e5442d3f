"""The output head in chunks, so that the logits of only one chunk exist at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpohub.model import matmul
from grpohub.model.network import Network
from grpohub.model.token_masks import LogitMasks

ROWS = {"cpu": 96}
ROWS_ON_GPU = 1024
TILE = (512, 1024)
"""The shape [positions, vocabulary] of a tile of logits that stays in a CPU's cache."""


class _Targets(NamedTuple):
    """The sampled tokens, and what they were chosen from."""

    ids: Tensor
    masks: LogitMasks | None

    def rows(self, rows: slice) -> "_Targets":
        return _Targets(self.ids[rows], self.masks and self.masks.rows(rows))

    def masked(self, logits: Tensor, first_id: int = 0) -> Tensor:
        """The logits without the banned tokens. It changes them in place."""
        return self.masks.apply(logits, first_id) if self.masks else logits


def score(
    network: Network,
    states: Tensor,
    targets: Tensor,
    temperature: float,
    masks: LogitMasks | None = None,
) -> tuple[Tensor, Tensor]:
    """The targets' log-probs and the entropies, from `states` [positions, hidden size]."""
    needs_grad = torch.is_grad_enabled()
    if needs_grad and not states.requires_grad:
        # Only the head trains, and `backward` must still run for it.
        states = states.detach().requires_grad_()
    keep_grad = needs_grad and not network.head_trains
    return _Score.apply(states, _Targets(targets, masks), network, temperature, keep_grad)


class _Score(torch.autograd.Function):
    """Log-probs and entropies, with a backward pass that keeps no logits.

    A log-prob depends on its own hidden state alone. So under a frozen head its gradient is one
    vector, found while the logits are at hand. Only a head that trains, or a loss that uses the
    entropy, makes the backward pass compute them again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        targets: _Targets,
        network: Network,
        temperature: float,
        keep_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        on_cpu_in_float32 = states.is_cpu and network.placement.dtype == torch.float32
        if network.kernels.log_softmax is not None:
            scores = _by_fused_kernel
            chunks = _chunks(states)
        elif network.plain_head and on_cpu_in_float32:
            scores = _by_tiles
            chunks = _chunks(states, TILE[0])
        else:
            scores = _by_whole_rows
            chunks = _chunks(states)
        logprobs, entropies, state_grads = zip(
            *(
                scores(network, states[rows], targets.rows(rows), temperature, keep_grad)
                for rows in chunks
            ),
            strict=True,
        )
        entropy = torch.cat(entropies)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, entropy, torch.cat(state_grads) if keep_grad else None)
        ctx.targets = targets
        ctx.network = network
        ctx.temperature = temperature
        return torch.cat(logprobs), entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> Any:
        states, entropy, state_grads = ctx.saved_tensors
        grad_logprobs = torch.zeros_like(entropy) if grad_logprobs is None else grad_logprobs
        if state_grads is not None and grad_entropy is None:
            return grad_logprobs[:, None] * state_grads, None, None, None, None
        grad_states = []
        for rows in _chunks(states):
            chunk = states[rows].detach().requires_grad_()
            with torch.enable_grad():
                logits = ctx.network.logits(chunk)
            targets = ctx.targets.rows(rows)
            log_p, p = _distribution(logits, targets, ctx.temperature)
            # d entropy / d logits = -p (log p + entropy), and d log-prob / d logits = target - p.
            entropy_term = None if grad_entropy is None else log_p.add_(entropy[rows, None]).mul_(p)
            grad_logits = _minus_target(p, targets.ids[:, None]).mul_(grad_logprobs[rows, None])
            if entropy_term is not None and grad_entropy is not None:
                grad_logits.addcmul_(entropy_term, grad_entropy[rows, None])
            logits.backward(grad_logits.div_(-ctx.temperature))
            grad_states.append(chunk.grad)
        return torch.cat(grad_states), None, None, None, None


def _by_whole_rows(
    network: Network, states: Tensor, targets: _Targets, temperature: float, keep_grad: bool
) -> tuple[Tensor, Tensor, Any]:
    """Log-probs, entropies and, if they are to be kept, the log-probs' gradients."""
    states = states.detach().requires_grad_(keep_grad)
    target = targets.ids[:, None]
    state_grad = None
    with torch.set_grad_enabled(keep_grad):
        logits = network.logits(states)
    log_p, p = _distribution(logits, targets, temperature)
    logprobs = log_p.gather(1, target)[:, 0]
    entropy = -log_p.mul_(p).sum(-1)
    if keep_grad:
        state_grad = torch.autograd.grad(logits, states, _minus_target(p, target))[0] / -temperature
    return logprobs, entropy, state_grad


def _by_fused_kernel(
    network: Network, states: Tensor, targets: _Targets, temperature: float, keep_grad: bool
) -> tuple[Tensor, Tensor, Any]:
    """Like `_by_whole_rows`, for a head that is one matmul, with no float32 copy of the logits."""
    assert network.kernels.log_softmax is not None
    dtype = network.placement.dtype
    weight = network.model.get_output_embeddings().weight.to(dtype)
    logits = targets.masked(states.to(dtype) @ weight.T)
    logprobs, entropy, grad_logits = network.kernels.log_softmax(logits, targets.ids, temperature)
    return logprobs, entropy, (grad_logits @ weight).float() / temperature if keep_grad else None


def _by_tiles(
    network: Network, states: Tensor, targets: _Targets, temperature: float, keep_grad: bool
) -> tuple[Tensor, Tensor, Any]:
    """Like `_by_whole_rows`, by an online softmax that reads the weight only once.

    A log-prob's gradient is its target's row of the weight, less the mean row under the policy.
    """
    weight = network.model.get_output_embeddings().weight
    x = states / temperature
    running_max = x.new_full((len(x), 1), torch.finfo(x.dtype).min / 2)
    running_sum = torch.zeros_like(running_max)
    moment = torch.zeros_like(running_max)
    mean = torch.zeros_like(x)
    linear = matmul.onednn_linear if matmul.suits_onednn(x, weight) else torch.nn.functional.linear
    for number, weight_tile in enumerate(weight.split(TILE[1])):
        logits = targets.masked(linear(x, weight_tile), number * TILE[1])
        new_max = torch.maximum(running_max, logits.amax(1, keepdim=True))
        shift = running_max - new_max
        running_max = new_max
        # The logits are floored, because a CPU is many times slower on numbers near underflow.
        p = logits.sub_(running_max).clamp_(min=-60).exp()
        decay = shift.exp()
        moment = (moment + running_sum * shift) * decay + logits.mul_(p).sum(1, keepdim=True)
        running_sum = running_sum * decay + p.sum(1, keepdim=True)
        if keep_grad:
            mean = linear(p, weight_tile.T).addcmul_(mean, decay)
    target_rows = weight[targets.ids]
    logprobs = (x * target_rows).sum(1, keepdim=True) - running_max - running_sum.log()
    return (
        logprobs[:, 0],
        (running_sum.log() - moment / running_sum)[:, 0],
        (target_rows - mean / running_sum) / temperature,
    )


def _chunks(states: Tensor, size: int = 0) -> list[slice]:
    size = size or ROWS.get(states.device.type, ROWS_ON_GPU)
    return [slice(start, start + size) for start in range(0, len(states), size)]


def _distribution(logits: Tensor, targets: _Targets, temperature: float) -> tuple[Tensor, Tensor]:
    """log p, floored so that a banned token's p log p is 0, and p."""
    # Masking works in place, and the model's backward pass may need its logits as they are.
    is_plain = temperature == 1 and targets.masks is None
    scaled = logits.detach() if is_plain else targets.masked(logits.detach() / temperature)
    log_p = scaled.log_softmax(-1).clamp_(min=-1e4)
    return log_p, log_p.exp()


def _minus_target(p: Tensor, target: Tensor) -> Tensor:
    return p.scatter_(1, target, p.gather(1, target) - 1)
