"""The sampler whose work is done by one or more vLLM servers."""

import asyncio
import contextlib
import itertools
import shutil
import tempfile
import threading
from collections.abc import Awaitable, Coroutine, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any

from grpohub.backends.protocol import PlainLogprobs
from grpohub.backends.vllm.adapter_probe import check_adapter_is_applied
from grpohub.backends.vllm.checksums import ExpectedChecksums, WeightLayout, expected_checksums
from grpohub.backends.vllm.connection import Address, Connection
from grpohub.backends.vllm.fingerprint import Fingerprint, Fingerprints
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.backends.vllm.handshake import handshake, startup_error
from grpohub.backends.vllm.server import Server
from grpohub.backends.vllm.server_weights import UpdateKind, WeightUpdate
from grpohub.config.schema import Vllm
from grpohub.errors import RunError, UsageError, describe
from grpohub.isolation.open_files import max_connections
from grpohub.model.trainable import TrainableModel
from grpohub.types.sampling import Completion, Request, Result, Weights

CLOSING_SECONDS = 5


class VllmSampler:
    """A `Sampler` over HTTP. Weights reach the servers through `vllm.folder`, or a temporary one.

    `servers` gives the addresses of servers, which run until the sampler leaves that context.
    """

    def __init__(
        self,
        model: TrainableModel,
        trainer_logprobs: PlainLogprobs,
        requirements: ServerRequirements,
        servers: contextlib.AbstractContextManager[Sequence[Address]],
        settings: Vllm,
    ) -> None:
        self._model = model
        self._fingerprints = Fingerprints(model, trainer_logprobs)
        self._servers: list[Server] = []
        self._connections: list[Connection] = []
        self._updates: list[WeightUpdate] = []
        self._numbers = itertools.count()
        self._probe_numbers = itertools.count()
        self._slots: dict[Server, asyncio.Semaphore] = {}
        """Each completion in flight holds a connection, which counts as an open file."""
        self.version: int | None = None
        self.max_context = 0
        """The most tokens that every server takes."""
        self._loop = asyncio.new_event_loop()
        self._closed = False
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        with contextlib.ExitStack() as stack:
            self._folder = _new_folder(settings.folder)
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            self._addresses = stack.enter_context(servers)
            self._thread.start()
            stack.callback(self._disconnect)
            self._schedule(self._connect(requirements, settings)).result()
            try:
                if model.lora_rank:
                    check_adapter_is_applied(model, self._try_adapter, self._fingerprints.compute)
                self.sync_weights(model.weights())
            except RunError as error:
                raise startup_error(requirements, str(error)) from error
            self._stack = stack.pop_all()

    def sync_weights(self, weights: Weights) -> None:
        """Send the weights to every server, and return once each has passed verification."""
        model = self._model
        folder = self._folder / str(next(self._numbers))
        kind: UpdateKind = "all" if weights.tensors else "served"
        if model.lora_rank:
            kind = "adapter"
        fingerprint = self._fingerprints.compute(weights)
        if kind == "all" and model.placement.precision != "float32":
            # The server would round them as it loads, so the files need only be half as large.
            weights = model.in_compute_dtypes(weights)
        if weights.tensors:
            self._write(folder, weights)
        checksums = self._checksums(weights) if kind == "all" else {}
        ids = self._fingerprints.ids
        update = WeightUpdate(weights.version, kind, folder, ids, fingerprint, checksums)
        self._updates.append(update)
        syncs = _gather(server.sync_weights(update) for server in self._servers)
        self._schedule(self._with_server_log(syncs)).result()
        self.version = weights.version
        for old in self._updates[:-1]:
            if not any(old in server.updates for server in self._servers):
                self._updates.remove(old)
                shutil.rmtree(old.folder, ignore_errors=True)

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        servers = self._servers
        return [
            self._schedule(self._complete(servers[r.group % len(servers)], r)) for r in requests
        ]

    def wait(self, future: Future[Result]) -> Result:
        return future.result()

    def release_memory(self) -> None:
        """Do nothing, because a server keeps its memory."""

    def describe(self, max_tokens: int) -> list[str]:
        """No lines, because a server has its own log."""
        return []

    def close(self) -> None:
        self._stack.close()

    def _write(self, folder: Path, weights: Weights) -> None:
        try:
            # vLLM's CPU build keeps its old output head unless the files have one.
            self._model.save_weights(folder, weights, untied=True)
        except Exception as error:  # safetensors has its own errors for a full disk
            raise RunError(f"cannot write {folder}; see vllm.folder: {describe(error)}") from error

    def _checksums(self, weights: Weights) -> dict[WeightLayout, dict[str, ExpectedChecksums]]:
        vocabulary = self._model.model.config.get_text_config().vocab_size
        layouts = {server.layout for server in self._servers}
        return {
            layout: expected_checksums(weights.tensors, vocabulary, layout) for layout in layouts
        }

    def _try_adapter(self, weights: Weights) -> dict[str, Fingerprint]:
        """Each server's fingerprint under a throw-away adapter."""
        folder = self._folder / f"{next(self._probe_numbers)}-probe"
        self._write(folder, weights)
        adapter = WeightUpdate(self._model.version, "adapter", folder, self._fingerprints.ids)
        tries = _gather(server.try_adapter(adapter) for server in self._servers)
        found = self._schedule(self._with_server_log(tries)).result()
        shutil.rmtree(folder, ignore_errors=True)
        return dict(zip((server.name for server in self._servers), found, strict=True))

    def _schedule(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        if self._closed:
            coroutine.close()
            raise CancelledError
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _connect(self, requirements: ServerRequirements, settings: Vllm) -> None:
        self._connections = [Connection(address.url, address.key) for address in self._addresses]
        handshakes = await _gather(
            handshake(connection, requirements, self._model, settings)
            for connection in self._connections
        )
        self._servers = [server for server, _ in handshakes]
        connections = max(1, max_connections() // len(self._servers))
        self._slots = {server: asyncio.Semaphore(connections) for server in self._servers}
        self.max_context = min(context for _, context in handshakes)

    async def _complete(self, server: Server, request: Request) -> Completion:
        async with self._slots[server]:
            return await self._with_server_log(server.complete(request))

    async def _with_server_log(self, work: Awaitable[Result]) -> Result:
        try:
            return await work
        except RunError as error:
            for address in self._addresses:
                if address.exit_report and (exit_report := address.exit_report()):
                    raise RunError(f"{error}\n{exit_report}") from error
            raise

    def _disconnect(self) -> None:
        async def shut_down() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOSING_SECONDS):
                    await _gather(
                        server.unload_adapters(everything=True) for server in self._servers
                    )
            await _gather(connection.close() for connection in self._connections)

        self._closed = True
        asyncio.run_coroutine_threadsafe(shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _gather(work: Iterable[Awaitable[Result]]) -> list[Result]:
    return await asyncio.gather(*work)


def _new_folder(parent: Path | None) -> Path:
    try:
        if parent is not None:
            parent = parent.expanduser().absolute()
            parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="grpohub-", dir=parent))
        if parent is not None:
            # The servers may run as another user.
            folder.chmod(parent.stat().st_mode & 0o2755)
    except OSError as error:
        raise UsageError(f"setting 'vllm.folder': cannot write to it: {error}.") from error
    return folder
