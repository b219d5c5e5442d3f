"""Measures of how far two policies are apart."""

from torch import Tensor


def k3(log_ratio: Tensor) -> Tensor:
    """The per-token KL estimate exp(d) - d - 1, with d clamped so that it cannot overflow."""
    d = log_ratio.clamp(-20, 20)
    return d.expm1() - d
