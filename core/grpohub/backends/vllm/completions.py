"""The requests that make a server sample, and putting a reply together from its parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from grpohub.backends.vllm.connection import Connection, ServerError
from grpohub.backends.vllm.fingerprint import Fingerprint
from grpohub.backends.vllm.images import GENERATE, ImageRequests
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion, Request
from grpohub.types.seeds import derive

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

Fields = Mapping[str, str]
"""The fields of a request that select the weights, and that name the request."""


class Choice(NamedTuple):
    """What the server sampled for one request."""

    ids: list[int]
    logprobs: list[float]
    finish_reason: str
    labels: list[str]
    """The server's label of the weights that sampled each id, if it was asked for them."""


@dataclass
class PartialReply:
    """The tokens of a reply so far. A weight sync may abort its request, and another goes on."""

    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def add(self, choice: Choice, versions: list[int]) -> None:
        self.ids += choice.ids
        self.logprobs += choice.logprobs
        self.versions += versions

    def rest(self) -> Request:
        """The request for the tokens that are still to come."""
        request = self.request
        if not self.ids:
            return request
        return replace(
            request,
            prompt=request.prompt.extended(self.ids),
            max_tokens=request.max_tokens - len(self.ids),
            # The first seed would repeat the random numbers that chose the tokens so far.
            seed=derive(request.seed, len(self.ids)),
        )

    def completion(self) -> Completion:
        """The reply up to its first stop string, which may lie across two parts."""
        return self.request.completion(self.ids, self.logprobs, self.versions)


def engine_ids(request_id: str) -> list[str]:
    """The names under which the server's engine knows a request, one for each route."""
    return [f"cmpl-{request_id}-0", f"generate-tokens-{request_id}"]


class Completions:
    """Samples from one server, by the route that each request needs."""

    def __init__(self, connection: Connection, seeded: bool, images: ImageRequests | None) -> None:
        self._connection = connection
        self._seeded = seeded
        self._images = images

    async def sample(self, request: Request, fields: Fields, with_labels: bool) -> Choice:
        prompt = request.prompt
        sampling = self._sampling_params(request)
        if not (prompt.images or with_labels):
            (choice,) = await self._post_completions(prompt=prompt.ids, **sampling, **fields)
            logprobs = choice["logprobs"]["token_logprobs"]
            return Choice(choice["token_ids"], logprobs, choice["finish_reason"], [])
        body = {"sampling_params": _NEUTRAL_SAMPLING | sampling, **fields}
        if prompt.images:
            assert self._images is not None
            choice = await self._images.generate(prompt, **body)
        else:
            answer = await self._connection.post(GENERATE, token_ids=prompt.ids, **body)
            (choice,) = answer["choices"]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        spans = choice.get("weight_versions") or []
        labels = [span["version"] for span in spans for _ in range(span["start"], span["end"])]
        return Choice(choice["token_ids"], logprobs, choice["finish_reason"], labels)

    async def gives_labels(self, ids: list[int], fields: Fields) -> bool:
        """Whether the server says which weights sampled each token. It needs --enable-scale-out."""
        request = Request(ModelInput(ids), 1, temperature=0.0, seed=0, stop_ids=frozenset())
        try:
            return bool((await self.sample(request, fields, with_labels=True)).labels)
        except ServerError as failure:
            if failure.status not in (403, 404):
                raise
            return False

    async def fingerprint(self, ids: list[int], fields: Fields) -> Fingerprint:
        """The server's log-probs of the fixed text, from one-token completions.

        With LoRA, asking for `prompt_logprobs` instead can crash a busy server.
        """
        body = {"max_tokens": 1, "temperature": 1.0, "logprobs": 0, **fields}
        prompts = [ids[:end] for end in range(1, len(ids))]
        choices = await self._post_completions(
            prompt=prompts, logprob_token_ids=list(set(ids)), **body
        )
        rows = {choice["index"]: choice["logprobs"]["top_logprobs"][0] for choice in choices}
        return np.array([rows[n][f"token_id:{token}"] for n, token in enumerate(ids[1:])])

    def _sampling_params(self, request: Request) -> dict[str, Any]:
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
        return sampling

    async def _post_completions(self, **body: Any) -> list[dict[str, Any]]:
        answer = await self._connection.post(
            "/v1/completions",
            return_token_ids=True,
            return_tokens_as_token_ids=True,
            **_NEUTRAL_SAMPLING,
            **body,
        )
        return answer["choices"]
