"""A judge's server on loopback, whose answers a test scripts."""

import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpohub as gh


def completion(text, *top_tokens):
    """Each of `top_tokens` maps one position's top tokens to probabilities, chosen first."""

    def entry(token, chances):
        return {"token": token, "logprob": math.log(chances[token])}

    tokens = [
        entry(next(iter(c)), c) | {"top_logprobs": [entry(t, c) for t in c]} for c in top_tokens
    ]
    logprobs = {"content": tokens} if top_tokens else None
    return 200, {"choices": [{"message": {"content": text}, "logprobs": logprobs}]}


@contextmanager
def judge_server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            httpd.requests.append(body | {"key": self.headers["Authorization"]})
            content = body["messages"][0]["content"]
            status, reply = httpd.script.pop(0) if httpd.script else httpd.answer(content)
            if status == "hang":
                finished.wait()
                return
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    httpd, finished = ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Event()
    httpd.requests, httpd.script, httpd.answer = [], [], lambda content: completion("Yes")
    httpd.options = {"url": f"http://127.0.0.1:{httpd.server_port}/v1", "model": "m"}
    httpd.judge = lambda name="judge", **options: gh.get_reward(name, **httpd.options, **options)
    httpd.texts = lambda: [request["messages"][0]["content"] for request in httpd.requests]
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    yield httpd
    finished.set()
    httpd.shutdown()
    httpd.server_close()


def called(tool, result, **arguments):
    """A tool call and its result, as two messages."""
    function = {"name": tool, "arguments": json.dumps(arguments)}
    call = {"id": "c", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": result},
    ]


def said(role, content):
    return {"role": role, "content": content}


def worked(*messages, reply="Done.", start=(), task="t"):
    """An episode with these messages between its prompt and its reply."""
    task = gh.Task(task, "Fix the bug.")
    return gh.Episode(
        task, [*start, said("user", task.prompt), *messages, said("assistant", reply)]
    )
