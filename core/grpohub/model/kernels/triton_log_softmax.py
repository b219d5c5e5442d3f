"""Log-probs, entropies and their gradient in Triton, with no float32 copy of the logits."""

# Triton's compiler reads a kernel's annotations, and takes none but `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpohub.model.triton_launching import on_device_of

BLOCK = 4096


def score_logits(
    logits: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probs, the entropies, and the log-probs' gradient in the scaled logits.

    The gradient has the dtype of `logits` [tokens, vocabulary]. The arithmetic is in float32.
    """
    rows, vocabulary = logits.shape
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    entropies = torch.empty_like(logprobs)
    gradient = logits.new_empty(rows, vocabulary)
    with on_device_of(logits):
        log_softmax_kernel[(rows,)](
            logits.contiguous(),
            targets,
            logprobs,
            entropies,
            gradient,
            float(temperature),
            VOCABULARY=vocabulary,
            BLOCK=min(BLOCK, triton.next_power_of_2(vocabulary)),
            num_warps=8,
        )
    return logprobs, entropies, gradient


@triton.jit(do_not_specialize_on_alignment=["targets"])
def log_softmax_kernel(
    logits,
    targets,
    logprobs,
    entropies,
    gradient,
    temperature,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    gradient += row * VOCABULARY
    # Each lane keeps an online softmax of its own, so the loop needs no reduction.
    lane_max = tl.full([BLOCK], -1e30, tl.float32)
    lane_sum = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, mask=ids < VOCABULARY, other=float("-inf"))
        scaled = x.to(tl.float32) / temperature
        new_max = tl.maximum(lane_max, scaled)
        lane_sum = lane_sum * tl.exp(lane_max - new_max) + tl.exp(scaled - new_max)
        lane_max = new_max
    largest = tl.max(lane_max, axis=0)
    log_sum = tl.log(tl.sum(lane_sum * tl.exp(lane_max - largest), axis=0))

    target = tl.load(targets + row)
    lane_entropy = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, mask=ids < VOCABULARY, other=float("-inf"))
        # The floor makes p log p zero where p is.
        log_p = tl.maximum(x.to(tl.float32) / temperature - largest - log_sum, -1e4)
        p = tl.exp(log_p)
        lane_entropy -= p * log_p
        result = tl.where(ids == target, 1.0, 0.0) - p
        tl.store(gradient + ids, result.to(gradient.dtype.element_ty), mask=ids < VOCABULARY)
    target_logit = tl.load(logits + target).to(tl.float32)
    tl.store(logprobs + row, target_logit / temperature - largest - log_sum)
    tl.store(entropies + row, tl.sum(lane_entropy, axis=0))
