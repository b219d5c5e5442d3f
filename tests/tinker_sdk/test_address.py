"""Which server a run talks to, and which servers get the user's key."""

import json
import tomllib
from pathlib import Path

import pytest

import grpohub as gh
from letters import Letters

pytestmark = pytest.mark.own_venv

KEY = "tml-made-up"


def evaluate(settings):
    gh.evaluate(Letters, model="run", settings={"sampling.max_tokens": 4, **settings})


def train_on(settings):
    settings = {"sampling.max_tokens": 4, "eval.every": 0, **settings}
    gh.train(Letters, model="run", steps=1, settings=settings, quiet=True)


def resume(settings):
    steps = len(Path("run/metrics.jsonl").read_text().splitlines()) + 1
    gh.train(Letters, out="run", resume=True, steps=steps, settings=settings, quiet=True)


def test_the_address_in_the_environment_is_saved_with_the_run(
    train, server, unused_url, monkeypatch
):
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    result = train("run", 1, {"tinker.url": None})
    assert KEY in server.keys
    assert tomllib.loads((result.path / "config.toml").read_text())["tinker"]["url"] == server.url
    assert json.loads((result.checkpoint / "tinker.json").read_text())["url"] == server.url
    monkeypatch.setenv("TINKER_BASE_URL", unused_url)
    assert len(gh.train(Letters, steps=2, out="run", resume=True, quiet=True).metrics) == 2


def test_a_run_that_starts_from_a_tinker_run_pins_no_revision(train, monkeypatch):
    train("run", 1)
    monkeypatch.setattr("grpohub.app.preparing.pin", lambda source: pytest.fail("pinned"))
    train_on({})


@pytest.mark.parametrize("use", [evaluate, train_on, resume])
def test_a_runs_server_gets_the_key_only_if_the_user_names_it(use, train, server, monkeypatch):
    train("run", 1)
    server.keys.clear()
    use({})
    assert server.keys and KEY not in server.keys
    use({"tinker.url": server.url})
    assert KEY in server.keys
    server.keys.clear()
    monkeypatch.setenv("TINKER_BASE_URL", f"{server.url}/")
    use({})
    assert KEY in server.keys


def test_a_runs_server_that_wants_a_key_gives_the_setting_that_sends_it(train, server):
    server.required_key = KEY
    train("run", 1)
    with pytest.raises(gh.UsageError, match=f"none of your credentials.*tinker.url={server.url}"):
        evaluate({})


def test_an_address_with_no_server_is_refused(train, unused_url):
    with pytest.raises(gh.UsageError, match=f"no Tinker server answers at {unused_url}"):
        train("run", 1, {"tinker.url": unused_url})
