"""What counts as a secret, and how text that quotes one is written."""

import base64
import logging
from urllib.parse import quote

import pydantic
import pytest

from grpohub.secrets.redaction import (
    is_secret,
    redact,
    redact_data,
    redact_message,
    remember_secrets,
)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.login", pydantic.SecretStr("plain")),
        ("env.login", pydantic.SecretBytes(b"")),
        ("env.client.refreshToken", "plain"),
        ("env.headers.X-API-Key", "plain"),
        ("env.headers.cookie", "id=plain"),
        ("env.cookies.session", "plain"),
        ("env.password", 123456),
        ("env.token", "plain"),
        ("env.key", "9f8a7c6d5e4b"),
        ("env.serper_key", "9f8a7c6d5e4b"),
        ("env.database", "Server=db;Uid=me;Pwd=plain"),
        ("env.database", pydantic.AnyUrl("postgres://me:plain@db/main")),
        ("env.blob", "https://store/x?sv=1&sig=plain"),
        ("env.command", "serve --access-token plain"),
        ("env.command", ["serve", "--token", "plain"]),
        ("env.command", ["curl", "-H", "Authorization: Bearer plain"]),
        ("env.body", '{"client_secret": "plain"}'),
        ("env.servers", [{"url": "http://a", "env": {"GITHUB_TOKEN": "plain"}}]),
        ("env.anything", "hf_" + "aB" * 17),
    ],
)
def test_these_are_secrets(key, value):
    assert is_secret(key, value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sampling.max_tokens", 1_000_000),
        ("env.max_token", 1_000_000),
        ("env.key", "question"),
        ("env.answer", "key"),
        ("env.solution_key", "extra_info.ground_truth"),
        ("env.keys", ["sentence1", "sentence2"]),
        ("env.answer_key", "A1B2C3D4"),
        ("trackers.mine.key", "rewards/exact-match"),
        ("rewards.judge.key_variable", "OPENAI_API_KEY"),
        ("rewards.secrets.name", "mine.py:finds_secrets"),
        ("env.unk_token", "unknown"),
        ("env.tool_token", "<|tool|>"),
        ("env.answer_token", "Final answer:"),
        ("env.answer_token", "FINAL ANSWER"),
        ("env.separator_token", "######"),
        ("env.commits", {"owner/weak-passwords": "9f8a7c6d5e4b"}),
        ("env.tokenizer", "owner/name"),
        ("env.monkey", "x1y2z3"),
        ("env.api_key", ""),
        ("env.url", "https://host/@me?sort_key=name&max_tokens=1000&design=flat"),
        ("env.repository", "ssh://git@host/repo"),
        ("chat.system", "Use sorted(x, key=len). Never say the password: it is a secret."),
        ("env.rows", [{"key": "9f8a7c6d5e4b", "password": "plain"}]),
    ],
)
def test_these_are_not(key, value):
    assert not is_secret(key, value)


def test_a_secret_is_hidden_however_it_is_spelled():
    secret = "pa/ss wö'rd\\1"
    remember_secrets("env", {"url": f"http://me:{quote(secret, safe='')}@host"})
    basic = base64.b64encode(f"me:{secret}".encode()).decode()
    spellings = [secret, quote(secret), repr(secret)[1:-1], basic]
    assert redact({"texts": spellings, "n": 1}) == {"texts": ["[hidden]"] * 4, "n": 1}


def test_a_setting_that_quotes_another_ones_secret_is_a_secret():
    assert not is_secret("env.note", "use first-long-secret")
    remember_secrets("env", {"headers": {"Authorization": "Bearer first-long-secret"}})
    assert is_secret("env.note", "use first-long-secret")


def test_stand_ins_and_parts_of_words_stay():
    remember_secrets("env", {"api_key": "none", "password": "orange"})
    assert redact("none of the oranges is orange") == "none of the oranges is [hidden]"
    assert not is_secret("algorithm.correction", "none")


def test_a_password_that_is_a_word_garbles_no_episode():
    remember_secrets("env", {"url": "db://postgres:postgres@host", "api_key": "xKqPzRt"})
    episode = {"env": "postgres", "messages": [{"content": "In postgres, use ILIKE."}]}
    assert redact_data(episode) == episode
    quoted = ["db://postgres:postgres@host", "user=postgres password=postgres", "got xKqPzRt"]
    hidden = ["db://[hidden]@host", "user=postgres password=[hidden]", "got [hidden]"]
    assert redact_data(quoted) == hidden


def test_variables_are_hidden_but_not_paths(monkeypatch, tmp_path):
    monkeypatch.setenv("SOME_SERVICE_TOKEN", "from-a-variable")
    monkeypatch.setenv("SOME_CREDENTIALS", str(tmp_path))
    remember_secrets("", {})
    assert redact(f"from-a-variable {tmp_path}") == f"[hidden] {tmp_path}"


@pytest.mark.parametrize(
    "form",
    [
        "https://me:{}@host/",
        "/v1?a=1&api_key={}&b=2",
        "Wrong API key provided: {}.",
        "Bearer {}",
    ],
)
def test_an_error_loses_even_a_secret_that_is_not_known(form):
    hidden = redact_message(form.format("never-seen-1"))
    assert hidden == form.replace("me:", "").format("[hidden]")
    assert redact_message(hidden) == hidden


@pytest.mark.parametrize("name", ["grpohub.rollout", "httpx"])
def test_no_handler_of_any_logger_gets_a_secret(name, caplog):
    secret = "logged-" + "by-mistake"
    remember_secrets("env.api_key", secret)
    logging.getLogger(name).warning("GET %s", secret, exc_info=KeyError(secret))
    assert "GET [hidden]" in caplog.text
    assert "KeyError: '[hidden]'" in caplog.text
    assert secret not in repr(vars(caplog.records[0]))


def test_a_key_for_each_episode_does_not_make_every_text_slow():
    searches = []

    class Text(str):
        def __contains__(self, part):
            searches.append(part)
            return super().__contains__(part)

    for episode in range(5000):
        remember_secrets("headers", {"Authorization": f"Bearer session-{episode:06}"})
    text = Text("session-000007 sent Bearer session-004999, not session-005000")
    assert redact_data(text) == "[hidden] sent [hidden], not session-005000"
    assert len(searches) < 50
