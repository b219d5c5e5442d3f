"""Which Tinker server a run talks to, and which key it gets. Nothing here imports the SDK."""

import os
import re
import shlex

from grpohub.errors import UsageError

KEY_VARIABLE = "TINKER_API_KEY"
URL_VARIABLE = "TINKER_BASE_URL"
HOSTED_URL = "https://tinker.thinkingmachines.dev/services/tinker-prod"
PLACEHOLDER_KEY = "tml-dummy"
"""The SDK insists on a key, also for a server that checks none."""

_OTHER_CREDENTIALS = ("TINKER_CREDENTIAL_CMD", "CLOUDFLARE_ACCESS_CLIENT_SECRET")
"""The SDK reads these variables by itself, for whichever server it talks to."""


def default_url() -> str:
    """The server that the SDK would choose."""
    return (os.environ.get(URL_VARIABLE) or HOSTED_URL).rstrip("/")


def key_for(url: str, was_given: bool) -> str | None:
    """The user's key, or None for a server that only a run's folder names."""
    if was_given or url.rstrip("/") == default_url():
        return _read_key()
    for variable in _OTHER_CREDENTIALS:
        if os.environ.get(variable):
            raise UsageError(f"{variable} is set. {advice_on_key(url)}")
    return None


def advice_on_key(url: str) -> str:
    return (
        "Only the run's folder names this server, so it gets none of your credentials. If you "
        f"trust it with them: --set tinker.url={shlex.quote(url)}"
    )


def _read_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "")
    if not key:
        raise UsageError(
            f"backend = tinker needs an API key in the environment variable {KEY_VARIABLE}; for a "
            f"server that checks none, such as SkyRL's, set it to {PLACEHOLDER_KEY}."
        )
    # An HTTP client's error about a bad header would quote the key.
    if not re.fullmatch(r"[!-~]+", key):
        raise UsageError(
            f"{KEY_VARIABLE} has a space, a line break or a character outside ASCII; set it again."
        )
    return key
