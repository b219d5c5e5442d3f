"""Comparing a server's log-probs of one fixed text with the trainer's.

This finds another base model, or a server that computes something else from the same weights. It
is too coarse to tell two versions of the weights apart.
"""

import numpy as np
from numpy.typing import NDArray

from grpohub.backends.protocol import PlainLogprobs
from grpohub.model.trainable import TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Weights
from grpohub.types.tokens import Branch, Sample

Fingerprint = NDArray[np.float64]

TEXT = "Seven quiet foxes counted 3,141 pears by the old mill, and asked: why so late?"
TOKENS = 16
MAX_DIFFERENCE_IN_FLOAT32 = 0.01
MAX_DIFFERENCE_IN_16_BITS = 0.3
"""The largest mean difference of the log-probs, in nats, that rounding explains."""


class Fingerprints:
    """Computes the trainer's log-probs of the fixed text, for any version of the weights."""

    def __init__(self, model: TrainableModel, trainer_logprobs: PlainLogprobs) -> None:
        self._model = model
        self._trainer_logprobs = trainer_logprobs
        self.ids: list[int] = model.tokenizer.encode(TEXT)[:TOKENS]

    def compute(self, weights: Weights) -> Fingerprint:
        trained = list(range(1, len(self.ids)))
        sample = Sample([Branch(ModelInput(self.ids), trained, [0.0] * len(trained))], 0.0)
        is_current = weights.version == self._model.version
        tensors = None if is_current else weights.tensors
        return np.array(self._trainer_logprobs([[sample]], tensors)[0][0])


def mean_difference(one: NDArray[np.floating], other: NDArray[np.floating]) -> float:
    return float(np.abs(one - other).mean())
