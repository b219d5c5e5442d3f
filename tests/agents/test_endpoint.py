"""The endpoint that agents call, through the real openai client."""

import json
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import openai
import psutil
import pytest

import grpohub as gh
from calculator import Calculator
from grpohub.endpoint import server

TASK = gh.Task("1", "Add 1 and 2.", "3")
TOOLS = Calculator().tool_schemas
CALL = Calculator.write_call("add", numbers=[1, 2])
USER = {"role": "user", "content": "Add."}


def play(program, *replies):
    """The episode, and what `program(client, policy)` returned. What it raises is raised."""
    outcome = {}

    class Agent(gh.AgentEnv):
        def run(self, policy):
            with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
                try:
                    outcome["result"] = program(client, policy)
                except openai.APIError as error:
                    outcome["error"] = error

    episode = gh.play(Agent, TASK, replies)
    assert episode.error is None
    if "error" in outcome:
        raise outcome["error"]
    return episode, outcome["result"]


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
        none = ask(client, tools=TOOLS, tool_choice="none")
        return [answer.choices[0].message for answer in (cut, one, none)]

    _, (cut, one, none) = play(program, "<a>1</a> more", CALL + CALL, CALL)
    assert (cut.content, len(one.tool_calls), none.tool_calls) == ("<a>1", 1, None)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "`n`; make one call for each sample"),
        ({"logprobs": True}, "`logprobs`"),
        ({"response_format": {"type": "json_object"}}, "`response_format`"),
        ({"extra_body": {"guided_regex": "a"}}, "`guided_regex`"),
        ({"tool_choice": "required"}, "not among `tools`"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "a data URI"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_says_so(fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        play(lambda client, policy: ask(client, **fields), "3")


def test_the_responses_api_names_the_client_classes_to_use():
    with pytest.raises(
        openai.BadRequestError, match=r"OpenAIChatCompletionsModel.*OpenAIChatModel"
    ):
        play(lambda client, policy: client.responses.create(model="any", input="Add."))


@pytest.mark.parametrize("body", [b"{", b"[" * 10_000, b'{"messages": "\\ud800"}', b"\xff"])
def test_a_malformed_body_gets_a_400(body):
    def program(client, policy):
        headers = {"Authorization": f"Bearer {policy.api_key}"}
        request = urllib.request.Request(f"{policy.base_url}/chat/completions", body, headers)
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(request)
        return refusal.value.code

    assert play(program)[1] == 400


def test_a_wrong_or_dead_key_gets_a_401_and_the_server_is_on_loopback():
    def program(client, policy):
        assert [model.id for model in client.models.list()] == [policy.model]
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
    routes = "only POST /v1/chat/completions and GET /v1/models"
    with pytest.raises(openai.NotFoundError, match=routes):
        play(lambda client, policy: client.embeddings.create(model="any", input="Add."))


def test_a_blocking_client_in_an_async_agent_is_told_so(monkeypatch):
    monkeypatch.setattr(server.agent_server(), "_blocked_seconds", 0.2)

    class Agent(gh.AgentEnv):
        async def run(self, policy):
            ask(openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key))

    assert "Make `run` a plain `def`" in gh.play(Agent, TASK, ["3"]).error
