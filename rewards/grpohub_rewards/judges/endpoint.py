"""A judge behind an OpenAI-compatible endpoint."""

import base64
import math
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import grpohub as gh
from grpohub_rewards.judges.parsing import from_reply, request_for_form, verdict_label
from grpohub_rewards.judges.scores import request_for_scores, scores_from_reply
from grpohub_rewards.judges.verdicts import (
    CutOff,
    JudgeFailed,
    NoVerdict,
    Picture,
    Prompt,
    Rejected,
    Scores,
    Token,
    TooLong,
    VerdictProbs,
)

DEFAULT_FIELDS = {"temperature": 0, "logprobs": True, "top_logprobs": 20}
"""Reasoning models refuse some of these, and the client then leaves those out.

There is no token limit. A low one would cut reasoning off, and a server takes a high one out of
the context that is left for the reply.
"""
MIN_CUT_TOKENS = 500
"""No server cuts a prompt this short, so one that reports fewer tokens does not count them."""


class Endpoint:
    def __init__(self, client: gh.ChatClient, concurrency: int, request: Mapping[str, Any]) -> None:
        self._client = client
        # TOML has no null, so `false` leaves a field out.
        self._fields = {k: v for k, v in request.items() if v is not False and v is not None}
        self._optional = {k: v for k, v in DEFAULT_FIELDS.items() if k not in request}
        if not request.get("logprobs", True):
            self._optional.pop("top_logprobs", None)
        self.concurrency = concurrency
        self._slots = threading.Semaphore(concurrency)

    def ask(self, prompt: Prompt, verdicts: Sequence[str]) -> VerdictProbs:
        with _as_judges_errors():
            choice = self._complete(prompt, request_for_form(verdict_label(prompt)))
            return from_reply(self._text(choice, verdicts), _tokens(choice), verdicts, prompt)

    def score(self, prompt: Prompt, names: Sequence[str]) -> Scores:
        with _as_judges_errors():
            choice = self._complete(prompt, request_for_scores(verdict_label(prompt), names))
            return scores_from_reply(self._text(choice, ()), names, prompt)

    def _complete(self, prompt: Prompt, form: str) -> Any:
        """Ollama cuts a prompt that is too long, and only its count of tokens shows that."""
        prompt = (*prompt[:-1], f"{prompt[-1]}\n{form}")
        choice = self._send(prompt)
        if _has_too_few_tokens(choice, prompt):
            # Some servers leave cached tokens out of the count, and no cache has a new first line.
            uncached = self._send((f"{uuid.uuid4()}\n", *prompt))
            if _has_too_few_tokens(uncached, prompt):
                raise TooLong(
                    f"its server cut the prompt to {uncached.usage.prompt_tokens} tokens. Give it "
                    "a longer context, for Ollama with OLLAMA_CONTEXT_LENGTH."
                )
        return choice

    def _send(self, prompt: Prompt) -> Any:
        has_picture = any(isinstance(part, Picture) for part in prompt)
        content = list(map(_part, prompt)) if has_picture else "".join(map(str, prompt))
        messages = [{"role": "user", "content": content}]
        with self._slots:
            return self._client.complete(messages, self._fields, self._optional)

    def _text(self, choice: Any, verdicts: Sequence[str]) -> str:
        """The judge's whole answer. A part of one may name a verdict that it would not give."""
        if choice.finish_reason == "content_filter":
            raise Rejected("the provider's content filter stopped its answer")
        if refusal := choice.message.refusal:
            raise Rejected(f"it refused: {self._client.redact(refusal)[:80]!r}")
        text = self._client.redact(choice.message.content or "")
        if choice.finish_reason == "length" and text.strip() not in verdicts:
            has_limit = self._fields.keys() & {"max_tokens", "max_completion_tokens"}
            raise (NoVerdict if has_limit else CutOff)(
                "its answer was cut off: raise max_completion_tokens in its option `request`, or "
                "give its server a longer context."
            )
        return text


@contextmanager
def _as_judges_errors() -> Iterator[None]:
    try:
        yield
    except gh.ChatClient.Error as error:
        if error.context_exceeded:
            raise TooLong(str(error)) from None
        if error.cause in ("messages", "images"):
            raise Rejected(str(error)) from None
        raise JudgeFailed(str(error)) from None
    except (AttributeError, TypeError) as error:
        raise JudgeFailed(f"its response cannot be read: {error}") from None


def _has_too_few_tokens(choice: Any, prompt: Prompt) -> bool:
    """Tokenizers split text at white space, so a prompt has at least as many tokens as words."""
    tokens = getattr(choice.usage, "prompt_tokens", None) or 0
    words = sum(len(part.split()) for part in prompt if isinstance(part, str))
    return MIN_CUT_TOKENS <= tokens < words


def _tokens(choice: Any) -> list[Token]:
    return [
        Token(t.token, [(r.token, math.exp(r.logprob)) for r in t.top_logprobs or ()])
        for t in (choice.logprobs and choice.logprobs.content) or ()
    ]


def _part(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.media_type is None:
        return {"type": "image", "image": part.data}
    data = base64.b64encode(part.data).decode()
    return {"type": "image_url", "image_url": {"url": f"data:{part.media_type};base64,{data}"}}
