"""The connection to a Tinker server, with a time limit on every call and errors without the key."""

import os
import re
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from grpohub.api.errors import RunError, UsageError, did_you_mean

Result = TypeVar("Result")

KEY_VARIABLE = "TINKER_API_KEY"
CONNECT_SECONDS = 20
MAX_LISTED_MODELS = 8


class ServedModel(NamedTuple):
    name: str
    max_context: int | None


class Service:
    """A session on the server. `sdk` is the module `tinker`, and `client` its `ServiceClient`."""

    def __init__(self, url: str | None, timeout: float) -> None:
        self._key = _read_key()
        self.url = url
        self.timeout = timeout
        self.name = f"the Tinker server at {url}" if url else "the Tinker service"
        self._has_timed_out = False
        if url is not None:
            _check_reachable(url)
        self.sdk = _import_sdk()
        self.client = self.sdk.ServiceClient(base_url=url)
        try:
            self._session = self.call("start a session", lambda: self.client.holder)
            capabilities = self.call("list its models", self.client.get_server_capabilities)
        except RunError as error:
            raise UsageError(f"{error} Check {KEY_VARIABLE} and tinker.url.") from None
        self._models = [
            ServedModel(model.model_name, model.max_context_length)
            for model in capabilities.supported_models
            if model.model_name
        ]

    def find_model(self, name: str, advice: str) -> ServedModel:
        """SkyRL runs its one model under any name that it is given, so the name is checked here."""
        for model in self._models:
            if name in (model.name, str(Path(model.name).resolve())):
                return model
        names = [model.name for model in self._models]
        listed = ", ".join(names[:MAX_LISTED_MODELS])
        if len(names) > MAX_LISTED_MODELS:
            listed += f" and {len(names) - MAX_LISTED_MODELS} more"
        raise UsageError(
            f"{self.name} has no model {name!r}{did_you_mean(name, names, cutoff=0.8)} It has "
            f"{listed or 'none'}. {advice}"
        )

    def call(self, action: str, function: Callable[[], Result]) -> Result:
        """The result of a blocking call to the SDK, which by itself may retry for ever."""
        if self._has_timed_out:
            # A run that stops tries to save, which would wait as long again.
            raise RunError(f"{self.name} has stopped answering, so it cannot {action}.")
        result = futures.Future[Result]()

        def run() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(self.failure(action, error))

        threading.Thread(target=run, name="grpohub-tinker", daemon=True).start()
        if not futures.wait([result], self.timeout).done:
            raise self.time_out(action)
        return result.result()

    def failure(self, action: str, error: BaseException) -> RunError:
        """An error of the SDK as one of grpohub's. A server's reply may quote the key."""
        cause = str(error).replace(self._key, "[hidden]").rstrip(".")
        return RunError(f"{self.name} could not {action}: {type(error).__name__}: {cause}.")

    def time_out(self, action: str) -> RunError:
        """Give up on the server, and return the error that says so."""
        self._has_timed_out = True
        return RunError(
            f"{self.name} did not {action} within {self.timeout:g} seconds; check that it is "
            "running, or raise tinker.timeout."
        )

    def close(self) -> None:
        """Stop the session's heartbeat, so that the server can unload its adapters."""
        self._session.close()


def _read_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "")
    if not key:
        raise UsageError(
            f"backend = tinker needs an API key in the environment variable {KEY_VARIABLE}; for a "
            "server that checks none, such as SkyRL's, set it to tml-dummy."
        )
    # An HTTP client's error about a bad header would quote the key.
    if not re.fullmatch(r"[!-~]+", key):
        raise UsageError(
            f"{KEY_VARIABLE} has a space, a line break or a character outside ASCII; set it again."
        )
    return key


def _import_sdk() -> Any:
    try:
        import tinker
    except ImportError as error:
        raise UsageError(
            f"backend = tinker needs the Tinker SDK ({error}); install grpohub's extra `tinker`."
        ) from error
    return tinker


def _check_reachable(url: str) -> None:
    """The SDK would retry a wrong address for five minutes. Any HTTP reply will do."""
    try:
        urllib.request.urlopen(f"{url.rstrip('/')}/api/v1/healthz", timeout=CONNECT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
    except Exception as error:  # what is no HTTP server raises the errors of http.client
        raise UsageError(
            f"no Tinker server answers at {url} ({error}); start it, or correct tinker.url."
        ) from error
