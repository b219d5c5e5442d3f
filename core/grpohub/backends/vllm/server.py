"""One server: syncing weights to it, verifying them, and sampling from them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from grpohub.backends.vllm.checksum_verifier import ChecksumVerifier
from grpohub.backends.vllm.checksums import ExpectedChecksums, WeightLayout
from grpohub.backends.vllm.completions import Choice, Completions, PartialReply
from grpohub.backends.vllm.connection import Connection, ServerError
from grpohub.backends.vllm.fingerprint import Fingerprint, mean_difference
from grpohub.backends.vllm.images import ImageRequests
from grpohub.backends.vllm.in_flight import InFlight, SentRequest, all_ended
from grpohub.config.schema import Vllm
from grpohub.errors import RunError, UsageError
from grpohub.types.sampling import NON_FINITE_LOGITS, Completion, Request, Result

log = logging.getLogger(__name__)

GRAMMAR_TRIES = 2
"""The second try tells a grammar that always fails from a fault that has passed."""
MAX_BACKOFF_SECONDS = 30
RESUMING_SECONDS = 5
LOGPROB_FLOOR = -9999.0
"""What vLLM reports for a log-prob that is not finite."""
LOADING = "loading"
"""The server's label of its weights during a reload, and after one that failed."""

UpdateKind = Literal["adapter", "all", "served"]
"""What is sent: an adapter, all weights, or nothing, because the server's own model is used."""


@dataclass(frozen=True, eq=False)
class WeightUpdate:
    """One version of the weights, as it is sent to the servers."""

    version: int
    kind: UpdateKind
    folder: Path
    """Its name is new each time, so that nothing cached for other weights is found under it."""
    ids: list[int]
    fingerprint: Fingerprint | None = None
    """What the trainer computes for `ids` under these weights. A throw-away adapter has none."""
    checksums: Mapping[WeightLayout, Mapping[str, ExpectedChecksums]] = field(default_factory=dict)
    """With all weights, what a server with each layout should report for them."""

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}-{self.folder.name}"


class Server:
    """The client of one vLLM server. All of its methods run on one event loop."""

    def __init__(
        self,
        connection: Connection,
        model: str,
        settings: Vllm,
        layout: WeightLayout,
        max_difference: float,
        seeded: bool,
        images: ImageRequests | None,
        no_grammars: str | None,
    ) -> None:
        """`no_grammars` is the error for a grammar, if the server cannot follow one."""
        self.layout = layout
        self._connection = connection
        self._model = model
        self._settings = settings
        self._verifier = ChecksumVerifier(layout)
        self._max_difference = max_difference
        self._completions = Completions(connection, seeded, images)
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
        self._versions: dict[str, int] = {}
        """The version for each label that this run has given the server's weights."""
        self._adapters: list[WeightUpdate] = []

    @property
    def name(self) -> str:
        return self._connection.name

    @property
    def updates(self) -> set[WeightUpdate | None]:
        """The updates whose folders the server may still read."""
        return {self._update, *self._adapters}

    async def sync_weights(self, update: WeightUpdate) -> None:
        async def attempt() -> None:
            # A new adapter loads beside the old one, so requests go on meanwhile.
            await self._load_adapter(update)
            async with self._sync_lock:
                await self._switch_to(update)
            await self.unload_adapters()

        await self._retrying(f"take version {update.version} of the weights", attempt)

    async def try_adapter(self, adapter: WeightUpdate) -> Fingerprint:
        """The server's fingerprint under an adapter that it holds only for this call."""

        async def attempt() -> Fingerprint:
            await self._load_adapter(adapter)
            return await self._fingerprint(adapter)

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
        for old in list(self._adapters):
            if everything or (old is not self._update and old.name not in in_use):
                self._adapters.remove(old)
                # The call fails if a restart has already unloaded the adapter.
                with contextlib.suppress(ServerError):
                    await self._connection.post("/v1/unload_lora_adapter", lora_name=old.name)

    async def _retrying(self, task: str, attempt: Callable[[], Awaitable[Result]]) -> Result:
        name = self.name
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
                            log.warning("vLLM at %s: %s. Trying again.", name, failure)
                        # Requests that fail together count as one failure.
                        if self._failures == failures:
                            self._failures += 1
                    await asyncio.sleep(min(2**tries, MAX_BACKOFF_SECONDS))
        except ServerError as failure:
            raise RunError(
                f"vLLM at {name} did not {task} in {tries + 1} {'tries' if tries else 'try'} "
                f"(see vllm.retries): {failure}"
            ) from failure
        except TimeoutError:
            pass
        raise RunError(f"vLLM at {name} did not {task} within vllm.timeout = {seconds:g} s.")

    async def _switch_to(self, update: WeightUpdate) -> None:
        failures = self._failures
        to_abort = [r for r in self._in_flight.requests if not (r.has_labels or r.has_grammar)]
        await self._in_flight.abort(to_abort)
        if update.kind == "all":
            await self._finish_unlabelled_requests()
            await self._reload_all_weights(update)
        # These checks would queue behind the replies that are left, and so wait for them.
        may_have_restarted = failures != self._failures_at_sync
        if may_have_restarted or not self._in_flight.requests:
            await self._check_fingerprint(update)
            self._gives_labels = update.kind == "all" and await self._completions.gives_labels(
                update.ids, self._weights_fields(update)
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

    async def _reload_all_weights(self, update: WeightUpdate) -> None:
        post = self._connection.post
        rpc = {"method": "reload_weights", "kwargs": {"weights_path": str(update.folder)}}
        try:
            # This preempts the running requests, so the new weights compute their KV cache again.
            await self._connection.post_query("/pause", mode="keep", clear_cache="true")
            await post("/update_weight_version", new_version=LOADING)
            await self._call_with_folder(update, post("/collective_rpc", **rpc))
            await self._check_checksums(update)
            self._versions[update.name] = update.version
            await post("/update_weight_version", new_version=update.name)
            await post("/resume")
        except BaseException:
            # The server may outlive the run, and it answers no request while it is paused.
            with contextlib.suppress(ServerError, TimeoutError):
                await asyncio.wait_for(post("/resume"), RESUMING_SECONDS)
            raise

    async def _check_checksums(self, update: WeightUpdate) -> None:
        found = (await self._connection.post("/weight_checker", action="checksum"))["checksums"]
        if mismatch := self._verifier.mismatch(found, update.checksums[self.layout]):
            advice = "Look in its log for weights that it did not load"
            raise self._stale_error(update, f"{mismatch}. {advice}")

    async def _check_fingerprint(self, update: WeightUpdate) -> None:
        assert update.fingerprint is not None
        difference = mean_difference(await self._fingerprint(update), update.fingerprint)
        if not difference <= self._max_difference:
            raise self._stale_error(
                update,
                f"its log-probs differ from the trainer's by {difference:.2g}, "
                "so it holds other weights",
            )

    async def _load_adapter(self, update: WeightUpdate) -> None:
        if update.kind != "adapter":
            return
        if update not in self._adapters:
            self._adapters.append(update)
        body = {"lora_name": update.name, "lora_path": str(update.folder), "load_inplace": False}
        # PEFT saves the LoRA weights of experts fused. vLLM reads this only for such weights.
        body["is_3d_lora_weight"] = True
        try:
            call = self._connection.post("/v1/load_lora_adapter", **body)
            await self._call_with_folder(update, call)
        except ServerError:
            # An earlier try may have loaded it.
            if await self._adapter_path(update) is None:
                raise
        # Each version has a name and a folder of its own, so no earlier adapter can pass for it.
        path = await self._adapter_path(update)
        if path != str(update.folder):
            cause = f"it has read the adapter from {path}, not from {update.folder}"
            if path is None:
                cause = "it has accepted the adapter, but does not list it"
            advice = "If a proxy is in front of several servers, name each in sampling.url"
            raise self._stale_error(update, f"{cause}. {advice}")

    async def _fingerprint(self, update: WeightUpdate) -> Fingerprint:
        return await self._completions.fingerprint(update.ids, self._weights_fields(update))

    async def _adapter_path(self, update: WeightUpdate) -> str | None:
        """Where the server has read the adapter from, or None if it does not have it."""
        cards = (await self._connection.get("/v1/models"))["data"]
        return next((card["root"] for card in cards if card["id"] == update.name), None)

    async def _call_with_folder(self, update: WeightUpdate, call: Awaitable[Any]) -> None:
        try:
            await call
        except ServerError as failure:
            if failure.status is None:
                raise
            advice = f"It must see {update.folder} under that path; see vllm.folder."
            raise ServerError(f"{failure} {advice}", failure.status) from failure

    def _stale_error(self, update: WeightUpdate, cause: str) -> RunError:
        return RunError(
            f"vLLM at {self.name} lacks version {update.version} of the weights: {cause}."
        )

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
                await self._load_adapter(update)
                await self._switch_to(update)
        sent = SentRequest(update.name, self._gives_labels, request.grammar is not None)
        fields = self._weights_fields(update) | {"request_id": sent.id}
        with self._in_flight.holding(sent):
            choice = await self._completions.sample(request, fields, sent.has_labels)
            reason = choice.finish_reason
            if reason not in ("stop", "length") and not (reason == "abort" and sent.is_aborted):
                raise ServerError(f"it ended a reply with {reason!r}")
            if sent.has_labels:
                return choice, [self._version_of(label, update) for label in choice.labels]
            version = update.version
            # A request cannot ask for the full weights by name, so they may have changed.
            if update.kind == "all":
                label = (await self._connection.get("/weight_info"))["weight_version"]
                version = self._version_of(label, update)
            return choice, [version] * len(choice.ids)

    def _version_of(self, label: str, update: WeightUpdate) -> int:
        if label in self._versions:
            return self._versions[label]
        if label.startswith("grpohub-"):
            raise self._stale_error(
                update, "another run has given it weights; use a server for each"
            )
        raise ServerError("a reload has failed" if label == LOADING else "it has been restarted")

    def _weights_fields(self, update: WeightUpdate) -> dict[str, str]:
        """The fields of a request that select these weights, and only what is cached for them."""
        model = update.name if update.kind == "adapter" else self._model
        return {"model": model, "cache_salt": update.name}
