"""Telling which weights a server really samples from, by its log-probs of one fixed text."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grpohub.api.tokens import Branch, Sample
from grpohub.policy.policy import Policy, Weights

TrainerLogprobs = Callable[
    [Sequence[Sequence[Sample]], Mapping[str, Tensor] | None], list[list[list[float]]]
]
"""The trainer's log-probs at temperature 1, under other trainable tensors if they are given."""
Fingerprint = NDArray[np.float64]

TEXT = "Seven quiet foxes counted 3,141 pears by the old mill, and asked: why so late?"
TOKENS = 16
# Each pair bounds the mean log-prob difference, in nats. Above the first, rounding cannot explain
# it. Below the second, it is too small to tell two versions apart.
LIMITS = {"float32": (0.01, 2e-5), "bfloat16": (0.3, 0.02)}
STALE_RATIO = 3
"""A server is stale if it is this many times closer to an earlier version than to the new one."""


class Fingerprints:
    """Computes the trainer's log-probs of the fixed text, for any version of the weights."""

    def __init__(self, policy: Policy, trainer_logprobs: TrainerLogprobs) -> None:
        self._policy = policy
        self._trainer_logprobs = trainer_logprobs
        self.ids: list[int] = policy.tokenizer.encode(TEXT)[:TOKENS]

    def compute(self, weights: Weights) -> Fingerprint:
        trained = list(range(1, len(self.ids)))
        sample = Sample([Branch(self.ids, trained, [0.0] * len(trained))], 0.0)
        is_current = weights.version == self._policy.version
        tensors = None if is_current else weights.tensors
        return np.array(self._trainer_logprobs([[sample]], tensors)[0][0])


class WeightVerifier:
    """Checks after each weight sync that one server's fingerprint matches the trainer's."""

    def __init__(self, exact: bool) -> None:
        self._max_difference, self._noise_floor = LIMITS["float32" if exact else "bfloat16"]
        self._earlier: Fingerprint | None = None

    def mismatch(self, found: Fingerprint, expected: Fingerprint) -> str | None:
        """Why the server does not hold the expected weights, or None if it does."""
        difference = _mean_difference(found, expected)
        to_earlier = np.inf if self._earlier is None else _mean_difference(found, self._earlier)
        if difference > max(self._noise_floor, STALE_RATIO * to_earlier):
            return (
                "it still serves earlier weights: its log-probs differ from those by "
                f"{to_earlier:.2g}, and from the new ones by {difference:.2g}"
            )
        if not difference <= self._max_difference:
            return (
                f"its log-probs differ from the trainer's by {difference:.2g}, "
                "so it holds other weights"
            )
        # The baseline moves only on a clear match, so undetectable updates add up until they show.
        if difference <= to_earlier:
            self._earlier = expected
        return None


def _mean_difference(one: Fingerprint, other: Fingerprint) -> float:
    return float(np.abs(one - other).mean())
