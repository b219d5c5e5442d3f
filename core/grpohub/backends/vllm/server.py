"""One server: syncing weights to it, verifying them, and sampling from them."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from grpohub.backends.vllm.checksum_verifier import ChecksumVerifier
from grpohub.backends.vllm.checksums import ExpectedChecksums, WeightLayout
from grpohub.backends.vllm.connection import Connection, ServerError
from grpohub.backends.vllm.fingerprint import Fingerprint, mean_difference
from grpohub.backends.vllm.images import ImageRequests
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
# A server's defaults, or its model's, would make it sample from a policy other than the trainer's.
_NEUTRAL_SAMPLING = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,
}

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
        self._seeded = seeded
        self._images = images
        self._no_grammars = no_grammars
        self._update: WeightUpdate | None = None
        self._failures = 0
        self._failures_at_sync = 0
        """While this lags `_failures`, the server may have restarted, so weights are resent."""
        self._sync_lock = asyncio.Lock()
        self._request_ended = asyncio.Event()
        self._in_flight = Counter[WeightUpdate]()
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
            async with self._sync_lock:
                await self._load_weights(update)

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
            return await self._retrying("sample", lambda: self._complete(request))
        if self._no_grammars:
            raise UsageError(self._no_grammars)
        completion = await self._retrying("sample", lambda: self._complete_in_grammar(request))
        if completion.grammar_error:
            return completion
        # A server does not return its masks, so they are computed again.
        matcher = await asyncio.to_thread(request.grammar.follow, completion.ids)
        return replace(completion, masks=matcher.masks, grammar_error=matcher.error)

    async def unload_adapters(self, everything: bool = False) -> None:
        for old in list(self._adapters):
            if everything or (old is not self._update and not self._in_flight[old]):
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

    async def _load_weights(self, update: WeightUpdate) -> None:
        failures = self._failures
        if update.kind == "adapter":
            await self._load_adapter(update)
        elif update.kind == "all":
            await self._reload_all_weights(update)
            await self._check_checksums(update)
            await self._connection.post("/update_weight_version", new_version=update.name)
        await self._check_fingerprint(update)
        self._update = update
        self._failures_at_sync = failures
        await self.unload_adapters()

    async def _reload_all_weights(self, update: WeightUpdate) -> None:
        post = self._connection.post
        # Requests in flight finish first, so that no completion mixes two versions.
        while self._in_flight.total():
            self._request_ended.clear()
            await self._request_ended.wait()
        rpc = {"method": "reload_weights", "kwargs": {"weights_path": str(update.folder)}}
        try:
            # A pause clears the KV cache, whose memory the reload needs on a full GPU.
            await self._connection.post_query("/pause", mode="wait")
            await self._call_with_folder(update, post("/collective_rpc", **rpc))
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
        """The server's log-probs of the fixed text, from one-token completions.

        With LoRA, asking for `prompt_logprobs` instead can crash a busy server.
        """
        ids = update.ids
        body = {"max_tokens": 1, "temperature": 1.0, "logprobs": 0}
        prompts = [ids[:end] for end in range(1, len(ids))]
        choices = await self._post_completions(
            update, prompt=prompts, logprob_token_ids=list(set(ids)), **body
        )
        rows = {choice["index"]: choice["logprobs"]["top_logprobs"][0] for choice in choices}
        return np.array([rows[n][f"token_id:{token}"] for n, token in enumerate(ids[1:])])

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
                return await self._complete(request)
            except ServerError as failure:
                if failure.status not in (400, 500):
                    raise
                cause = f"vLLM samples this prompt only without them ({failure}); see its log"
            await self._complete(replace(request, grammar=None, max_tokens=1))
        return Completion([], [], cut_off=True, grammar_error=cause)

    async def _complete(self, request: Request) -> Completion:
        # A new adapter loads beside the old one, so only other changes make requests wait.
        assert self._update is not None
        if self._update.kind == "all" or self._failures != self._failures_at_sync:
            async with self._sync_lock:
                if self._failures != self._failures_at_sync:
                    await self._load_weights(self._update)
        update = self._update
        self._in_flight[update] += 1
        try:
            choice, logprobs = await self._sample(update, request)
            if update.kind == "all":
                await self._check_weight_version(update)
        finally:
            self._in_flight -= Counter([update])
            self._request_ended.set()
        return self._completion(request, choice, logprobs, update.version)

    async def _sample(
        self, update: WeightUpdate, request: Request
    ) -> tuple[dict[str, Any], list[float]]:
        """The server's choice, and the log-probs of its tokens."""
        prompt = request.prompt
        sampling: dict[str, Any] = {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed if self._seeded else None,
            "stop_token_ids": sorted(request.stop_ids),
            "stop": list(request.stop_strings.texts) if request.stop_strings else [],
            # A stop string may spell a special token.
            "skip_special_tokens": False,
            "logprobs": 0,
        }
        if request.grammar:
            sampling["structured_outputs"] = {"grammar": request.grammar.lark}
        if not prompt.images:
            (choice,) = await self._post_completions(update, prompt=prompt.ids, **sampling)
            return choice, choice["logprobs"]["token_logprobs"]
        assert self._images is not None
        choice = await self._images.generate(
            prompt, sampling_params=_NEUTRAL_SAMPLING | sampling, **self._weights_fields(update)
        )
        return choice, [token["logprob"] for token in choice["logprobs"]["content"]]

    async def _check_weight_version(self, update: WeightUpdate) -> None:
        """Raise if the full weights have changed, which a request cannot ask for by name."""
        label = (await self._connection.get("/weight_info"))["weight_version"]
        if label.startswith("grpohub-") and label != update.name:
            raise self._stale_error(
                update, "another run has given it weights; use a server for each"
            )
        if label != update.name:
            raise ServerError("it has been restarted")

    async def _post_completions(self, update: WeightUpdate, **body: Any) -> list[dict[str, Any]]:
        answer = await self._connection.post(
            "/v1/completions",
            return_token_ids=True,
            return_tokens_as_token_ids=True,
            **self._weights_fields(update),
            **_NEUTRAL_SAMPLING,
            **body,
        )
        return answer["choices"]

    def _weights_fields(self, update: WeightUpdate) -> dict[str, str]:
        """The fields of a request that select these weights, and only what is cached for them."""
        model = update.name if update.kind == "adapter" else self._model
        return {"model": model, "cache_salt": update.name}

    def _completion(
        self, request: Request, choice: dict[str, Any], logprobs: list[float], version: int
    ) -> Completion:
        completion = request.completion(choice["token_ids"], logprobs, version)
        length = len(completion.ids)
        if choice["finish_reason"] not in ("stop", "length"):
            raise ServerError(f"it ended a reply with {choice['finish_reason']!r}")
        ended_early = completion.cut_off and length != request.max_tokens
        if ended_early or length != len(completion.logprobs):
            raise RunError(
                f"vLLM at {self.name} cut a reply at {length} of {request.max_tokens} tokens; "
                "start it with --generation-config vllm."
            )
        if not all(value is not None and value > LOGPROB_FLOOR for value in completion.logprobs):
            raise RunError(NON_FINITE_LOGITS)
        return completion
