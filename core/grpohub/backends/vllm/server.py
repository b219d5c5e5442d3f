"""One server: sampling from it, with retries, and ordering its requests around weight syncs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from grpohub.backends.vllm.completions import Choice, Completions, PartialReply
from grpohub.backends.vllm.connection import Connection, ServerError
from grpohub.backends.vllm.fingerprint import Fingerprint
from grpohub.backends.vllm.in_flight import InFlight, SentRequest, all_ended
from grpohub.backends.vllm.server_weights import ServerWeights, WeightUpdate
from grpohub.config.schema import Vllm
from grpohub.errors import RunError, UsageError
from grpohub.types.sampling import NON_FINITE_LOGITS, Completion, Request, Result

log = logging.getLogger(__name__)

GRAMMAR_TRIES = 2
"""The second try tells a grammar that always fails from a fault that has passed."""
MAX_BACKOFF_SECONDS = 30
LOGPROB_FLOOR = -9999.0
"""What vLLM reports for a log-prob that is not finite."""


class Server:
    """The client of one vLLM server. All of its methods run on one event loop."""

    def __init__(
        self,
        connection: Connection,
        completions: Completions,
        weights: ServerWeights,
        settings: Vllm,
        no_grammars: str | None,
    ) -> None:
        """`no_grammars` is the error for a grammar, if the server cannot follow one."""
        self.name = connection.name
        self.layout = weights.layout
        self._completions = completions
        self._weights = weights
        self._settings = settings
        self._no_grammars = no_grammars
        self._update: WeightUpdate | None = None
        self._failures = 0
        self._failures_at_sync = 0
        """While this lags `_failures`, the server may have restarted, so weights are resent."""
        self._sync_lock = asyncio.Lock()
        """No request is sent while a weight sync holds this."""
        self._in_flight = InFlight(connection)
        self._gives_labels = False
        self._has_warned_of_waiting = False

    @property
    def updates(self) -> set[WeightUpdate | None]:
        """The updates whose folders the server may still read."""
        return {self._update, *self._weights.adapters}

    async def sync_weights(self, update: WeightUpdate) -> None:
        async def attempt() -> None:
            # A new adapter loads beside the old one, so requests go on meanwhile.
            await self._weights.load_adapter(update)
            async with self._sync_lock:
                await self._switch_to(update)
            await self.unload_adapters()

        await self._retrying(f"take version {update.version} of the weights", attempt)

    async def try_adapter(self, adapter: WeightUpdate) -> Fingerprint:
        """The server's fingerprint under an adapter that it holds only for this call."""

        async def attempt() -> Fingerprint:
            await self._weights.load_adapter(adapter)
            return await self._weights.fingerprint(adapter)

        found = await self._retrying("take a test adapter", attempt)
        await self.unload_adapters()
        return found

    async def complete(self, request: Request) -> Completion:
        if request.grammar is None:
            reply = PartialReply(request)
            return await self._retrying("sample", lambda: self._complete(reply))
        if self._no_grammars:
            raise UsageError(self._no_grammars)
        completion = await self._retrying("sample", lambda: self._complete_in_grammar(request))
        if completion.grammar_error:
            return completion
        # A server does not return its masks, so they are computed again.
        matcher = await asyncio.to_thread(request.grammar.follow, completion.ids)
        return replace(completion, masks=matcher.masks, grammar_error=matcher.error)

    async def unload_adapters(self, everything: bool = False) -> None:
        in_use = {sent.weights for sent in self._in_flight.requests}
        for old in list(self._weights.adapters):
            if everything or (old is not self._update and old.name not in in_use):
                await self._weights.unload_adapter(old)

    async def _retrying(self, task: str, attempt: Callable[[], Awaitable[Result]]) -> Result:
        seconds = self._settings.timeout
        retries = self._settings.retries
        try:
            async with asyncio.timeout(seconds):
                for tries in range(retries + 1):
                    failures = self._failures
                    try:
                        return await attempt()
                    except ServerError as failure:
                        if tries == retries or failure.status in (400, 401, 403, 422):
                            raise
                        if self._failures == failures == self._failures_at_sync:
                            log.warning("vLLM at %s: %s. Trying again.", self.name, failure)
                        # Requests that fail together count as one failure.
                        if self._failures == failures:
                            self._failures += 1
                    await asyncio.sleep(min(2**tries, MAX_BACKOFF_SECONDS))
        except ServerError as failure:
            raise RunError(
                f"vLLM at {self.name} did not {task} in {tries + 1} {'tries' if tries else 'try'} "
                f"(see vllm.retries): {failure}"
            ) from failure
        except TimeoutError:
            pass
        raise RunError(f"vLLM at {self.name} did not {task} within vllm.timeout = {seconds:g} s.")

    async def _switch_to(self, update: WeightUpdate) -> None:
        failures = self._failures
        to_abort = [r for r in self._in_flight.requests if not (r.has_labels or r.has_grammar)]
        await self._in_flight.abort(to_abort)
        if update.kind == "all":
            await self._finish_unlabelled_requests()
            await self._weights.reload_all(update)
        # These checks would queue behind the replies that are left, and so wait for them.
        may_have_restarted = failures != self._failures_at_sync
        if may_have_restarted or not self._in_flight.requests:
            await self._weights.check_fingerprint(update)
            self._gives_labels = update.kind == "all" and await self._completions.gives_labels(
                update.ids, self._weights.fields(update)
            )
        self._update = update
        self._failures_at_sync = failures

    async def _finish_unlabelled_requests(self) -> None:
        left = [sent for sent in self._in_flight.requests if not sent.has_labels]
        if left and not self._has_warned_of_waiting:
            self._has_warned_of_waiting = True
            log.warning(
                "Weight syncs wait for replies with structured output, because vLLM at %s does not "
                "say which weights sampled each token. Start it with --enable-scale-out.",
                self.name,
            )
        await all_ended(left)

    async def _complete_in_grammar(self, request: Request) -> Completion:
        """vLLM does not say that llguidance gave up, so only a request without it can show that."""
        for _ in range(GRAMMAR_TRIES):
            try:
                return await self._complete(PartialReply(request))
            except ServerError as failure:
                if failure.status not in (400, 500):
                    raise
                cause = f"vLLM samples this prompt only without them ({failure}); see its log"
            await self._complete(PartialReply(replace(request, grammar=None, max_tokens=1)))
        return Completion([], [], cut_off=True, grammar_error=cause)

    async def _complete(self, reply: PartialReply) -> Completion:
        """Sample the rest of the reply. After a failure, it still has the parts that came whole."""
        max_tokens = reply.request.max_tokens
        while True:
            choice, versions = await self._sample(reply.rest())
            reply.add(choice, versions)
            completion = reply.completion()
            length = len(completion.ids)
            is_whole = not completion.cut_off or length == max_tokens
            ended_early = not is_whole and choice.finish_reason != "abort"
            if ended_early or not length == len(completion.logprobs) == len(completion.versions):
                raise RunError(
                    f"vLLM at {self.name} cut a reply at {length} of {max_tokens} tokens; "
                    "start it with --generation-config vllm."
                )
            if not all(p is not None and p > LOGPROB_FLOOR for p in completion.logprobs):
                raise RunError(NON_FINITE_LOGITS)
            if is_whole:
                return completion

    async def _sample(self, request: Request) -> tuple[Choice, list[int]]:
        """One answer of the server, and the version that sampled each of its tokens."""
        async with self._sync_lock:
            update = self._update
            assert update is not None
            if self._failures != self._failures_at_sync:
                await self._weights.load_adapter(update)
                await self._switch_to(update)
        sent = SentRequest(update.name, self._gives_labels, request.grammar is not None)
        fields = self._weights.fields(update) | {"request_id": sent.id}
        with self._in_flight.holding(sent):
            choice = await self._completions.sample(request, fields, sent.has_labels)
            reason = choice.finish_reason
            if reason not in ("stop", "length") and not (reason == "abort" and sent.is_aborted):
                raise ServerError(f"it ended a reply with {reason!r}")
            if sent.has_labels:
                return choice, [self._weights.version_of(label, update) for label in choice.labels]
            version = update.version
            # A request cannot ask for the full weights by name, so they may have changed.
            if update.kind == "all":
                version = await self._weights.current_version(update)
            return choice, [version] * len(choice.ids)
