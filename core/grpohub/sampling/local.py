"""The sampler that runs in the training process."""

import logging
from collections.abc import Sequence

import torch

from grpohub.policy.policy import Policy, Weights
from grpohub.policy.snapshot import Snapshot
from grpohub.sampling.engine import Engine
from grpohub.sampling.protocol import Completion, Request
from grpohub.sampling.rows import Row
from grpohub.sampling.simple import decode_simply

log = logging.getLogger(__name__)


class LocalSampler:
    """Samples from its own copy of the policy's weights."""

    def __init__(self, policy: Policy, max_rows: int = 64, cache_bytes: int = 2**31) -> None:
        self._snapshot, self._max_rows = Snapshot(policy.network), max_rows
        network = self._snapshot.network
        self.engine = None
        if network.no_tree:
            log.info("Sampling shares no prefixes with this model: %s.", network.no_tree)
        else:
            self.engine = Engine(network, max_rows, cache_bytes // network.cache_bytes_per_token)
        self.load(policy.weights())

    @property
    def version(self) -> int | None:
        """The version of the weights that it samples from."""
        return self._snapshot.version

    def load(self, weights: Weights) -> None:
        self.release()
        self._snapshot.load(weights)

    def release(self) -> None:
        """Free what the next `sample` can build again, so that the learner has the memory."""
        self._snapshot.release()
        if self.engine is not None:
            self.engine.clear()

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request]) -> list[Completion]:
        rows = [Row(request) for request in requests]
        self._snapshot.prepare()
        if self.engine is None:
            decode_simply(self._snapshot.network, rows, self._max_rows)
        elif rows:
            self.engine.run(rows)
        return [row.completion() for row in rows]
