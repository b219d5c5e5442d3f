"""Advantages: from one group's rewards to how hard each episode is pushed."""

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from grpohub.api.parts import advantage

Vector = NDArray[np.float64]


@advantage
def grpo(rewards: Vector, std_floor: NonNegativeFloat = 0.0) -> Vector:
    """(r - mean) / max(sample std + 1e-4, std_floor). DeepSeekMath, arXiv 2402.03300.

    Without a floor, [.99, .99, .99, 1] is pushed almost as hard as [0, 0, 0, 1].
    """
    if len(rewards) < 2:
        return np.zeros_like(rewards)
    return _centred(rewards) / max(rewards.std(ddof=1) + 1e-4, std_floor)


def _centred(rewards: Vector) -> Vector:
    # Shifting by a member first gives equal rewards exact zeros, which a rounded mean may not.
    shifted = rewards - rewards[0]
    return shifted - shifted.mean()
