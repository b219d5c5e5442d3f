"""The sampler that runs in the training process."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future

import torch

from grpohub.api.errors import describe
from grpohub.policy.memory import memory_for
from grpohub.policy.network import Network
from grpohub.policy.policy import Policy, Weights
from grpohub.policy.snapshot import Snapshot
from grpohub.sampling.cache_budget import CacheBudget
from grpohub.sampling.engine import Engine
from grpohub.sampling.padded_engine import PaddedEngine
from grpohub.sampling.protocol import Completion, Request
from grpohub.sampling.rows import Row
from grpohub.sampling.simple import SimpleEngine

log = logging.getLogger(__name__)


class LocalSampler:
    """Samples from its own copy of the policy's weights. Threads that call it take turns."""

    def __init__(
        self,
        policy: Policy,
        max_rows: int = 64,
        cache_bytes: int | None = None,
        beside_learner: bool = False,
    ) -> None:
        """Without `cache_bytes` the cache sizes itself, and leaves room if `beside_learner`."""
        self._turn = threading.RLock()
        self._closed = threading.Event()
        self._max_rows = max_rows
        with memory_for("loading"):
            self._snapshot = Snapshot(policy.network)
            self._snapshot.load(policy.weights())
            self._network = self._snapshot.network
            self._budget = CacheBudget(self._network, max_rows, cache_bytes, beside_learner)
            self.engine = _choose_engine(self._network, max_rows, self._budget)

    def describe(self, max_tokens: int) -> list[str]:
        """Lines for the log: how many replies of this length fit, and which fast paths are on."""
        fused = self._network.kernels.names("rms_norm", "fuse_rotary", "swiglu")
        lines = [f"Sampler fast paths: {', '.join([*self.engine.fast_paths, *fused]) or 'none'}."]
        if not isinstance(self.engine, SimpleEngine):
            lines.append(
                f"KV cache: up to {self._budget.measure() / 2**30:.1f} GB, which fits "
                f"{self.engine.sequences_that_fit(max_tokens):,} sequences of {max_tokens:,} "
                f"tokens. At most {self._max_rows} decode at once."
            )
        return lines

    @property
    def version(self) -> int | None:
        """The version of the weights that it samples from."""
        return self._snapshot.version

    def load(self, weights: Weights) -> None:
        with self._turn:
            self.release()
            self._snapshot.load(weights)

    def release(self) -> None:
        """Free what the next `sample` can build again, so that the learner has the memory."""
        with self._turn:
            self._snapshot.release()
            self.engine.clear()
            if self._network.placement.device.type == "cuda":
                # A small tensor of the learner's would otherwise pin a large block of the cache's.
                torch.cuda.empty_cache()

    def close(self) -> None:
        """Cancel what another thread is sampling."""
        self._closed.set()

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        futures = [Future[Completion]() for _ in requests]
        for future, completion in zip(futures, self.sample(requests), strict=True):
            future.set_result(completion)
        return futures

    def sample(self, requests: Sequence[Request]) -> list[Completion]:
        rows = [Row(request) for request in requests]
        with self._turn, torch.inference_mode(), memory_for("sampling"):
            self._snapshot.prepare()
            if rows:
                self.engine.run(rows, self._closed)
            if self._closed.is_set():
                raise CancelledError
            return [row.completion(self.version) for row in rows]


@torch.inference_mode()
def _choose_engine(
    network: Network, max_rows: int, budget: CacheBudget
) -> Engine | PaddedEngine | SimpleEngine:
    if network.no_tree is None:
        return Engine(network, max_rows, budget)
    log.info("Sampling uses no prefix tree with this model: %s.", network.no_tree)
    # Third-party model code may fail in any way when it is called in a way it does not expect.
    try:
        return PaddedEngine(network, max_rows, budget)
    except Exception as error:
        cause = str(error) if isinstance(error, NotImplementedError) else describe(error)
        log.info("Only prompts of equal length are batched, and no turn is cached: %s.", cause)
        return SimpleEngine(network, max_rows)
