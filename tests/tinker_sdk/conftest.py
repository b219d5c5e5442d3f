import socket

import pytest

import grpohub as gh
from letters import Letters


@pytest.fixture
def unused_url():
    """An address on loopback that is reserved, and where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def server(monkeypatch, unused_url):
    import tiny
    from tinker_sdk import stand_in

    monkeypatch.setenv("TINKER_API_KEY", "tml-made-up")
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    # Even a client that is given no URL stays away from the hosted service.
    monkeypatch.setenv("TINKER_BASE_URL", unused_url)
    with stand_in.serving(len(tiny.tokenizer())) as running:
        yield running


@pytest.fixture
def train(server, llama):
    """Start a short run on the stand-in. A setting of None is left out."""
    from tinker_sdk.stand_in import MODEL

    small = {
        "backend": "tinker",
        "tinker.url": server.url,
        "tinker.model": MODEL,
        "batch.prompts": 1,
        "batch.group_size": 4,
        "sampling.max_tokens": 4,
        "sampling.max_kl": 99,
        "optimizer.lr": 0.1,
        "optimizer.warmup": 0,
        "optimizer.schedule": "constant",
        "eval.every": 0,
        "eval.tasks": 2,
    }

    def run(out, steps, settings=(), env=Letters):
        given = {key: value for key, value in (small | dict(settings)).items() if value is not None}
        return gh.train(env, model=llama, steps=steps, out=out, settings=given, quiet=True)

    return run
