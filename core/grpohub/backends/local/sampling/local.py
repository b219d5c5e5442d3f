"""The sampler that runs in the training process."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from grpohub.backends.local.sampling.cache_budget import CacheBudget
from grpohub.backends.local.sampling.engine import Engine
from grpohub.backends.local.sampling.rows import Row
from grpohub.backends.local.sampling.simple import SimpleEngine
from grpohub.backends.local.sampling.stream import finish_stream, own_stream
from grpohub.model.kernel_catalog import LAYER_KERNELS
from grpohub.model.memory import memory_for
from grpohub.model.network import Network
from grpohub.model.snapshot import Snapshot
from grpohub.model.trainable import TrainableModel
from grpohub.types.sampling import Completion, Request, Result, Weights

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class _Command(NamedTuple):
    """Work that needs an empty engine. Requests that are submitted after it wait for it."""

    run: Callable[[], None]
    interrupts: bool
    """Whether earlier requests are suspended for it. If not, they finish first."""
    done: Future[None]


class LocalSampler:
    """Samples from its own copy of the trainable weights, with continuous batching.

    With `overlap`, a background thread runs the engine while the trainer works, on a CUDA stream
    of its own, and replies in flight go on across a weight sync. Otherwise the thread that calls
    `wait` runs it: on a CPU, a second thread would bring a second OpenMP pool, which slows every
    operation of both.
    """

    max_context = None

    def __init__(
        self,
        model: TrainableModel,
        max_rows: int = 64,
        cache_bytes: int | None = None,
        overlap: bool = False,
        packs: bool = True,
    ) -> None:
        """Without `cache_bytes`, the KV cache sizes itself. For `packs`, see `Snapshot`."""
        self._max_rows = max_rows
        self._device = model.placement.device
        with memory_for("loading"):
            self._snapshot = Snapshot(model.network, packs)
            self._snapshot.load(model.weights())
            self._network = self._snapshot.network
            self._budget = CacheBudget(self._network, max_rows, cache_bytes, overlap)
            self.engine = _choose_engine(self._network, max_rows, self._budget)
        self._inbox = queue.SimpleQueue[dict[Row, Future[Completion]] | _Command | None]()
        """None only wakes the thread that runs the engine."""
        self._in_engine: dict[Row, Future[Completion]] = {}
        self._command: _Command | None = None
        self._closed = Future[None]()
        self._thread: threading.Thread | None = None
        if overlap:
            finish_stream(self._device)
            self._thread = threading.Thread(
                target=self._run_in_background, name="grpohub-sampler", daemon=True
            )
            self._thread.start()

    def describe(self, max_tokens: int) -> list[str]:
        """Lines for the log: how many replies of this length fit, and which fast paths are on."""
        fused = [*self._snapshot.fast_paths, *self._network.kernels.names(*LAYER_KERNELS)]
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
        return self._snapshot.version

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        futures = {Row(request): Future[Completion]() for request in requests}
        self._inbox.put(futures)
        return list(futures.values())

    def wait(self, future: Future[Result]) -> Result:
        if self._thread is None:
            self._run_until(future)
        return future.result()

    def sample(self, requests: Sequence[Request]) -> list[Completion]:
        """Submit the requests and wait for all of them."""
        return [self.wait(future) for future in self.submit(requests)]

    def sync_weights(self, weights: Weights) -> None:
        def load() -> None:
            self._free_caches()
            self._snapshot.load(weights)
            finish_stream(self._device)

        # The copy must come after the trainer's last update, and before its next.
        finish_stream(self._device)
        self._run_on_engine_thread(load, interrupts=self._thread is not None)

    def release_memory(self) -> None:
        self._run_on_engine_thread(self._free_caches, interrupts=False)

    def close(self) -> None:
        self._closed.cancel()
        if self._thread is not None:
            self._thread.join()
        while not self._inbox.empty():
            if isinstance(futures := self._inbox.get(), dict):
                self._in_engine |= futures
        for future in self._in_engine.values():
            future.cancel()

    def _run_on_engine_thread(self, run: Callable[[], None], interrupts: bool) -> None:
        command = _Command(run, interrupts, Future())
        self._inbox.put(command)
        self.wait(command.done)

    def _free_caches(self) -> None:
        self._snapshot.release()
        if self._device.type == "cuda":
            # A small tensor of the trainer's would otherwise pin a large block of the cache's.
            torch.cuda.empty_cache()

    def _run_in_background(self) -> None:
        with own_stream(self._device):
            self._run_until(self._closed)

    def _run_until(self, future: Future[Any]) -> None:
        future.add_done_callback(lambda _: self._inbox.put(None))
        while not future.done():
            try:
                self._read_inbox()
                if self._command is not None:
                    self._run_command_if_ready(self._command)
                if self._in_engine:
                    self._step()
            except Exception as error:
                self._fail_requests(error)
            except BaseException:
                self._fail_requests(None)
                raise

    def _read_inbox(self) -> None:
        """Give the engine the requests that have arrived, up to the next command."""
        is_idle = not self._in_engine
        rows: list[Row] = []
        with suppress(queue.Empty):
            while self._command is None:
                message = self._inbox.get(block=is_idle, timeout=POLL_SECONDS)
                is_idle = False
                if isinstance(message, _Command):
                    self._command = message
                elif message is not None:
                    self._in_engine |= message
                    rows += message
        if rows:
            with torch.inference_mode(), memory_for("sampling"):
                self._snapshot.prepare()
                self.engine.add(rows)

    def _run_command_if_ready(self, command: _Command) -> None:
        wanted = {row: future for row, future in self._in_engine.items() if not future.cancelled()}
        if wanted and not command.interrupts:
            return
        self._in_engine = wanted
        self._command = None
        try:
            rows = [row for row in self.engine.suspend() if row in wanted]
            self._record_version(rows)
            command.run()
        except Exception as error:
            # The weights may be half loaded, so no reply can go on.
            self._fail_requests(error)
            command.done.set_exception(error)
            return
        command.done.set_result(None)
        if rows:
            with torch.inference_mode(), memory_for("sampling"):
                self._snapshot.prepare()
                self.engine.resume(rows)

    def _record_version(self, rows: list[Row]) -> None:
        assert self.version is not None
        for row in rows:
            row.record_version(self.version)

    def _step(self) -> None:
        with torch.inference_mode(), memory_for("sampling"):
            finished = self.engine.step()
        self._record_version(finished)
        for row in finished:
            # Another thread may cancel the future at any moment.
            with suppress(InvalidStateError):
                self._in_engine.pop(row).set_result(row.completion())

    def _fail_requests(self, error: Exception | None) -> None:
        """End every request in the engine with this error, or cancel it."""
        # The prefix cache may name slots that were never computed.
        self.engine.clear()
        while self._in_engine:
            _, future = self._in_engine.popitem()
            if error is None:
                future.cancel()
            else:
                with suppress(InvalidStateError):
                    future.set_exception(error)


@torch.inference_mode()
def _choose_engine(network: Network, max_rows: int, budget: CacheBudget) -> Engine | SimpleEngine:
    if network.no_tree is None:
        return Engine(network, max_rows, budget)
    log.info(
        "Sampling batches only prompts of equal length, and caches no turn, because this model "
        "cannot use a prefix tree: %s.",
        network.no_tree,
    )
    return SimpleEngine(network, max_rows)
