import os
import socket

import pytest

NO_UPLOADS_OR_DOWNLOADS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}


@pytest.fixture(autouse=True)
def only_the_endpoint(monkeypatch, tmp_path):
    """A client that tries to reach another host is stopped, and fails its test."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in NO_UPLOADS_OR_DOWNLOADS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    # Importing bitsandbytes asks the Hub for a kernel.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    others = []
    resolve = socket.getaddrinfo

    def resolve_only_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"the tests reach no other host, such as {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
    yield
    assert not others
