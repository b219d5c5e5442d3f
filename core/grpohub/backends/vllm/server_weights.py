"""Loading weights into one server, and verifying that it holds them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from grpohub.backends.vllm.checksum_verifier import ChecksumVerifier
from grpohub.backends.vllm.checksums import ExpectedChecksums, WeightLayout
from grpohub.backends.vllm.completions import Completions
from grpohub.backends.vllm.connection import Connection, ServerError
from grpohub.backends.vllm.fingerprint import Fingerprint, mean_difference
from grpohub.errors import RunError

RESUMING_SECONDS = 5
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


class ServerWeights:
    """The weights that this run has given one server. `Server` decides when they may change."""

    def __init__(
        self,
        connection: Connection,
        completions: Completions,
        model: str,
        layout: WeightLayout,
        max_difference: float,
    ) -> None:
        self.layout = layout
        self.adapters: list[WeightUpdate] = []
        self._connection = connection
        self._completions = completions
        self._model = model
        self._verifier = ChecksumVerifier(layout)
        self._max_difference = max_difference
        self._versions: dict[str, int] = {}
        """The version for each label that this run has given the server's weights."""

    def fields(self, update: WeightUpdate) -> dict[str, str]:
        """The fields of a request that select these weights, and only what is cached for them."""
        model = update.name if update.kind == "adapter" else self._model
        return {"model": model, "cache_salt": update.name}

    async def load_adapter(self, update: WeightUpdate) -> None:
        if update.kind != "adapter":
            return
        if update not in self.adapters:
            self.adapters.append(update)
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

    async def unload_adapter(self, update: WeightUpdate) -> None:
        self.adapters.remove(update)
        # The call fails if a restart has already unloaded the adapter.
        with contextlib.suppress(ServerError):
            await self._connection.post("/v1/unload_lora_adapter", lora_name=update.name)

    async def reload_all(self, update: WeightUpdate) -> None:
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

    async def fingerprint(self, update: WeightUpdate) -> Fingerprint:
        return await self._completions.fingerprint(update.ids, self.fields(update))

    async def check_fingerprint(self, update: WeightUpdate) -> None:
        assert update.fingerprint is not None
        difference = mean_difference(await self.fingerprint(update), update.fingerprint)
        if not difference <= self._max_difference:
            raise self._stale_error(
                update,
                f"its log-probs differ from the trainer's by {difference:.2g}, "
                "so it holds other weights",
            )

    async def current_version(self, update: WeightUpdate) -> int:
        label = (await self._connection.get("/weight_info"))["weight_version"]
        return self.version_of(label, update)

    def version_of(self, label: str, update: WeightUpdate) -> int:
        if label in self._versions:
            return self._versions[label]
        if label.startswith("grpohub-"):
            raise self._stale_error(
                update, "another run has given it weights; use a server for each"
            )
        raise ServerError("a reload has failed" if label == LOADING else "it has been restarted")

    async def _check_checksums(self, update: WeightUpdate) -> None:
        found = (await self._connection.post("/weight_checker", action="checksum"))["checksums"]
        if mismatch := self._verifier.mismatch(found, update.checksums[self.layout]):
            advice = "Look in its log for weights that it did not load"
            raise self._stale_error(update, f"{mismatch}. {advice}")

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
        name = self._connection.name
        return RunError(f"vLLM at {name} lacks version {update.version} of the weights: {cause}.")
