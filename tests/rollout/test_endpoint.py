"""Faults of an endpoint, from a scripted server. tests/serving has the test against a real one."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

import grpohub as gh
from calculator import Calculator
from letters import Letters

KEY = "sk-never-to-be-shown"


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            httpd.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            httpd.paths.append(self.path)
            answer = httpd.script[min(len(httpd.requests), len(httpd.script)) - 1]
            status, reply = answer(httpd.requests[-1]) if callable(answer) else answer
            time.sleep(httpd.delay)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    def evaluate(env, *script, query="", settings=()):
        httpd.script = script
        httpd.requests.clear()
        url = f"http://127.0.0.1:{httpd.server_port}/v1{query}"
        settings = {"eval.tasks": 1, **dict(settings)}
        return gh.evaluate(env, url=url, model="m", settings=settings).episodes[0]

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests = []
        httpd.paths = []
        httpd.delay = 0
        httpd.evaluate = evaluate
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def says(content=None, *calls, reason="stop", **fields):
    calls = [
        {"id": "x", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls
    ]
    message = {"role": "assistant", "content": content, "tool_calls": calls, **fields}
    return 200, {"choices": [{"message": message, "finish_reason": reason}]}


def test_a_busy_server_is_asked_again_and_thinking_stays_out_of_the_reply(server):
    episode = server.evaluate(
        "reverse-text", (429, {}), says("<think>Hm</think>a", reason="length")
    )
    assert (episode.reply, episode.reasoning, episode.cut_off) == ("a", "Hm", True)


def test_sampling_turns_off_the_servers_truncation_unless_that_is_refused_or_replaced(server):
    def truncation(answer, settings):
        assert server.evaluate("reverse-text", answer, settings=settings).reply == "?"
        return {k: v for k, v in server.requests[-1].items() if k in ("top_p", "top_k", "min_p")}

    sampled = {"eval.temperature": 1.0}
    assert truncation(says("?"), {}) == {}
    assert truncation(says("?"), sampled) == {"top_p": 1, "top_k": 0, "min_p": 0}
    assert truncation(rejecting(lambda r: r.keys() & {"top_k", "min_p"}), sampled) == {"top_p": 1}
    replaced = sampled | {"eval.request": {"top_k": 20, "top_p": False}}
    assert truncation(says("?"), replaced) == {"top_k": 20, "min_p": 0}


def test_the_servers_repetition_penalty_is_turned_off_unless_that_is_refused_or_replaced(server):
    def penalties(answer, request):
        settings = {"eval.request": request}
        assert server.evaluate("reverse-text", answer, settings=settings).reply == "?"
        return {k: v for k, v in server.requests[-1].items() if k.endswith("_penalty")}

    assert penalties(says("?"), {}) == {"repetition_penalty": 1, "repeat_penalty": 1}
    assert penalties(rejecting(has_penalty), {}) == {}
    replaced = {"repetition_penalty": 1.1, "repeat_penalty": False}
    assert penalties(says("?"), replaced) == {"repetition_penalty": 1.1}


def has_penalty(request):
    return any(name.endswith("_penalty") for name in request)


def test_requests_that_are_refused_together_share_the_probes(server):
    all_four = threading.Barrier(4, timeout=30)
    answered = []

    def answer(request):
        is_probe = request["messages"][-1]["content"] == "Hi"
        if not has_penalty(request):
            answered.append(is_probe)
        elif not is_probe and "repetition_penalty" in request:
            all_four.wait()
        return rejecting(has_penalty)(request)

    assert server.evaluate("reverse-text", answer, settings={"eval.tasks": 4}).reply == "?"
    # One probe has no optional field, and one has `max_tokens`.
    assert (answered.count(True), answered.count(False)) == (2, 4)


def test_a_probe_in_json_mode_mentions_json_if_the_request_does(server):
    def is_rejected(request):
        return has_penalty(request) or "JSON" not in json.dumps(request["messages"])

    def asking(prompt):
        return type("Asking", (Letters,), {"tasks": lambda *_: [gh.Task("1", prompt)]})

    assert server.evaluate(asking("Answer in JSON."), rejecting(is_rejected)).reply == "?"
    with pytest.raises(gh.RunError, match="the endpoint failed"):
        server.evaluate(asking("Answer."), rejecting(is_rejected))


def test_an_optional_field_that_is_refused_with_another_status_is_named_with_the_fix(server):
    error = {"error": {"message": "no repeat_penalty here"}}
    with pytest.raises(gh.RunError, match=r"--set eval\.request\.repeat_penalty=false"):
        server.evaluate("reverse-text", (404, error))
    assert "repeat_penalty=false" in server.evaluate("reverse-text", (500, error)).error


def test_a_broken_call_is_answered_in_a_conversation_that_endpoints_accept(server):
    name = Calculator().tool_schemas[0]["function"]["name"]
    server.evaluate(Calculator, says(None, (name, "{oops"), (name, "{}")), says("done"))
    *_, asked, result, complaint = server.requests[1]["messages"]
    assert [call["id"] for call in asked["tool_calls"]] == [result["tool_call_id"]]
    assert complaint["role"] == "user" and "not valid JSON" in complaint["content"]
    assert server.requests[0]["tools"] == Calculator().tool_schemas


def rejecting(is_rejected, status=400, **error):
    return lambda request: (status, {"error": error}) if is_rejected(request) else says("?")


def is_later_turn(request):
    return any(message["content"] == "?" for message in request["messages"])


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_full_context_ends_the_episode_however_it_is_worded(server, status):
    full = rejecting(is_later_turn, status, message="zu lang")
    assert server.evaluate("gridworld", full).stop == "max_context"


class Asks(gh.AgentEnv):
    rewards = {"exact-match": 1.0}

    def tasks(self, split):
        return [gh.Task(f"{split}-{n}", f"Question {n}.", "?") for n in range(20)]

    async def run(self, policy):
        await policy.chat([{"role": "user", "content": self.task.prompt}])


@pytest.mark.parametrize("env", ["reverse-text", Asks])
def test_an_outage_or_a_prompt_that_does_not_fit_leaves_the_episode_unscored(server, env):
    episode = server.evaluate(env, (503, {"error": {"message": "down"}}))
    assert episode.reward is None and "down" in episode.error
    episode = server.evaluate(env, rejecting(lambda r: len(r["messages"][-1]["content"]) > 5))
    assert episode.reward is None and "the task's prompt" in episode.error


def test_a_task_that_an_outage_cost_is_tried_again(server):
    assert server.evaluate(Asks, *[(503, {})] * 5, says("?")).reward == 1


def test_an_endpoint_that_never_answers_stops_the_evaluation(server):
    server.socket.listen(64)
    with pytest.raises(gh.RunError, match="answered no request"):
        server.evaluate(Asks, (503, {}), settings={"eval.tasks": 20})


def test_the_length_penalty_counts_the_tokens_that_the_endpoint_reports(server):
    status, body = says("a")
    settings = {"rewards.length": {"limit": 10, "buffer": 4}}
    reply = status, body | {"usage": {"completion_tokens": 8}}
    assert server.evaluate("reverse-text", reply, settings=settings).rewards["length"] == -0.5


def test_a_filtered_conversation_ends_and_a_refusal_is_the_reply(server):
    episode = server.evaluate("gridworld", rejecting(is_later_turn, code="content_filter"))
    assert (episode.stop, episode.error) == ("truncated", None)
    episode = server.evaluate("reverse-text", says(refusal="I decline."))
    assert (episode.reply, episode.error) == ("I decline.", None)


def test_a_rejection_that_short_messages_get_too_stops_the_evaluation(server):
    one_turn_only = rejecting(lambda request: len(request["messages"]) > 2, message="one turn")
    with pytest.raises(gh.RunError, match="one turn"):
        server.evaluate("gridworld", one_turn_only)
    with pytest.raises(gh.RunError, match=r"bad key \[hidden\].*OPENAI_API_KEY"):
        server.evaluate("reverse-text", (401, {"error": {"message": f"bad key {KEY}"}}))
    with pytest.raises(gh.RunError, match="no chat completion"):
        server.evaluate("reverse-text", (200, {"hello": 1}))


def test_the_token_limit_has_both_its_names_until_the_server_refuses_the_older(server):
    settings = {"sampling.max_tokens": 7, "rollout.max_turns": 3}
    server.evaluate("gridworld", says("?"), settings=settings)
    assert {(r["max_tokens"], r["max_completion_tokens"]) for r in server.requests} == {(7, 7)}
    server.evaluate("gridworld", rejecting(lambda r: "max_tokens" in r), settings=settings)
    later = list(filter(is_later_turn, server.requests))
    assert [(r.get("max_tokens"), r["max_completion_tokens"]) for r in later] == [(None, 7)] * 2


@pytest.mark.parametrize(
    ("content", "reply", "reasoning"),
    [
        ("Hm\n</think>\n\na", "a", "Hm"),
        ("[THINK]Hm[/THINK]a", "a", "Hm"),
        ("Hm[/THINK]a", "a", "Hm"),
        ("Write <think> and </think>.", "Write <think> and </think>.", ""),
    ],
)
def test_thinking_is_found_without_knowing_the_servers_template(server, content, reply, reasoning):
    episode = server.evaluate("reverse-text", says(content))
    assert (episode.reply, episode.reasoning) == (reply, reasoning)


def test_opened_thinking_that_is_cut_off_is_no_reply(server):
    script = says("Hm</think>?"), says("Perhaps left", reason="length")
    episode = server.evaluate("gridworld", *script, settings={"rollout.max_turns": 2})
    assert (episode.reply, episode.reasoning) == ("", "Perhaps left")


def complete(server, *script, optional=None, **options):
    server.script = script
    client = gh.ChatClient(f"http://127.0.0.1:{server.server_port}/v1", "m", **options)
    return client.complete([{"role": "user", "content": "Hello."}], {}, optional).message.content


@pytest.mark.parametrize(
    "fault",
    [
        says("half a rep", reason="error"),
        (200, {"error": {"code": 503, "message": "no provider"}}),
        (200, {"error": "overloaded"}),
        (200, {"choices": [{"message": {"content": ""}, "error": {"code": "server_error"}}]}),
    ],
)
def test_an_error_inside_a_200_is_tried_again_and_is_never_a_reply(server, fault):
    assert complete(server, fault, says("whole")) == "whole"
    with pytest.raises(gh.ChatClient.Error) as failure:
        complete(server, fault)
    assert failure.value.cause == "transient"


def test_a_rate_limit_is_waited_out_for_longer_than_the_retries_last(server, monkeypatch):
    monkeypatch.setattr("grpohub.api.chat_client.RATE_LIMIT_PAUSE", 0)
    assert complete(server, *[(429, {})] * 9, says("at last"), retries=1) == "at last"


@pytest.mark.parametrize(
    ("code", "retries", "cause"), [("insufficient_quota", 1, "setup"), (None, 0, "transient")]
)
def test_an_empty_account_is_not_waited_for_nor_is_anything_without_retries(
    server, code, retries, cause
):
    with pytest.raises(gh.ChatClient.Error) as failure:
        complete(server, (429, {"error": {"code": code}}), retries=retries)
    assert (failure.value.cause, len(server.requests)) == (cause, retries + 1)


def test_only_the_optional_fields_that_the_server_refuses_are_left_out(server):
    picky = rejecting(lambda request: request.keys() & {"temperature", "logprobs"})
    assert complete(server, picky, optional={"temperature": 0, "seed": 1, "logprobs": True}) == "?"
    assert server.requests[-1] == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hello."}],
        "seed": 1,
    }


def test_the_query_of_the_url_stays_behind_the_route(server):
    server.evaluate("reverse-text", says("a"), query="?api-version=2024-10-21&sig=a%2Fb")
    assert server.paths == ["/v1/chat/completions?api-version=2024-10-21&sig=a%2Fb"]


def test_a_field_that_the_endpoint_refuses_can_be_left_out_or_replaced(server):
    refusal = 400, {"error": {"message": "Unknown parameter: 'seed'."}}
    with pytest.raises(gh.RunError, match=r"--set eval\.request\.seed=false"):
        server.evaluate("reverse-text", refusal)
    assert server.requests[0]["temperature"] == 0
    request = {"seed": False, "temperature": False, "max_completion_tokens": False, "max_tokens": 9}
    settings = {f"eval.request.{name}": value for name, value in request.items()}
    known = {"model", "messages", "max_tokens"}
    strict = rejecting(lambda request: request.keys() - known)
    assert server.evaluate("reverse-text", strict, settings=settings).reply == "?"
    assert server.requests[-1].keys() == known


@pytest.mark.parametrize(
    ("reply", "settings", "sent_back"),
    [
        (says("a", reasoning_content="Hm"), {}, {"reasoning_content": "Hm"}),
        (says("a", reasoning="Hm"), {}, {"reasoning": "Hm"}),
        (says("a", reasoning="Hm"), {"eval.request.reasoning_content": False}, {}),
        (says("<think>Hm</think>a"), {}, {}),
    ],
)
def test_reasoning_goes_back_under_the_endpoints_own_name(server, reply, settings, sent_back):
    episode = server.evaluate(Letters, reply, settings=settings)
    assert episode.messages[1]["reasoning_content"] == "Hm"
    assert server.requests[1]["messages"][1] == {"role": "assistant", "content": "a", **sent_back}


MANY_REQUESTS = """
import resource, sys, threading
from concurrent.futures import ThreadPoolExecutor
import grpohub as gh

resource.setrlimit(resource.RLIMIT_NOFILE, (32, 64))
clients = [gh.ChatClient(sys.argv[1], "m", retries=0) for _ in range(2)]
assert resource.getrlimit(resource.RLIMIT_NOFILE) == (64, 64)
together = threading.Barrier(100)

def ask(number):
    together.wait()
    clients[number % 2].complete([], {})

clients[0].complete([], {})
with ThreadPoolExecutor(100) as pool:
    list(pool.map(ask, range(100)))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit")
def test_more_requests_at_once_than_the_limit_on_open_files_wait_their_turn(server):
    server.script = [says("a")]
    server.delay = 0.3
    server.socket.listen(256)
    url = f"http://127.0.0.1:{server.server_port}/v1"
    subprocess.run([sys.executable, "-c", MANY_REQUESTS, url], check=True)
    assert len(server.requests) == 101


def test_it_needs_the_endpoints_name_for_the_model(cli):
    assert "as --model" in cli("eval", "reverse-text", "--url", "http://127.0.0.1:1").err
    assert "looks like" in cli("eval", "gridworld", "--url=http://127.0.0.1:1v1", "--model=m").err


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        ('{"note": "a\n</tool_call>"}', {"note": "a\n</tool_call>"}),
        ({"note": "an object"}, {"note": "an object"}),
        ("null", {}),
        (None, {}),
    ],
)
def test_arguments_are_read_however_the_endpoint_sends_them(server, given, arguments):
    episode = server.evaluate(Calculator, says(None, ("add", given)), says("done"))
    (call,) = episode.messages[1]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == arguments


def test_stop_strings_are_sent_except_closing_tags_which_stay_in_the_reply(server):
    stop = {"sampling.stop": ["\nQ:", "</answer>"]}
    said = says("<answer>4</answer> and so on", reason="length")
    episode = server.evaluate("reverse-text", said, settings=stop)
    assert server.requests[0]["stop"] == ["\nQ:"]
    assert (episode.reply, episode.cut_off) == ("<answer>4</answer>", False)


def test_a_prefill_is_refused_because_an_endpoint_would_take_it_for_a_finished_turn(server):
    class Prefilled(gh.SingleTurnEnv):
        rewards = {"noise": 1.0}

        def tasks(self, split):
            prompt = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is"}]
            return [gh.Task(split, prompt)]

    with pytest.raises(gh.UsageError, match="cannot continue"):
        server.evaluate(Prefilled, says("4"))
    assert not server.requests


def function(name, **fields):
    parameters = {"type": "object", "properties": {}}
    described = {"name": name, "description": "", "parameters": parameters, **fields}
    return {"type": "function", "function": described}


def only(*names, mode):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


TOOLS = [function("a", strict=True), function("b"), function("c")]
NAMED_SCHEMA = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"enum": [1]}}}


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"response_format": NAMED_SCHEMA}, {}),
        ({"response_format": {"type": "json_object"}}, {}),
        ({"tools": TOOLS, "tool_choice": "none"}, {}),
        ({"tools": TOOLS, "tool_choice": "required"}, {}),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "b"}}}, {}),
        (
            {"tools": TOOLS, "tool_choice": only("a", "b", mode="required")},
            {"tools": TOOLS[:2], "tool_choice": "required"},
        ),
    ],
)
def test_an_agents_structured_output_is_asked_of_the_endpoint(server, asked, sent):
    class Agent(gh.AgentEnv):
        rewards = {"noise": 1.0}

        def tasks(self, split):
            return [gh.Task("0", "Well?")]

        def run(self, policy):
            client = openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key)
            messages = [{"role": "user", "content": "Well?"}]
            client.chat.completions.create(model="any", messages=messages, **asked)

    assert server.evaluate(Agent, says("1")).error is None
    assert {name: server.requests[0][name] for name in asked} == asked | sent
