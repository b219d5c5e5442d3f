"""Faults of an endpoint, from a scripted server. tests/serving has the test against a real one."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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
            status, reply = httpd.script[min(len(httpd.requests), len(httpd.script)) - 1]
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


def test_a_broken_call_is_answered_in_a_conversation_that_endpoints_accept(server):
    name = Calculator().tool_schemas[0]["function"]["name"]
    server.evaluate(Calculator, says(None, (name, "{oops"), (name, "{}")), says("done"))
    *_, asked, result, complaint = server.requests[1]["messages"]
    assert [call["id"] for call in asked["tool_calls"]] == [result["tool_call_id"]]
    assert complaint["role"] == "user" and "not valid JSON" in complaint["content"]
    assert server.requests[0]["tools"] == Calculator().tool_schemas


def test_a_full_context_ends_the_episode_and_any_other_failure_the_evaluation(server):
    full = 400, {"error": {"message": "maximum context length is 8 tokens"}}
    assert server.evaluate("gridworld", says("?"), full).stop == "max_context"
    with pytest.raises(gh.RunError, match="maximum context length"):
        server.evaluate("reverse-text", full)
    with pytest.raises(gh.RunError, match=r"bad key \[hidden\].*OPENAI_API_KEY"):
        server.evaluate("reverse-text", (401, {"error": {"message": f"bad key {KEY}"}}))
    with pytest.raises(gh.RunError, match="no chat completion"):
        server.evaluate("reverse-text", (200, {"hello": 1}))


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
    server.evaluate("reverse-text", says("a"), settings=settings)
    assert server.requests[1].keys() == {"model", "messages", "max_tokens"}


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
