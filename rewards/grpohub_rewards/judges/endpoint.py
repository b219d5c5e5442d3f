"""A judge behind an OpenAI-compatible endpoint."""

import base64
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import grpohub as gh
from grpohub_rewards.judges.parsing import from_reply
from grpohub_rewards.judges.verdicts import (
    JudgeFailed,
    Picture,
    Prompt,
    Token,
    TooLong,
    VerdictProbs,
)

REQUEST = {"temperature": 0, "max_completion_tokens": 16, "logprobs": True, "top_logprobs": 20}


class Endpoint:
    def __init__(self, client: gh.ChatClient, concurrency: int, request: Mapping[str, Any]) -> None:
        self._client = client
        # TOML has no null, so `false` leaves a field out.
        fields = {**REQUEST, **request}
        if not fields["logprobs"]:
            fields["top_logprobs"] = False
        self._fields = {k: v for k, v in fields.items() if v is not False and v is not None}
        self.concurrency = concurrency
        self._slots = threading.Semaphore(concurrency)

    def ask(self, prompt: Prompt, verdicts: Sequence[str]) -> VerdictProbs:
        try:
            return from_reply(*self._complete(prompt), verdicts)
        except gh.ChatClient.Error as error:
            if error.context_exceeded:
                raise TooLong(str(error)) from None
            raise JudgeFailed(str(error)) from None
        except (AttributeError, TypeError) as error:
            raise JudgeFailed(f"its response cannot be read: {error}") from None

    def _complete(self, prompt: Prompt) -> tuple[str, list[Token], bool]:
        has_picture = any(isinstance(part, Picture) for part in prompt)
        content = list(map(_part, prompt)) if has_picture else "".join(map(str, prompt))
        with self._slots:
            choice = self._client.complete([{"role": "user", "content": content}], self._fields)
        tokens = [
            Token(t.token, [(r.token, math.exp(r.logprob)) for r in t.top_logprobs or ()])
            for t in (choice.logprobs and choice.logprobs.content) or ()
        ]
        text = self._client.redact(choice.message.content or "")
        return text, tokens, choice.finish_reason != "length"


def _part(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    data = base64.b64encode(part.data).decode()
    return {"type": "image_url", "image_url": {"url": f"data:{part.media_type};base64,{data}"}}
