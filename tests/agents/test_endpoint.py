"""The server that agents call, and chat completions, through the real openai client."""

import asyncio
import base64
import functools
import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from openai.types import Model
from openai.types.chat import ChatCompletionChunk

import grpohub as gh
import wire
from grpohub.endpoint import server
from vision import picture, png
from wire import CALL, TASK, USER
from wire import CHAT_TOOLS as TOOLS

play = functools.partial(wire.play, wire.openai_client)


def ask(client, **fields):
    return client.chat.completions.create(**{"model": "any", "messages": [USER], **fields})


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_is_one_branch_streamed_or_not(stream):
    def complete(client, messages):
        if not stream:
            return ask(client, messages=messages, tools=TOOLS).choices[0]
        options = {"model": "any", "messages": messages, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(**options, extra_body={"tools": TOOLS}) as events:
            return events.get_final_completion().choices[0]

    def program(client, policy):
        messages = [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Add."}]},
        ]
        first = complete(client, messages)
        (call,) = first.message.tool_calls
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "3"}]
        return first, complete(client, messages)

    episode, (first, second) = play(program, f"<think>Hm.</think>{CALL}", "It is 3 \u2713")
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Hm.")
    assert json.loads(first.message.tool_calls[0].function.arguments) == {"numbers": [1, 2]}
    assert (second.finish_reason, second.message.content) == ("stop", "It is 3 \u2713")
    (branch,) = episode.conversations
    assert [m["role"] for m in branch] == ["system", "user", "assistant", "tool", "assistant"]
    assert (branch[1]["content"], branch[3]["name"]) == ("Add.", "add")


def test_stop_strings_and_the_limit_of_one_call_are_honoured():
    def program(client, policy):
        cut = ask(client, stop="</a>", temperature=0, top_p=0.9, n=1, logprobs=False)
        one = ask(client, tools=TOOLS, parallel_tool_calls=False)
        return [answer.choices[0].message for answer in (cut, one)]

    _, (cut, one) = play(program, "<a>1</a> more", CALL + CALL)
    assert (cut.content, len(one.tool_calls)) == ("<a>1", 1)


def test_every_chunk_is_valid_by_the_sdks_types():
    def program(client, policy):
        options = {"tools": TOOLS, "stream": True, "stream_options": {"include_usage": True}}
        return wire.raw_events(ask(client.with_streaming_response, **options))

    _, events = play(program, f"<think>Hm.</think>So.{CALL}{CALL}")
    assert len([ChatCompletionChunk.model_validate(event, strict=True) for event in events]) == 7


def test_an_agents_own_history_keeps_its_names_reasoning_and_refusals():
    named = USER | {"name": "Ada"}
    history = [named, {"role": "assistant", "reasoning": "Hm.", "refusal": "No."}, USER]
    episode, _ = play(lambda client, policy: ask(client, messages=history), "3")
    refusal = {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}
    assert episode.messages[:2] == [named, refusal]


def test_hints_at_caching_storage_and_billing_are_ignored():
    hints = {"store": True, "service_tier": "flex", "prompt_cache_options": {"ttl": "30m"}}
    efforts = {"reasoning_effort": "low", "verbosity": "low"}
    episode, _ = play(lambda client, policy: ask(client, **hints, **efforts), "3")
    assert episode.messages == [USER, {"role": "assistant", "content": "3"}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "`n`; make one call for each sample"),
        ({"logprobs": True}, "`logprobs`"),
        ({"response_format": {"type": "json_schema"}}, "response_format: a format has a `schema`"),
        ({"web_search_options": {}}, "hosted"),
        ({"extra_body": {"guided_regex": "a"}}, "`guided_regex`"),
        ({"tool_choice": "required"}, "not among `tools`"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.mode"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "a data URI"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: .*web_search.*hosted"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "add"}}]}, "function_call"),
        ({"messages": [{"role": "assistant", "audio": {"id": "1"}}]}, "messages.0.audio"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_says_so(fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        play(lambda client, policy: ask(client, **fields), "3")


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
@pytest.mark.parametrize("body", [b"{", b"[" * 10_000, b'{"messages": "\\ud800"}', b"\xff"])
def test_a_malformed_body_gets_a_400(body, path):
    def program(client, policy):
        headers = {"Authorization": f"Bearer {policy.api_key}"}
        request = urllib.request.Request(f"{policy.base_url}/{path}", body, headers)
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(request)
        return refusal.value.code

    assert play(program)[1] == 400


def test_a_wrong_or_dead_key_gets_a_401_and_the_server_is_on_loopback():
    def program(client, policy):
        assert [model.id for model in client.models.list()] == [policy.model]
        found = client.models.with_raw_response.retrieve("vendor/any").http_response.json()
        assert Model.model_validate(found, strict=True).id == policy.model
        return policy.base_url, policy.api_key

    _, (url, key) = play(program)
    assert play(program)[1][1] != key
    for refused in (key, "wrong"):
        with pytest.raises(openai.AuthenticationError):
            ask(openai.OpenAI(base_url=url, api_key=refused))
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == urlsplit(url).port] == [
        "127.0.0.1"
    ]


def test_an_unknown_path_gets_a_404_that_lists_the_routes():
    routes = "only POST /v1/chat/completions, POST /v1/responses, "
    with pytest.raises(openai.NotFoundError, match=routes):
        play(lambda client, policy: client.embeddings.create(model="any", input="Add."))


def in_a_child(code):
    class Agent(gh.AgentEnv):
        rewards = {"exact-match": 1.0}

        def run(self, policy):
            subprocess.run(
                [sys.executable, "-c", code], env=os.environ | policy.environ, check=True
            )

    return gh.play(Agent, TASK, ["2", "3"])


@pytest.mark.long
def test_environ_leads_both_sdks_in_a_child_process_to_the_policy(monkeypatch):
    # With these, a client that missed `environ` would fail here, and call no provider.
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.setenv(name, "unset://")
    episode = in_a_child(
        "import anthropic, openai\n"
        f"messages = [{USER}]\n"
        "text = openai.OpenAI().responses.create(model='any', input=messages).output_text\n"
        f"messages += [dict(role='assistant', content=text), {USER}]\n"
        "anthropic.Anthropic().messages.create(model='any', max_tokens=9, messages=messages)"
    )
    assert (episode.reward, len(episode.conversations)) == (1, 1)


@pytest.mark.parametrize(("counts", "reward"), [([1, 2], None), ([2, 1], 0)])
def test_a_child_that_fails_is_unscored_only_if_its_last_request_was_refused(counts, reward):
    episode = in_a_child(
        "import contextlib, json, os, urllib.request as http\n"
        "url = os.environ['OPENAI_BASE_URL'] + '/chat/completions'\n"
        "headers = {'x-api-key': os.environ['OPENAI_API_KEY']}\n"
        f"for n in {counts}:\n"
        f"    body = json.dumps(dict(messages=[{USER}], n=n)).encode()\n"
        "    with contextlib.suppress(OSError):\n"
        "        http.urlopen(http.Request(url, body, headers))\n"
        "exit(1)"
    )
    assert (episode.reward, "`n`" in episode.error) == (reward, reward is None)


@pytest.mark.parametrize("variables", [{}, {"NO_PROXY": "intranet"}, {"no_proxy": "intranet"}])
def test_a_proxy_gets_no_request_from_an_agent_or_its_child(monkeypatch, variables):
    others = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    # Nothing listens on the proxy's port, so a request that goes there fails.
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        address = {"http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}"}
        monkeypatch.setattr(os, "environ", others | address | variables)
        assert play(lambda client, policy: ask(client), "3")[0].reward == 1
        episode = in_a_child(
            "import os, urllib.request as http\n"
            "headers = {'x-api-key': os.environ['OPENAI_API_KEY']}\n"
            "http.urlopen(http.Request(os.environ['OPENAI_BASE_URL'] + '/models', None, headers))"
        )
    assert episode.error is None
    assert os.environ["NO_PROXY"].split(",") == [*variables.values(), "127.0.0.1"]


def echo_a_call_that_the_agent_parses(client, policy):
    reply = ask(client).choices[0].message.content
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": reply}}
    ask(client, messages=[USER, {"role": "assistant", "tool_calls": [call]}])


def echo_it_without_http(client, policy):
    reply = asyncio.run(policy.chat([USER]))["content"]
    call = {"function": {"name": "add", "arguments": reply}}
    asyncio.run(policy.chat([USER, {"role": "assistant", "tool_calls": [call]}]))


def echo_the_models_own_call(client, policy):
    fields = {"model": "any", "max_tokens": 9, "tools": wire.ANTHROPIC_TOOLS}
    messages = wire.anthropic_client(policy).messages
    reply = messages.create(**fields, messages=[USER]).content[0]
    echo = {"role": "assistant", "content": [reply.__dict__]}
    messages.create(**fields, messages=[USER, echo, USER])


def show_a_picture_that_the_model_wrote(client, policy):
    reply = client.responses.create(model="any", input="Draw.").output_text
    file = png(picture(0)) if reply == "{}" else reply.encode()
    uri = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    content = [{"type": "input_image", "image_url": uri}]
    client.responses.create(model="any", input=[{"role": "user", "content": content}])


@pytest.mark.parametrize(
    ("program", "reply"),
    [
        (echo_a_call_that_the_agent_parses, "{"),
        (echo_it_without_http, "{"),
        (echo_the_models_own_call, CALL.replace("[1, 2]", "[" * 198 + "]" * 198)),
        (show_a_picture_that_the_model_wrote, "junk"),
    ],
    ids=["malformed", "without-http", "deep", "picture"],
)
def test_a_reply_that_makes_the_next_request_invalid_does_not_escape_its_score(program, reply):
    class Agent(gh.AgentEnv):
        rewards = {"exact-match": 1.0}

        def run(self, policy):
            program(wire.openai_client(policy), policy)

        def solve(self):
            return "{}"

    episode = gh.play(Agent, TASK, [reply, "3"])
    assert (episode.stop, episode.reward) == ("error", 0)


def test_a_blocking_client_in_an_async_agent_is_told_so(monkeypatch):
    monkeypatch.setattr(server.agent_server(), "_blocked_seconds", 0.2)

    class Agent(gh.AgentEnv):
        async def run(self, policy):
            ask(openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key))

    assert "Make `run` a plain `def`" in gh.play(Agent, TASK, ["3"]).error
