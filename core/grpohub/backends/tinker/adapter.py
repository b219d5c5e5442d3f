"""A LoRA adapter on a Tinker server, with its optimizer: what the SDK calls a training client."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpohub.backends.tinker.service import Service
from grpohub.errors import RunError
from grpohub.types.sampling import Weights

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class SavedWeights(Weights):
    """A version that the server keeps. It has no tensors."""

    path: str
    is_state: bool
    """Whether it is a training state, which only an adapter can load, or sampler weights."""


class WeightedSequence(NamedTuple):
    """A sequence whose loss has the gradient of -sum(weights x log-probs)."""

    ids: Sequence[int]
    logprobs: Floats
    """The adapter's present log-prob of each id but the first."""
    weights: Floats


class Adapter:
    """A LoRA adapter on the attention and MLP layers, as `lora.targets = "all-linear"` gives.

    The server's model is made on first use, so that loading weights can be its first request.
    """

    def __init__(self, service: Service, model: str, rank: int, seed: int = 0) -> None:
        self.service = service
        self.model = model
        self.rank = rank
        self._seed = seed
        self._names = (f"grpohub-{number}" for number in itertools.count())
        self._client: Any = None

    def fresh(self) -> "Adapter":
        """A new, untrained adapter with the same model, rank and seed."""
        return Adapter(self.service, self.model, self.rank, self._seed)

    def logprobs(self, sequences: Sequence[Sequence[int]]) -> list[Floats]:
        """For each sequence, the log-prob at temperature 1 of each id but the first."""
        if not sequences:
            return []
        data = [self._datum(ids, weights=np.ones(len(ids) - 1)) for ids in sequences]
        output = self._call("compute log-probs", "forward", data, "cross_entropy")
        rows = [np.array(row["logprobs"].data, np.float32) for row in output.loss_fn_outputs]
        if [len(row) + 1 for row in rows] != [len(ids) for ids in sequences]:
            raise RunError(f"{self.service.name} did not give one log-prob for each token.")
        return rows

    def backward(self, sequences: Sequence[WeightedSequence]) -> None:
        """Accumulate the gradient, reduced over tokens and sequences in the server's own way."""
        # At a ratio of 1 this loss has the gradient of a weighted cross-entropy. That one cannot
        # be used, because SkyRL divides it by the sum of the weights, which may be 0 or negative.
        data = [
            self._datum(sequence.ids, logprobs=sequence.logprobs, advantages=sequence.weights)
            for sequence in sequences
        ]
        self._call("compute the gradient", "forward_backward", data, "importance_sampling")

    def optim_step(self, **adam_params: float) -> float | None:
        """Apply the gradient, and return its norm before clipping if the server reports it."""
        params = self.service.sdk.AdamParams(**adam_params)
        response = self._call("take an optimizer step", "optim_step", params)
        return _gradient_norm(response.metrics or {})

    def save_state(self, ttl_seconds: int | None = None) -> str:
        """Save the weights and the optimizer's state on the server, and return their path."""
        name = next(self._names)
        return self._call("save the training state", "save_state", name, ttl_seconds).path

    def load_state(self, path: str, with_optimizer: bool = False) -> None:
        """Load a saved state. The hosted service needs a new model for it, which replaces ours."""
        service = self.service
        if service.has_old_sdk:
            load = functools.partial(self._load_with_old_sdk, path, with_optimizer)
        elif with_optimizer:
            create = service.client.create_training_client_from_state_with_optimizer
            load = functools.partial(create, path)
        else:
            load = functools.partial(service.client.create_training_client_from_state, path)
        self._client = service.call(f"load {path}", load)

    def save_for_sampler(self, ttl_seconds: int | None = None) -> str:
        """Save the weights alone on the server, and return their path."""
        name = next(self._names)
        return self._call("save the weights", "save_weights_for_sampler", name, ttl_seconds).path

    def sampling_client(self) -> Any:
        """The SDK's client for sampling from the present weights."""
        return self._call("sync the weights", "save_weights_and_get_sampling_client")

    def _call(self, action: str, method: str, *arguments: Any) -> Any:
        """The result of this method of the SDK's training client."""
        if self._client is None:
            creation = f"create an adapter of lora.rank = {self.rank} for {self.model}"
            self._client = self.service.call(creation, self._create_client)
        request = functools.partial(getattr(self._client, method), *arguments)
        return self.service.call(action, request)

    def _create_client(self) -> Any:
        return self.service.client.create_lora_training_client(
            self.model, rank=self.rank, seed=self._seed % 2**31, train_unembed=False
        )

    def _load_with_old_sdk(self, path: str, with_optimizer: bool) -> Any:
        # Its `create_training_client_from_state` would also adapt the output head on SkyRL.
        def load_into(client: Any) -> Any:
            load = client.load_state_with_optimizer if with_optimizer else client.load_state
            load(path).result()
            return client

        if self._client is not None:
            # SkyRL loads into any model, and has room for only a few.
            with suppress(self.service.sdk.BadRequestError):
                return load_into(self._client)
        return load_into(self._create_client())

    def _datum(self, ids: Sequence[int], **columns: NDArray[Any]) -> Any:
        sdk = self.service.sdk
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
