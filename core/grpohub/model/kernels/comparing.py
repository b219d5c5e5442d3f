"""What the probes share: random inputs, and comparing a fast result with the plain one."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from grpohub.errors import describe
from grpohub.model.device import Placement
from grpohub.model.tree import Chain, PrefixTree
from grpohub.types.model_input import ModelInput

log = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03}
"""The largest relative error that rounding explains in one operation."""
DECODE_BATCH_SIZES = (3, 512)
"""Decode kernels split their work in one way for a small batch, and in another for a large one."""


def warn_of_fallback(fast_path: str, error: Exception) -> None:
    cause = str(error) if isinstance(error, NotImplementedError) else describe(error)
    first_lines = " ".join(cause.strip().splitlines()[:2])
    log.warning("Not using %s, so a slower path runs: %s", fast_path, first_lines)


def require_close(found: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise unless the relative error is within the tolerance."""
    difference = found.detach().float() - expected.detach().float()
    error = float(difference.norm() / expected.detach().float().norm())
    if not error <= tolerance:
        raise NotImplementedError(f"its result differs from the plain one by {error:.2g}")


def compare_with_gradients(
    placement: Placement,
    fast: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor],
) -> None:
    """Compare the trainer's outputs and gradients, and the sampler's outputs."""
    tolerance = TOLERANCE[placement.dtype]
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    with placement.autocast():
        found = fast(*leaves)
        expected = plain(*leaves)
        with torch.inference_mode():
            require_close(fast(*(tensor.clone() for tensor in inputs)), expected, tolerance)
    require_close(found, expected, tolerance)
    output_gradient = expected.detach().flip(-1)
    found_gradients = torch.autograd.grad(found, leaves, output_gradient.to(found.dtype))
    expected_gradients = torch.autograd.grad(expected, leaves, output_gradient)
    for result, reference in zip(found_gradients, expected_gradients, strict=True):
        require_close(result, reference, tolerance)


def random_tensors(placement: Placement, *shapes: tuple[int, ...]) -> list[Tensor]:
    rng = torch.Generator(placement.device).manual_seed(0)
    return [
        torch.randn(shape, generator=rng, device=placement.device, dtype=placement.dtype)
        for shape in shapes
    ]


def branching_chains() -> list[Chain]:
    """A tree with a long shared prefix, a branch of a branch, a single token and a second root."""
    prefix = [0] * 150
    sequences = [prefix + [1] * 70, prefix + [2] * 9, [3] * 5, prefix + [2] * 4 + [4]]
    tree = PrefixTree()
    return [tree.add(ModelInput(ids)) for ids in sequences]
