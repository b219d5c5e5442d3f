"""Keeping the sampler's weights in sync with the trainer's."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from grpohub.backends.protocol import TrainingBackend
from grpohub.errors import RunError
from grpohub.types.sampling import Sampler, Weights


class WeightSync:
    """Sends the trainer's weights to the sampler, and checks that it has their version."""

    def __init__(self, backend: TrainingBackend, sampler: Sampler, lag: int, overlap: bool) -> None:
        """Without overlap, the sampler gets weights that are exactly `lag` optimizer steps old."""
        self._backend = backend
        self._sampler = sampler
        self._overlap = overlap
        self._fixed_lag = 0 if overlap else lag
        self.history: deque[Weights] = deque(maxlen=self._fixed_lag + 1)
        """With a fixed lag, copies of the newest versions. Rollouts use the first."""
        self.record_version()

    def record_version(self) -> None:
        """Call after each optimizer step."""
        is_known = bool(self.history) and self.history[-1].version == self._backend.version
        if self._fixed_lag and not is_known:
            self.history.append(self._backend.weights(copy=True))

    def sync(self) -> None:
        """Give the sampler the weights for training rollouts."""
        self._send(self._training_weights())

    @contextmanager
    def newest_weights(self) -> Iterator[None]:
        """Sample from the newest weights for a while, whatever the lag."""
        self._send(self._backend.weights())
        yield
        # What is left in the KV cache would change how the next step rounds.
        self.release_sampler_memory()
        if self.history:
            self.sync()

    def release_sampler_memory(self) -> None:
        """Give the sampler's memory to the trainer, unless both work at once."""
        if not self._overlap:
            self._sampler.release_memory()

    def restore(self, history: Sequence[Weights]) -> None:
        """Call after the backend has loaded a checkpoint."""
        self.history.clear()
        # The lag may have changed. A longer one builds up from the weights that were kept.
        if self._fixed_lag:
            self.history.extend(history)
        self.record_version()
        # The sampler holds the checkpoint as version 0, so an equal version proves nothing.
        if self._sampler.version is not None:
            self._sampler.sync_weights(self._training_weights())

    def _training_weights(self) -> Weights:
        return self.history[0] if self.history else self._backend.weights()

    def _send(self, weights: Weights) -> None:
        if self._sampler.version != weights.version:
            self._sampler.sync_weights(weights)
        if self._sampler.version != weights.version:
            raise RunError(
                f"the weight sync failed, so the sampler has stale weights: it has version "
                f"{self._sampler.version} after it was sent version {weights.version}."
            )
