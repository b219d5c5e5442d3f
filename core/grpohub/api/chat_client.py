"""A client for an OpenAI-compatible endpoint, for judges and for `grpohub eval --url`."""

import functools
import logging
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote_plus, urlsplit

from grpohub.api import chat_failures, chat_images
from grpohub.errors import RunError, UsageError
from grpohub.isolation.call_context import pause_timeout
from grpohub.isolation.open_files import max_connections
from grpohub.secrets.redaction import HIDDEN, MIN_LENGTH, redact, remember_secrets
from grpohub.types.image_parts import image_parts
from grpohub.types.messages import MessageDict

log = logging.getLogger(__name__)

KEY_VARIABLE = "OPENAI_API_KEY"
OPENAI_URL = "https://api.openai.com/v1"
RATE_LIMIT_SECONDS = 120
"""How long a request waits for a rate limit to lift. Providers count requests by the minute."""
RATE_LIMIT_PAUSE = 5
SHOWN_CHARACTERS = 400

_URL = re.compile(r"https?://([^/\s]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?([/?]\S*)?")


@functools.cache
def _connection_slots() -> threading.Semaphore:
    """All clients share these, because the limit on open files is the whole process's."""
    return threading.Semaphore(max_connections())


def same_server(first_url: str, second_url: str) -> bool:
    try:
        return urlsplit(first_url.lower())[:2] == urlsplit(second_url.lower())[:2]
    except ValueError:
        return False


def _read_key(variable: str, url: str) -> str:
    """The key in this variable. With none named, it is OpenAI's, if the URL is OpenAI's too."""
    if not variable:
        home = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
        return _read_key(KEY_VARIABLE, url) if same_server(url, home) else ""
    key = os.environ.get(variable, "").strip()
    if not key and variable != KEY_VARIABLE:
        # The name is not shown, in case it is the key itself.
        raise UsageError(
            "`key_variable` names an environment variable that holds the endpoint's key, and "
            "there is no such variable."
        )
    return key


class ChatClient:
    """Asks for chat completions, from any thread, and finds out why one fails."""

    class Error(RunError):
        """A request failed. The message quotes the server, without any credentials."""

        def __init__(
            self, message: str, context_exceeded: bool = False, cause: chat_failures.Cause = "setup"
        ) -> None:
            super().__init__(message)
            self.context_exceeded = context_exceeded
            """Whether the server refused the messages as too long for its model."""
            self.cause = cause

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
        key = _read_key(key_variable, url)
        # The package would append its route to a query, such as Azure's `api-version`.
        base_url, _, query = url.partition("?")
        self._client = openai.OpenAI(
            base_url=base_url,
            default_query=dict(parse_qsl(query, keep_blank_values=True)),
            # A server without keys takes any, and the package insists on one.
            api_key=key or "none",
            max_retries=retries,
            timeout=timeout,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"response": [chat_failures.restore_error_status]}
            ),
        )
        self._refused_fields: set[str] = set()
        self._probing = threading.Lock()
        self._closed = threading.Event()
        self._slots = _connection_slots()
        self._model = model
        self._key_variable = key_variable
        remember_secrets("endpoint", {"url": url, "api_key": key})
        # A gateway may take its key under any name, as Azure Functions does under `code`.
        values = [field.partition("=")[2] for field in query.split("&")]
        spellings = [*values, *map(unquote_plus, values)]
        self._query_values = [value for value in spellings if len(value) >= MIN_LENGTH]

    def complete(
        self,
        messages: Sequence[MessageDict],
        fields: Mapping[str, Any],
        optional: Mapping[str, Any] | None = None,
    ) -> Any:
        """The response's first choice, as the `openai` package gives it, with its `usage`.

        `fields` are added to the request's body, and so are those of `optional` that the server
        takes. Content that comes in parts is joined as text. Pictures are sent as data URIs.
        """
        try:
            messages = chat_images.with_data_uris(messages)
        except ValueError as error:
            raise self.Error(f"a message cannot be sent: {error}") from None
        extra = {k: v for k, v in (optional or {}).items() if k not in self._refused_fields}
        try:
            response = self._post(messages, {**extra, **fields})
        except Exception as error:
            if not chat_failures.is_rejection(error):
                raise self._failure(error) from None
            rejection = error
        else:
            return self._first_choice(response)
        # Providers word a rejection as they like, so only an experiment can tell its cause.
        short = chat_failures.shortened(messages)
        if self._accepts(short, {**extra, **fields}):
            self._check_takes_images(short, messages, {**extra, **fields}, rejection)
            overflowed = not chat_failures.is_filtered(rejection)
            raise self.Error(self._quote(rejection), overflowed, "messages")
        # Each probe that is accepted costs a reply, so one thread makes them for all.
        with pause_timeout(), self._probing:
            if self._refused_fields.isdisjoint(extra):
                self._find_refused_fields(short, fields, extra)
        if self._refused_fields.isdisjoint(extra):
            raise self._failure(rejection)
        return self.complete(messages, fields, extra)

    def _post(self, messages: Sequence[Any], body: Mapping[str, Any]) -> Any:
        """Send a request, and wait out a rate limit, which outlasts the package's own retries."""
        deadline = time.monotonic() + (RATE_LIMIT_SECONDS if self._client.max_retries else 0)
        while True:
            try:
                with self._slots:
                    return self._client.chat.completions.create(
                        model=self._model, messages=list(messages), extra_body=dict(body)
                    )
            except Exception as error:
                if not chat_failures.is_rate_limit(error) or time.monotonic() >= deadline:
                    raise
                with pause_timeout():
                    if self._closed.wait(RATE_LIMIT_PAUSE):
                        raise

    def _accepts(self, messages: Sequence[MessageDict], body: Mapping[str, Any]) -> bool:
        try:
            self._post(messages, body)
        except Exception as error:
            if chat_failures.is_rejection(error):
                return False
            raise self._failure(error) from None
        return True

    def _check_takes_images(
        self,
        short: Sequence[MessageDict],
        messages: Sequence[MessageDict],
        body: Mapping[str, Any],
        rejection: Exception,
    ) -> None:
        """A server that refuses pictures whatever they show says nothing about a reply."""
        count = len(image_parts(messages))
        if count and not self._accepts(chat_images.with_blank_images(short, messages), body):
            pictures = "picture" if count == 1 else f"{count} pictures"
            raise self.Error(
                f"it refuses the request's {pictures}, even when blank. Its model must take "
                f"pictures, of this size and number: {self._quote(rejection)}",
                cause="images",
            )

    def _find_refused_fields(
        self,
        messages: Sequence[MessageDict],
        fields: Mapping[str, Any],
        optional: Mapping[str, Any],
    ) -> None:
        """Remember the optional fields that make the server reject a request."""
        if not optional or not self._accepts(messages, fields):
            return
        accepted: dict[str, Any] = {}
        for name, value in optional.items():
            if self._accepts(messages, {**accepted, name: value, **fields}):
                accepted[name] = value
            else:
                self._refused_fields.add(name)
                log.info("%s refuses the field `%s`, so it is left out.", self._model, name)

    def _first_choice(self, response: Any) -> Any:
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
        if message is not None:
            choice.usage = response.usage
        return choice

    def redact(self, text: str) -> str:
        """The text without the key and the URL's credentials, which servers may quote."""
        text = redact(text)
        for value in self._query_values:
            text = text.replace(value, HIDDEN)
        return text

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _failure(self, error: Exception) -> "ChatClient.Error":
        message = self._quote(error)
        if getattr(error, "status_code", None) == 401:
            if self._key_variable:
                message += f" The key is read from {self._key_variable}."
            else:
                message += (
                    " Name the environment variable that holds this endpoint's key: as a judge's "
                    "option `key_variable`, or with compare's --key-variable."
                )
        is_transient = chat_failures.is_transient(error)
        return self.Error(message, cause="transient" if is_transient else "setup")

    def _quote(self, error: Exception) -> str:
        return self.redact(f"{type(error).__name__}: {error}")[:SHOWN_CHARACTERS]
