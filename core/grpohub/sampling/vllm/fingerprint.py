"""Telling which weights a server really samples from, by its log-probs of one fixed text."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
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
UNCHANGED_RATIO = 10
"""It is also stale if the trainer's log-probs have changed this many times more than its own."""
VISIBLE_UPDATE = 2e-5
"""The mean change of the weights from which a server's log-probs must change. A far smaller one
can round away in a 16-bit server, while the trainer happens to round differently."""
SAMPLED_ENTRIES = 256


class Expected(NamedTuple):
    """What the trainer knows of one version of the weights."""

    fingerprint: Fingerprint
    entries: NDArray[np.float32]
    """A fixed sample of the weights, which tells how far apart two versions are."""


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

    def expected(self, weights: Weights) -> Expected:
        samples = [torch.zeros(1)]  # A model that does not train has no tensors.
        for name in sorted(weights.tensors):
            flat = weights.tensors[name].flatten()
            sample = flat[:: max(1, len(flat) // SAMPLED_ENTRIES)]
            # Some copies of the weights are already rounded, which must not count as a change.
            samples.append(sample.bfloat16().float().cpu())
        return Expected(self.compute(weights), torch.cat(samples).numpy())


class WeightVerifier:
    """Checks after each weight sync that one server's fingerprint matches the trainer's."""

    def __init__(self, exact: bool) -> None:
        self._max_difference, self._noise_floor = LIMITS["float32" if exact else "bfloat16"]
        self._earlier: Fingerprint | None = None
        self._last_change: tuple[Fingerprint, Expected] | None = None
        """Both sides, as they were when the server was last seen to follow an update."""

    def mismatch(self, found: Fingerprint, expected: Expected) -> str | None:
        """Why the server does not hold the expected weights, or None if it does."""
        against_trainer = self._compare_with_trainer(found, expected.fingerprint)
        return against_trainer or self._compare_with_itself(found, expected)

    def _compare_with_itself(self, found: Fingerprint, expected: Expected) -> str | None:
        """In 16 bits this sees much smaller updates, as the server rounds the same each time."""
        if self._last_change is not None:
            found_before, expected_before = self._last_change
            update = mean_difference(expected.entries, expected_before.entries)
            trainer_change = mean_difference(expected.fingerprint, expected_before.fingerprint)
            if update < VISIBLE_UPDATE or trainer_change <= self._noise_floor:
                return None
            server_change = mean_difference(found, found_before)
            if trainer_change > UNCHANGED_RATIO * server_change:
                return (
                    f"it still serves earlier weights: its log-probs have changed by "
                    f"{server_change:.2g}, and the trainer's by {trainer_change:.2g}"
                )
        self._last_change = (found, expected)
        return None

    def _compare_with_trainer(self, found: Fingerprint, expected: Fingerprint) -> str | None:
        difference = mean_difference(found, expected)
        to_earlier = np.inf if self._earlier is None else mean_difference(found, self._earlier)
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


def mean_difference(one: NDArray[np.floating], other: NDArray[np.floating]) -> float:
    return float(np.abs(one - other).mean())
