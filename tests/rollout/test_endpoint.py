"""Faults of an endpoint, from a scripted server. tests/serving has the test against a real one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import grpohub as gh
from calculator import Calculator

KEY = "sk-never-to-be-shown"


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            httpd.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, reply = httpd.script[min(len(httpd.requests), len(httpd.script)) - 1]
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    def evaluate(env, *script):
        httpd.script, url = script, f"http://127.0.0.1:{httpd.server_port}/v1"
        return gh.evaluate(env, url=url, model="m", settings={"eval.tasks": 1}).episodes[0]

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests, httpd.evaluate = [], evaluate
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def says(content=None, *calls, reason="stop"):
    calls = [
        {"id": "x", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls
    ]
    message = {"role": "assistant", "content": content, "tool_calls": calls}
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
