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
"""The learner's log-probs at temperature 1, under other trainable tensors if they are given."""
Fingerprint = NDArray[np.float64]

TEXT = "Seven quiet foxes counted 3,141 pears by the old mill, and asked: why so late?"
TOKENS = 16
# Mean gaps in nats: more than rounding explains, and too little to tell two versions apart.
LIMITS = {"float32": (0.01, 2e-5), "bfloat16": (0.3, 0.02)}
CLOSER = 3
"""How many times nearer to an earlier version a server must be, to be taken as still holding it."""


class Fingerprints:
    """What the learner makes of the text."""

    def __init__(self, policy: Policy, read: TrainerLogprobs) -> None:
        self._policy, self._read = policy, read
        self.ids: list[int] = policy.tokenizer.encode(TEXT)[:TOKENS]

    def of(self, weights: Weights) -> Fingerprint:
        trained = list(range(1, len(self.ids)))
        sample = Sample([Branch(self.ids, trained, [0.0] * len(trained))], 0.0)
        newest = weights.version == self._policy.version
        return np.array(self._read([[sample]], None if newest else weights.tensors)[0][0])


class Witness:
    """Follows one server through the versions."""

    def __init__(self, exact: bool) -> None:
        self._most, self._least = LIMITS["float32" if exact else "bfloat16"]
        self._earlier: Fingerprint | None = None

    def objection(self, found: Fingerprint, expected: Fingerprint) -> str | None:
        gap = _gap(found, expected)
        earlier = np.inf if self._earlier is None else _gap(found, self._earlier)
        if gap > max(self._least, CLOSER * earlier):
            return (
                f"it still answers as earlier weights do: its log-probs are {earlier:.2g} from "
                f"theirs, and {gap:.2g} from the new ones'"
            )
        if not gap <= self._most:
            return f"its log-probs are {gap:.2g} from the learner's, so it holds other weights"
        # Updates that are each too small to tell add up against the last one that it showed.
        if gap <= earlier:
            self._earlier = expected
        return None


def _gap(one: Fingerprint, other: Fingerprint) -> float:
    return float(np.abs(one - other).mean())
