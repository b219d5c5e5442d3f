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

from grpohub.api.errors import RunError, UsageError, describe
from grpohub.policy.policy import Policy, Weights
from grpohub.sampling.protocol import Completion, Request, Result
from grpohub.sampling.vllm.connection import Connection
from grpohub.sampling.vllm.fingerprint import Fingerprints, TrainerLogprobs
from grpohub.sampling.vllm.flags import Needs
from grpohub.sampling.vllm.meeting import meet, refusal, until_up
from grpohub.sampling.vllm.process import Launch, Process
from grpohub.sampling.vllm.server import Edition, Patience, Server

CLOSING_SECONDS = 5


class VllmSampler:
    """Weights reach the servers through `folder`, or through a temporary one."""

    def __init__(
        self,
        policy: Policy,
        read: TrainerLogprobs,
        needs: Needs,
        where: Sequence[str] | Launch,
        folder: Path | None,
        patience: Patience,
    ) -> None:
        self._policy, self._fingerprints = policy, Fingerprints(policy, read)
        self._servers: list[Server] = []
        self._connections: list[Connection] = []
        self._editions: list[Edition] = []
        self._numbers, self._process = itertools.count(), None
        self.version: int | None = None
        self.max_context = 0
        """The most tokens that every server takes."""
        self._loop, self._closed = asyncio.new_event_loop(), False
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        with contextlib.ExitStack() as stack:
            self._folder = _new_folder(folder)
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            if isinstance(where, Launch):
                self._process = Process(where, needs)
                stack.callback(self._process.stop)
                where = [self._process.url]
            self._thread.start()
            stack.callback(self._disconnect)
            self._start(self._connect(where, needs, patience)).result()
            try:
                self.sync_weights(policy.weights())
            except RunError as error:
                raise refusal(needs, str(error)) from error
            self._stack = stack.pop_all()

    def sync_weights(self, weights: Weights) -> None:
        """Returns once every server has shown that it holds them."""
        policy, folder = self._policy, self._folder / str(next(self._numbers))
        kind: Any = "adapter" if policy.lora_rank else "all" if weights.tensors else "served"
        fingerprint = self._fingerprints.of(weights)
        edition = Edition(weights.version, kind, folder, self._fingerprints.ids, fingerprint)
        if kind == "all" and policy.placement.precision != "float32":
            # The server would round them as it loads, so the files need only be half as large.
            weights = policy.copy_for_inference(weights)
        try:
            if weights.tensors:
                # vLLM's CPU build goes on with its old head unless the files have one.
                policy.save_weights(folder, weights, untied=True)
        except Exception as error:  # safetensors has its own errors for a full disk
            raise RunError(f"cannot write {folder}; see vllm.folder: {describe(error)}") from error
        self._editions.append(edition)
        self._start(self._explained(_all(s.hand_over(edition) for s in self._servers))).result()
        self.version = weights.version
        for old in self._editions[:-1]:
            if not any(old in server.editions for server in self._servers):
                self._editions.remove(old)
                shutil.rmtree(old.folder, ignore_errors=True)

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        servers = self._servers
        return [self._start(self._ask(servers[r.group % len(servers)], r)) for r in requests]

    def wait(self, future: Future[Result]) -> Result:
        return future.result()

    def release_memory(self) -> None:
        """A server keeps its memory."""

    def describe(self, max_tokens: int) -> list[str]:
        """A server has its own log."""
        return []

    def close(self) -> None:
        self._stack.close()

    def _start(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        if self._closed:
            coroutine.close()
            raise CancelledError
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _connect(self, urls: Sequence[str], needs: Needs, patience: Patience) -> None:
        self._connections = [Connection(url) for url in urls]
        if self._process is not None:
            await until_up(self._connections[0], self._process, patience)
        config = self._policy.model.config
        met = await _all(meet(each, needs, config, patience) for each in self._connections)
        self._servers = [server for server, _ in met]
        self.max_context = min(context for _, context in met)

    async def _ask(self, server: Server, request: Request) -> Completion:
        return await self._explained(server.complete(request))

    async def _explained(self, work: Awaitable[Result]) -> Result:
        try:
            return await work
        except RunError as error:
            if self._process is not None and (last_words := self._process.last_words()):
                raise RunError(f"{error}\n{last_words}") from error
            raise

    def _disconnect(self) -> None:
        async def wind_up() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOSING_SECONDS):
                    await _all(server.unload(everything=True) for server in self._servers)
            await _all(connection.close() for connection in self._connections)

        self._closed = True
        asyncio.run_coroutine_threadsafe(wind_up(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _all(work: Iterable[Awaitable[Result]]) -> list[Result]:
    return await asyncio.gather(*work)


def _new_folder(parent: Path | None) -> Path:
    try:
        if parent is not None:
            (parent := parent.expanduser().absolute()).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="grpohub-", dir=parent))
        if parent is not None:  # the servers may run as another user
            folder.chmod(parent.stat().st_mode & 0o2755)
    except OSError as error:
        raise UsageError(f"setting 'vllm.folder': cannot write to it: {error}.") from error
    return folder
