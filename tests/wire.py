"""Episodes in which a program calls the endpoint through OpenAI's or Anthropic's real client."""

import functools
import json
import ssl

import grpohub as gh
from calculator import Calculator

TASK = gh.Task("1", "Add 1 and 2.", "3")
USER = {"role": "user", "content": "Add."}
CALL = Calculator.write_call("add", numbers=[1, 2])
CHAT_TOOLS = Calculator().tool_schemas
RESPONSES_TOOLS = [{"type": "function", **tool["function"]} for tool in CHAT_TOOLS]
ANTHROPIC_TOOLS = [
    {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
    for tool in RESPONSES_TOOLS
]

_tls = functools.cache(ssl.create_default_context)


def openai_client(policy):
    import openai

    http = openai.DefaultHttpxClient(verify=_tls())
    return openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key, http_client=http)


def anthropic_client(policy):
    import anthropic

    return anthropic.Anthropic(
        base_url=policy.environ["ANTHROPIC_BASE_URL"],
        api_key=policy.environ["ANTHROPIC_API_KEY"],
        http_client=anthropic.DefaultHttpxClient(verify=_tls()),
    )


def play(connect, program, *replies, model=None, settings=None, max_turns=32):
    """The episode, and what `program(client, policy)` returned. What it raises is raised.

    The replies are scripted, unless a model is given.
    """
    outcome = {}

    class Agent(gh.AgentEnv):
        rewards = {"exact-match": 1.0}
        defaults = {"rollout.max_turns": max_turns}

        def tasks(self, split):
            return [TASK]

        def run(self, policy):
            with connect(policy) as client:
                try:
                    outcome["result"] = program(client, policy)
                except BaseException as error:
                    outcome["error"] = error

    if model is None:
        episode = gh.play(Agent, TASK, replies)
    else:
        small = {"device": "cpu", "sampling.max_tokens": 6, **(settings or {})}
        (episode,) = gh.evaluate(Agent, model=model, settings=small).episodes
    if "error" in outcome:
        raise outcome["error"]
    return episode, outcome["result"]


def raw_events(streaming_response):
    """The JSON of each server-sent event, before the SDK has made anything of it."""
    with streaming_response as response:
        lines = [line.partition(": ") for line in response.iter_lines()]
    events = [json.loads(data) for field, _, data in lines if field == "data" and data != "[DONE]"]
    names = [name for field, _, name in lines if field == "event"]
    assert names == [event["type"] for event in events if "type" in event]
    return events


def roles(branch):
    return [message["role"] for message in branch]
