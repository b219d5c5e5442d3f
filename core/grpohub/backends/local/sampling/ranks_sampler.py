"""The local sampler on several ranks, each of which decodes its share of the groups."""

import functools
import gc
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from grpohub.backends.distributed import Coordinator, OnRanks
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.chat.codec import Codec
from grpohub.rollout.packed_requests import PackedRequest, RequestUnpacker, pack
from grpohub.types.sampling import Completion, Request, Result, Weights

MIN_BUSY_SHARE = 0.8
"""Groups are split between ranks if whole ones would use less of the ranks' time than this."""


def rank_of(request: Request, prompts: int, ranks: int) -> int:
    """The rank that samples all turns of this request's episode, in a run with this batch size."""
    part = request.member % _parts_of_a_group(prompts, ranks)
    return (request.group + part * prompts) % ranks


@functools.cache
def _parts_of_a_group(prompts: int, ranks: int) -> int:
    """As few as possible, because each part computes and caches the group's prompt."""

    def busy_share(parts: int) -> float:
        return parts * prompts / (math.ceil(parts * prompts / ranks) * ranks)

    return next(parts for parts in range(1, ranks + 1) if busy_share(parts) >= MIN_BUSY_SHARE)


class RankSampler:
    """One rank's sampler. It gets its weights from its own rank's trainer, by their version."""

    def __init__(
        self,
        start: Callable[[], LocalSampler],
        codec: Codec,
        weights_of: Callable[[int], Weights],
        on_demand: bool,
    ) -> None:
        """If `on_demand`, the sampler and its model exist only from a sync to `release_memory`."""
        self._start = start
        self._on_demand = on_demand
        self._sampler = None if on_demand else start()
        self._unpacker = RequestUnpacker(codec)
        self._weights_of = weights_of

    @property
    def version(self) -> int | None:
        return None if self._sampler is None else self._sampler.version

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        assert self._sampler is not None, "A weight sync comes before any request."
        return self._sampler.submit(requests)

    def submit_packed(self, requests: Sequence[PackedRequest]) -> list[Future[Completion]]:
        return self.submit(list(map(self._unpacker.unpack, requests)))

    def wait(self, future: Future[Result]) -> Result:
        return future.result() if self._sampler is None else self._sampler.wait(future)

    def sync_weights(self, version: int) -> int | None:
        if self._sampler is None:
            self._sampler = self._start()
            if self.version == version:
                return version
        self._sampler.sync_weights(self._weights_of(version))
        return self.version

    def release_memory(self) -> None:
        if self._sampler is None:
            return
        self._sampler.release_memory()
        if self._on_demand:
            self.close()
            self._sampler = None
            # The model's layers refer to themselves.
            gc.collect()

    def describe(self, max_tokens: int) -> list[str]:
        if self._sampler is None:
            return ["A rank holds a whole copy of the model only while it evaluates."]
        return self._sampler.describe(max_tokens)

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.close()


class RanksSampler:
    """A `Sampler` on rank 0. An episode stays on one rank, whose cache has its history."""

    max_context = None

    def __init__(
        self, coordinator: Coordinator, samplers: OnRanks[RankSampler], prompts: int
    ) -> None:
        """`prompts` is the number of groups in a batch."""
        self._prompts = prompts
        self._coordinator = coordinator
        self._samplers = samplers
        self._local = samplers.local
        self.version = self._local.version

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        shares = defaultdict(list)
        for index, request in enumerate(requests):
            shares[rank_of(request, self._prompts, self._coordinator.ranks)].append(index)
        futures: dict[int, Future[Completion]] = {}
        # This rank starts last, because decoding would slow the sending of the others' shares.
        for rank, indices in sorted(shares.items(), reverse=True):
            started = self._submit_to(rank, [requests[index] for index in indices])
            futures.update(zip(indices, started, strict=True))
        return [futures[index] for index in range(len(requests))]

    def wait(self, future: Future[Result]) -> Result:
        return self._local.wait(future)

    def sync_weights(self, weights: Weights) -> None:
        found = self._coordinator.gather(RankSampler.sync_weights, self._samplers, weights.version)
        self.version = next((other for other in found if other != weights.version), weights.version)

    def release_memory(self) -> None:
        self._coordinator.call(RankSampler.release_memory, self._samplers)
        self.version = self._local.version

    def describe(self, max_tokens: int) -> list[str]:
        ranks = f"Each of the {self._coordinator.ranks} ranks samples its share of the groups."
        return [ranks, *self._local.describe(max_tokens)]

    def close(self) -> None:
        self._local.close()

    def _submit_to(self, rank: int, requests: Sequence[Request]) -> list[Future[Completion]]:
        if rank == 0:
            return self._local.submit(requests)
        packed = list(map(pack, requests))
        return self._coordinator.submit(
            rank, len(packed), RankSampler.submit_packed, self._samplers, packed
        )
