"""What the model sees of MCP servers, and whose failure a server's is."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pydantic
import pytest

import grpohub as gh
from grpohub.api.mcp import toolset
from grpohub.types.tool_descriptions import describe_tools
from grpohub.types.trajectory import Owner
from mcp_envs import FOLDER, SHOP, TASK, Served, call, env_on, plain, results, run, running

KEY = "k9f8a7s6d5f4g3h2"


def text(value):
    return {"type": "text", "text": value}


def send(**result):
    return call("send", answer={"result": {"content": [], **result}})


def serve(transport, path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor = listener.fileno()
        command = [sys.executable, FOLDER / "shop.py", transport, str(descriptor)]
        process = subprocess.Popen(
            command, pass_fds=[descriptor], env=os.environ | {"SHOP_KEY": KEY}
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
    return process, {"url": url, "headers": {"X-Shop": pydantic.SecretStr(KEY)}}


@pytest.fixture(scope="module", params=[("http", "/mcp"), ("sse", "/sse")], ids=lambda p: p[0])
def remote(request):
    process, entry = serve(*request.param)
    with process:
        yield entry
        process.kill()


def test_a_servers_tools_join_the_environments_own_and_keep_their_state():
    replies = [
        call("buy", item="egg"),
        call("buy", item="tea", count="2") + call("get-price", item="egg"),
        call("buy", item="moon") + call("buy") + call("by"),
        call("submit", word="1"),
    ]
    for trajectory in run(env_on(SHOP), *replies, size=2):
        episode = trajectory.episode
        first, second, price, refused, invalid, unknown, _ = results(episode)
        assert (first, second, price) == ("egg", "egg\ntea\ntea", "30")
        assert refused.startswith("Error: ") and "not for sale" in refused
        assert invalid.startswith("Error: ") and "item" in invalid
        assert "did you mean 'buy'" in unknown
        assert (episode.reward, episode.metrics) == (1, {"tool_calls": 7, "tool_errors": 3})


def test_pictures_resources_and_structured_content_all_reach_the_model():
    episode = gh.play(env_on(SHOP), TASK, [call("photo", size=16), call("receipt")])
    (photo,), (before, stamp, after) = results(episode)
    assert (photo["type"], stamp["type"]) == ("image", "image")
    assert before["text"].splitlines() == [
        "Paid.",
        "shop://note:",
        "Thank you",
        "shop://rows:",
        "a,b",
        '{"name":"terms","uri":"shop://terms","type":"resource_link"}',
        "shop://stamp:",
    ]
    assert after["text"] == '{"total": 30, "paid": true}'


def test_the_model_is_told_of_every_page_of_tools_and_of_the_instructions():
    schemas = env_on(SHOP, plain())().tool_schemas
    assert [tool["function"]["name"] for tool in schemas] == [
        *("submit", "buy", "get-price", "photo", "receipt", "header"),
        *("send", "variable", "hang", "die"),
    ]
    prompt = describe_tools(schemas)
    assert "buy(item: string, count: integer = 1): Put something into the basket." in prompt
    assert prompt.count("Prices are in cents.") == 1
    assert not running()


@pytest.mark.parametrize(
    ("reply", "seen"),
    [
        (send(), "Done."),
        (send(structuredContent={"a": 1}), '{"a": 1}'),
        (send(content=[text('{"a":1}')], structuredContent={"a": 1}), '{"a":1}'),
        (send(content=[text("hi")], structuredContent={"content": "hi"}), "hi"),
        (send(content=[text("1 row")], structuredContent={"a": 1}), '1 row\n{"a": 1}'),
        (send(content=[text("x" * 8005)]), "x" * 8000 + "\n[5 more characters cut]"),
        (send(isError=True), "Error: the tool failed"),
        (send(isError=True, structuredContent={"a": 1}), 'Error: {"a": 1}'),
        (call("send", answer={"error": {"code": -32000, "message": "no"}}), "Error: no"),
        (call("send", answer={"error": {"code": 1, "message": "no", "data": 5}}), "Error: no (5)"),
    ],
    ids=range(10),
)
def test_a_result_is_shown_once_and_whole(reply, seen):
    assert results(gh.play(env_on(plain()), TASK, [reply])) == [seen]


def test_a_server_with_only_the_protocol_that_has_no_handshake_works():
    assert results(gh.play(env_on(plain("modern")), TASK, [send(content=[text("hi")])])) == ["hi"]
    assert not running()


def test_code_calls_a_servers_tools_as_functions():
    code = """
print(get_price("egg") + 1, buy("tea", 2), receipt()[-1]["total"])
try:
    buy("moon")
except ValueError as error:
    print("not for sale" in str(error))
"""
    env = env_on(SHOP, plain(), programmatic=True)()
    env.reset()
    (python,) = env.tool_schemas
    ((result,), *_) = env.step(call("python", code=code))
    env.close()
    assert "get_price(item: str)\n  Returns: {" in python["function"]["description"]
    assert result["content"][0]["text"].startswith("31 ['tea', 'tea'] 30\nTrue")
    assert result["content"][-1]["type"] == "image"
    assert env.metrics["tool_errors"] == 1


def test_async_methods_and_servers_that_reset_chooses_go_together():
    class Async(Served):
        async def reset(self, **arguments):
            start = super().reset(**arguments)
            self.mcp_servers = [plain(env={"WORD": self.task.answer})]
            return start

        @gh.tool
        async def wait(self) -> None:
            await asyncio.sleep(0)

    episode = gh.play(Async, TASK, [call("wait") + call("variable", name="WORD")])
    assert results(episode) == ["Done.", "1"]


def test_a_reset_that_looks_at_the_tools_can_still_choose_its_servers():
    class Curious(Served):
        mcp_servers = [plain()]

        def reset(self, **arguments):
            start = super().reset(**arguments)
            assert len(self.tool_schemas) == 5
            self.mcp_servers = [plain(env={"WORD": self.task.answer})]
            return start

    assert results(gh.play(Curious, TASK, [call("variable", name="WORD")])) == ["1"]
    assert not running()


def test_a_property_chooses_the_servers_once_and_on_the_thread_of_reset():
    threads = []

    class Preparing(Served):
        def reset(self, **arguments):
            threads.append(threading.get_ident())
            return super().reset(**arguments)

        @property
        def mcp_servers(self):
            threads.append(threading.get_ident())
            return [plain()]

    assert results(gh.play(Preparing, TASK, [send(), send()])) == ["Done.", "Done."]
    assert threads == [threads[0]] * 2


def test_a_server_gets_no_key_of_the_trainers_and_the_model_none_of_the_servers(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the-trainers-own")
    replies = [call("variable", name="HF_TOKEN"), call("variable", name="API_KEY")]
    episode = gh.play(env_on(plain(env={"API_KEY": KEY})), TASK, replies)
    assert results(episode) == ["unset", "[hidden]"]


def test_a_noisy_server_leaves_the_terminal_and_the_log_alone(capfd, caplog):
    assert results(gh.play(env_on(plain("noisy")), TASK, [send()])) == ["Done."]
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


AUDIO = send(content=[{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}])


@pytest.mark.parametrize(
    ("env", "reply", "owner", "words"),
    [
        (
            env_on(plain("noisy", "broken", env={"API_KEY": KEY})),
            "",
            Owner.SETUP,
            ["mcp_servers[0]", "did not start", "no database for [hidden]", "exit code 1"],
        ),
        (env_on(plain("endless")), "", Owner.SETUP, ["over 1,000 pages"]),
        (env_on(plain(), plain()), "", Owner.SETUP, ["[1]", "[0]", "both have a tool 'send'"]),
        (
            env_on(plain(), hang=gh.tool(lambda self: None)),
            "",
            Owner.SETUP,
            ["the environment both have a tool 'hang'"],
        ),
        (env_on(plain()), AUDIO, Owner.SETUP, ["'send'", "audio/wav"]),
        (env_on(plain()), send(content=5), Owner.SETUP, ["a call of 'send'", "content"]),
        (env_on(plain()), call("die"), Owner.WORLD, ["'die'", "out of luck", "exit code 3"]),
    ],
    ids=["broken", "endless", "clash", "own clash", "audio", "malformed", "dies"],
)
def test_a_failure_is_unscored_and_names_its_cause(env, reply, owner, words):
    (trajectory,) = run(env, reply)
    error = trajectory.episode.error
    assert (trajectory.failure, trajectory.episode.reward) == (owner, None)
    assert all(word in error for word in words) and len(error) < 2000, error
    assert not running()


def test_a_server_that_has_started_before_is_not_blamed_on_the_set_up():
    env = env_on(plain("once"))
    assert run(env, "")[0].failure is None
    Path("broken").touch()
    assert run(env, "")[0].failure is Owner.WORLD


def test_a_server_that_never_answers_is_given_up_with_its_last_words(monkeypatch):
    monkeypatch.setattr(toolset, "MIN_START_SECONDS", 0)
    (trajectory,) = run(env_on(plain("mute")), timeout=0.3)
    assert trajectory.failure is Owner.WORLD
    assert "within 0.3 s" in trajectory.episode.error
    assert "please log in" in trajectory.episode.error
    assert not running()


def test_http_sends_its_headers_and_hides_them(remote):
    replies = [call("header", name="x-shop"), call("buy", item="moon"), call("photo", size=700)]
    echo, refused, (photo,) = results(gh.play(env_on(remote), TASK, replies))
    assert (echo, photo["type"]) == ("it is [hidden]", "image")
    assert "not for sale" in refused


def test_a_header_that_is_no_key_stays_in_what_the_model_sees(remote):
    headers = remote["headers"] | {"X-Customer": "customer-00001234", "X-Api-Key": KEY[::-1]}
    replies = [call("header", name="x-customer"), call("header", name="x-api-key")]
    episode = gh.play(env_on(remote | {"headers": headers}), TASK, replies)
    assert results(episode) == ["it is customer-00001234", "it is [hidden]"]


def test_a_key_in_a_urls_path_is_in_no_error_and_no_log(remote, caplog):
    key = "p0o9i8u7y6t5r4e3w2q1"
    root, _, end = remote["url"].rpartition("/")
    with caplog.at_level(logging.INFO):
        (trajectory,) = run(env_on(remote | {"url": f"{root}/moved/{key}/{end}"}))
    assert "307" in trajectory.episode.error
    assert key not in trajectory.episode.error + caplog.text


@pytest.mark.parametrize(("change", "status"), [("headers", "401"), ("url", "404")])
def test_a_wrong_key_or_path_is_the_set_ups_failure(remote, change, status):
    wrong = {"headers": {"X-Shop": "wrong"}, "url": f"{remote['url']}/in-the-path"}
    (trajectory,) = run(env_on(remote | {change: wrong[change]}))
    assert trajectory.failure is Owner.SETUP
    assert status in trajectory.episode.error and "in-the-path" not in trajectory.episode.error


@pytest.mark.parametrize(
    ("status", "owner"),
    [(400, Owner.WORLD), (429, Owner.WORLD), (503, Owner.WORLD), (401, Owner.SETUP)],
)
def test_an_http_error_is_not_shown_to_the_model_as_its_own(remote, status, owner):
    (trajectory,) = run(env_on(remote), call("buy", item=f"status {status}"), timeout=20)
    assert (trajectory.failure, results(trajectory.episode)) == (owner, [])
    assert str(status) in trajectory.episode.error


@pytest.mark.parametrize("kind", [("http", "/mcp"), ("sse", "/sse")], ids=lambda kind: kind[0])
def test_an_http_server_that_goes_away_is_the_worlds_failure(kind):
    process, entry = serve(*kind)

    def pull_plug(self) -> None:
        process.kill()
        process.wait()

    try:
        env = env_on(entry, pull_plug=gh.tool(pull_plug))
        (during,) = run(env, call("pull_plug"), call("buy", item="egg"), timeout=20)
    finally:
        pull_plug(None)
    (before,) = run(env_on({"url": entry["url"]}))
    assert (during.failure, before.failure) == (Owner.WORLD, Owner.WORLD)
    assert "a call of 'buy'" in during.episode.error and "did not start" in before.episode.error
