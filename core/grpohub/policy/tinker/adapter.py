"""A LoRA adapter on a Tinker server, with its optimizer: what the SDK calls a training client."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpohub.api.errors import RunError
from grpohub.policy.policy import Weights
from grpohub.policy.tinker.service import Service

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class SavedWeights(Weights):
    """A version that the server keeps as a saved state. It has no tensors."""

    state: str


class WeightedSequence(NamedTuple):
    """A sequence whose loss has the gradient of -sum(weights x log-probs)."""

    ids: Sequence[int]
    logprobs: Floats
    """The adapter's present log-prob of each id but the first."""
    weights: Floats


class Adapter:
    """It adapts the attention and MLP layers, as `lora.targets = "all-linear"` does."""

    def __init__(self, service: Service, model: str, rank: int, seed: int = 0) -> None:
        self._service = service
        self._names = (f"grpohub-{number}" for number in itertools.count())
        self._client = service.call(
            f"create an adapter of lora.rank = {rank} for {model}",
            lambda: service.client.create_lora_training_client(
                model, rank=rank, seed=seed % 2**31, train_unembed=False
            ),
        )

    def logprobs(self, sequences: Sequence[Sequence[int]]) -> list[Floats]:
        """For each sequence, the log-prob at temperature 1 of each id but the first."""
        if not sequences:
            return []
        data = [self._datum(ids, weights=np.ones(len(ids) - 1)) for ids in sequences]
        output = self._service.call(
            "compute log-probs", lambda: self._client.forward(data, "cross_entropy").result()
        )
        rows = [np.array(row["logprobs"].data, np.float32) for row in output.loss_fn_outputs]
        if [len(row) + 1 for row in rows] != [len(ids) for ids in sequences]:
            raise RunError(f"{self._service.name} did not give one log-prob for each token.")
        return rows

    def backward(self, sequences: Sequence[WeightedSequence]) -> None:
        """Accumulate the gradient, reduced over tokens and sequences in the server's own way."""
        # At a ratio of 1 this loss has the gradient of a weighted cross-entropy. That one cannot
        # be used, because SkyRL divides it by the sum of the weights, which may be 0 or negative.
        data = [
            self._datum(sequence.ids, logprobs=sequence.logprobs, advantages=sequence.weights)
            for sequence in sequences
        ]
        self._service.call(
            "compute the gradient",
            lambda: self._client.forward_backward(data, "importance_sampling").result(),
        )

    def optim_step(self, **adam_params: float) -> float | None:
        """Apply the gradient, and return its norm before clipping if the server reports it."""
        params = self._service.sdk.AdamParams(**adam_params)
        response = self._service.call(
            "take an optimizer step", lambda: self._client.optim_step(params).result()
        )
        return _gradient_norm(response.metrics or {})

    def save_state(self, ttl_seconds: int | None = None) -> str:
        """Save the weights and the optimizer's state on the server, and return their path."""
        name = next(self._names)
        return self._service.call(
            "save the training state",
            lambda: self._client.save_state(name, ttl_seconds).result().path,
        )

    def load_state(self, path: str, with_optimizer: bool = False) -> None:
        load = self._client.load_state_with_optimizer if with_optimizer else self._client.load_state
        self._service.call(f"load {path}", lambda: load(path).result())

    def save_for_sampler(self) -> str:
        """Save the weights alone on the server, and return their path."""
        name = next(self._names)
        return self._service.call(
            "save the weights", lambda: self._client.save_weights_for_sampler(name).result().path
        )

    def sampling_client(self) -> Any:
        """The SDK's client for sampling from the present weights."""
        return self._service.call(
            "sync the weights", self._client.save_weights_and_get_sampling_client
        )

    def _datum(self, ids: Sequence[int], **columns: NDArray[Any]) -> Any:
        sdk = self._service.sdk
        inputs = {name: column.astype(np.float32) for name, column in columns.items()}
        tensors = {"target_tokens": np.array(ids[1:], np.int64), **inputs}
        return sdk.Datum(
            model_input=sdk.ModelInput.from_ints(list(ids[:-1])),
            loss_fn_inputs={name: sdk.TensorData.from_numpy(row) for name, row in tensors.items()},
        )


def _gradient_norm(metrics: Mapping[str, float]) -> float | None:
    """The API gives this metric no fixed name."""
    names = (name for name in metrics if "grad_norm" in name or "grad_l2" in name)
    return next((metrics[name] for name in names), None)
