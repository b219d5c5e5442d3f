"""A client for an OpenAI-compatible endpoint, for judges and for `grpohub eval --url`."""

import functools
import os
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote_plus

from grpohub.api.errors import RunError, UsageError
from grpohub.api.open_files import max_connections
from grpohub.api.values import Message

KEY_VARIABLE = "OPENAI_API_KEY"
SHOWN_CHARACTERS = 400
SHORTEST_SECRET = 4
"""A stand-in key such as "x" is no secret, and hiding it would garble every reply."""

_URL = re.compile(r"https?://([^/\s]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?([/?]\S*)?")
_SECRET_IN_URL = re.compile(r"(?:://[^/@:]*:|[?&][\w-]+=)([^/@&]+)")
_CONTEXT_EXCEEDED = re.compile(r"context[ _](length|size|window)|maximum model length", re.I)


@functools.cache
def _connection_slots() -> threading.Semaphore:
    """All clients share these, because the limit on open files is the whole process's."""
    return threading.Semaphore(max_connections())


class ChatClient:
    """Asks for chat completions, from any thread. It retries with back-off and Retry-After."""

    class Error(RunError):
        """A request failed. The message quotes the server, without any credentials."""

        def __init__(self, message: str, context_exceeded: bool = False) -> None:
            super().__init__(message)
            self.context_exceeded = context_exceeded
            """Whether the server refused the request as too long for its model."""

    def __init__(
        self,
        url: str,
        model: str,
        *,
        key_variable: str = KEY_VARIABLE,
        retries: int = 3,
        timeout: float = 60.0,
    ) -> None:
        """The key is read from the environment variable `key_variable`."""
        import openai

        if not _URL.fullmatch(url):
            raise UsageError("an endpoint's `url` looks like http://127.0.0.1:8000/v1.")
        key = os.environ.get(key_variable, "").strip()
        if not key and key_variable != KEY_VARIABLE:
            # The name is not shown, in case it is the key itself.
            raise UsageError(
                "`key_variable` names an environment variable that holds the endpoint's key, and "
                "there is no such variable."
            )
        # The package would append its route to a query, such as Azure's `api-version`.
        base_url, _, query = url.partition("?")
        self._client = openai.OpenAI(
            base_url=base_url,
            default_query=dict(parse_qsl(query, keep_blank_values=True)),
            # A server without keys takes any, and the package insists on one.
            api_key=key or "none",
            max_retries=retries,
            timeout=timeout,
        )
        self._slots = _connection_slots()
        self._model = model
        self._key_variable = key_variable
        in_url = _SECRET_IN_URL.findall(url)
        secrets = [key, *in_url, *map(unquote_plus, in_url)]
        self._secrets = [secret for secret in secrets if len(secret) >= SHORTEST_SECRET]

    def complete(self, messages: Sequence[Message], fields: Mapping[str, Any]) -> Any:
        """The response's first choice, as the `openai` package gives it.

        `fields` are added to the request's body. Content that comes in parts is joined as text.
        """
        untyped: Any = list(messages)
        try:
            with self._slots:
                response = self._client.chat.completions.create(
                    model=self._model, messages=untyped, extra_body=dict(fields)
                )
        except Exception as error:
            raise self._failure(error) from None
        if not getattr(response, "choices", None):
            shown = self.redact(str(response))[:80]
            raise self.Error(
                f"its response is no chat completion: {shown!r}. The URL often ends in /v1."
            )
        choice = response.choices[0]
        message: Any = getattr(choice, "message", None)
        if isinstance(getattr(message, "content", None), list):
            parts = [part for part in message.content if isinstance(part, dict)]
            message.content = "".join(p.get("text", "") for p in parts if p.get("type") == "text")
        return choice

    def redact(self, text: str) -> str:
        """The text without the key and the URL's credentials, which servers may quote."""
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text

    def close(self) -> None:
        self._client.close()

    def _failure(self, error: Exception) -> "ChatClient.Error":
        status = getattr(error, "status_code", None)
        message = self.redact(f"{type(error).__name__}: {error}")[:SHOWN_CHARACTERS]
        if status == 401:
            message += f" The key is read from {self._key_variable}."
        is_refused = status in (400, 413)
        return self.Error(message, is_refused and bool(_CONTEXT_EXCEEDED.search(str(error))))
