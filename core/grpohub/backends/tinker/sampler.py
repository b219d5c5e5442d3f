"""The sampler whose work is done by a server for the Tinker API."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from grpohub.backends.tinker.service import Service, as_future
from grpohub.errors import RunError, UsageError
from grpohub.types.sampling import Completion, Request, Result, Weights

POLL_SECONDS = 0.5


class TinkerSampler:
    """A `Sampler`. `client_for` gives the SDK's sampling client for a version of the weights."""

    def __init__(
        self, service: Service, client_for: Callable[[Weights], Any], max_context: int | None
    ) -> None:
        self.max_context = max_context
        self.version: int | None = None
        self._service = service
        self._client_for = client_for
        self._client: Any = None
        """None while the weights change. Requests are held until then."""
        self._lock = threading.RLock()
        self._held: list[tuple[Request, Future[Completion]]] = []
        self._in_flight: dict[Future[Any], Future[Completion]] = {}
        """The SDK's futures, also those of requests that were cancelled after they were sent."""
        self._last_progress = time.monotonic()

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        if any(request.grammar for request in requests):
            raise UsageError(
                "the agent asks for a JSON schema, a strict tool or a tool choice, which the "
                "Tinker API cannot enforce. To do without: --set sampling.structured_output=false"
            )
        entries = [(request, Future[Completion]()) for request in requests]
        with self._lock:
            self._held += entries
            self._send_held()
        return [future for _, future in entries]

    def wait(self, future: Future[Result]) -> Result:
        while not future.done():
            futures.wait([future], POLL_SECONDS)
            is_overdue = time.monotonic() - self._last_progress > self._service.timeout
            if self._in_flight and is_overdue:
                raise self._service.time_out("sample a reply")
        return future.result()

    def sync_weights(self, weights: Weights) -> None:
        with self._lock:
            self._client = None
            in_flight = list(self._in_flight)
        # SkyRL changes an adapter in place, also for the requests that are still in its queue.
        for response in in_flight:
            finished = Future[None]()
            response.add_done_callback(functools.partial(_set_finished, finished))
            self.wait(finished)
        client = self._client_for(weights)
        with self._lock:
            self._client = client
            self.version = weights.version
            self._send_held()

    def release_memory(self) -> None:
        """Do nothing, because the server keeps its memory."""

    def describe(self, max_tokens: int) -> list[str]:
        return [f"Sampling on {self._service.name}."]

    def close(self) -> None:
        with self._lock:
            self._client = None
            left = [*self._in_flight, *(future for _, future in self._held)]
            self._held = []
        for future in left:
            future.cancel()

    def _send_held(self) -> None:
        if self._client is None:
            return
        held = self._held
        self._held = []
        if not self._in_flight:
            self._last_progress = time.monotonic()
        for request, future in held:
            if not future.cancelled():
                assert self.version is not None
                response = self._send(request)
                self._in_flight[response] = future
                response.add_done_callback(functools.partial(self._finish, request, self.version))

    def _send(self, request: Request) -> Future[Any]:
        sdk = self._service.sdk
        params = sdk.SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            # A server may hold the seed in a signed 32-bit integer.
            seed=request.seed % 2**31,
            stop=sorted(request.stop_ids) or None,
        )
        prompt = sdk.ModelInput.from_ints(request.prompt.ids)
        return as_future(self._client.sample(prompt, 1, params))

    def _finish(self, request: Request, version: int, response: Future[Any]) -> None:
        with self._lock:
            self._last_progress = time.monotonic()
            future = self._in_flight.pop(response)
        if response.cancelled():
            future.cancel()
            return
        # Another thread may cancel the future at any moment.
        with suppress(InvalidStateError):
            try:
                completion = _completion(request, response.result().sequences[0], version)
            except Exception as error:
                future.set_exception(self._service.failure("sample a reply", error))
            else:
                future.set_result(completion)


def _set_finished(finished: Future[None], response: Future[Any]) -> None:
    finished.set_result(None)


def _completion(request: Request, sequence: Any, version: int) -> Completion:
    ids = list(sequence.tokens)
    logprobs = list(sequence.logprobs or ())
    if not 0 < len(ids) <= request.max_tokens or len(logprobs) != len(ids):
        raise RunError(
            f"it gave {len(ids)} tokens and {len(logprobs)} log-probs for a request of at most "
            f"{request.max_tokens} tokens"
        )
    # The API takes stop tokens or stop strings but not both, so the strings are found only here.
    return request.completion(ids, logprobs, [version] * len(ids))
