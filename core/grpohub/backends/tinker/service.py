"""The connection to a Tinker server, with a time limit on every call and errors without the key."""

import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from grpohub.backends.tinker.address import KEY_VARIABLE, PLACEHOLDER_KEY, advice_on_key
from grpohub.errors import RunError, UsageError, did_you_mean

CONNECT_SECONDS = 20
MAX_LISTED_MODELS = 8


class ServedModel(NamedTuple):
    name: str
    max_context: int | None


class Service:
    """A session on the server. Without a `key`, the server gets a placeholder.

    `sdk` is the module `tinker`, `client` its `ServiceClient` and `rest` its `RestClient`.
    """

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self._key = key or PLACEHOLDER_KEY
        self.url = url
        self.timeout = timeout
        self.name = f"the Tinker server at {url}"
        self._has_timed_out = False
        self.sdk = _import_sdk()
        _check_reachable(url, min(CONNECT_SECONDS, timeout))
        self.has_old_sdk = hasattr(self.sdk.TrainingClient, "load_state")
        """SkyRL's server needs such a release, whose calls differ from today's."""
        try:
            self._connect()
            lister = self.client if self.has_old_sdk else self.rest
            capabilities = self.call("list its models", lister.get_server_capabilities)
            self._session = self.call("start a session", lambda: self.client.holder)
        except RunError as error:
            advice = f"Check {KEY_VARIABLE} and tinker.url." if key else advice_on_key(url)
            raise UsageError(f"{error} {advice}") from None
        self._models = [
            ServedModel(model.model_name, model.max_context_length)
            for model in capabilities.supported_models
            if model.model_name
        ]

    def _connect(self) -> None:
        options = {"base_url": self.url, "api_key": self._key}
        if self.has_old_sdk:
            # It would fill this header from the environment, whatever `api_key` is.
            headers = {"X-API-Key": self._key}
            self.client = self.sdk.ServiceClient(**options, default_headers=headers)
            self.rest = self.call("connect", self.client.create_rest_client)
        else:
            self.client = self.sdk.ServiceClient(**options)
            self.rest = self.call("connect", lambda: self.sdk.RestClient(**options))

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

    def sampling_client(self, model: str, path: str | None = None) -> Any:
        """The SDK's client for sampling from a base model, or from sampler weights for it."""
        # The base model's name saves today's SDK a request, but SkyRL refuses it beside a path.
        base_model = None if path and self.has_old_sdk else model
        create = self.client.create_sampling_client
        return self.call("start sampling", lambda: create(path, base_model))

    def call(self, action: str, function: Callable[[], Any]) -> Any:
        """The result of a call to the SDK, which by itself may retry for ever.

        If the call gives a future, the time limit covers the wait for that too.
        """
        if self._has_timed_out:
            # A run that stops tries to save, which would wait as long again.
            raise RunError(f"{self.name} has stopped answering, so it cannot {action}.")
        result = futures.Future[Any]()
        future_types = (futures.Future, self.sdk.APIFuture)

        def run() -> None:
            try:
                value = function()
                result.set_result(value.result() if isinstance(value, future_types) else value)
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


def as_future(sdk_future: Any) -> futures.Future[Any]:
    """The standard library's future for one of the SDK's, which some releases wrap."""
    return sdk_future.future() if hasattr(sdk_future, "future") else sdk_future


def _import_sdk() -> Any:
    try:
        import tinker
    except ImportError as error:
        raise UsageError(
            f"backend = tinker needs the Tinker SDK ({error}); install grpohub's extra `tinker`."
        ) from error
    return tinker


def _check_reachable(url: str, timeout: float) -> None:
    """The SDK would retry a wrong address for five minutes. Any HTTP reply will do."""
    try:
        urllib.request.urlopen(f"{url.rstrip('/')}/api/v1/healthz", timeout=timeout).close()
    except urllib.error.HTTPError as error:
        error.close()
    except Exception as error:  # what is no HTTP server raises the errors of http.client
        raise UsageError(
            f"no Tinker server answers at {url} ({error}); start it, or correct tinker.url."
        ) from error
