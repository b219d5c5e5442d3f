"""A judge on loopback that knows the truth: the reply with more lower-case letters is better."""

import html
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAMES = ("pairwise-judge", "ranking-judge")
POSITION_BIAS = 5
"""The letters that a ranking adds to the reply which it is shown first."""


def letters_in(reply):
    return sum("a" <= character <= "z" for character in reply) if reply.strip() else -1


def _answer(prompt):
    replies = re.findall(r"<reply_(\w+)>\n(.*?)\n</reply_", prompt, re.DOTALL)
    counts = {name: letters_in(html.unescape(text)) for name, text in replies}
    if "Answer A or B." in prompt:
        # A tie goes to the first, as a real judge's position bias would have it.
        return "A" if counts["A"] >= counts["B"] else "B"
    counts["A"] += POSITION_BIAS
    label = re.findall(r"Verdict \w+", prompt)[-1]
    return f"{label}: " + ", ".join(f"{name}={count}" for name, count in counts.items())


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.on_request()
        message = {"content": _answer(request["messages"][0]["content"])}
        self.send_response(503 if self.server.is_down else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    is_down = False

    def on_request(self):
        pass

    def settings(self, name="pairwise-judge", weight=1.0, table="rewards"):
        url = f"http://127.0.0.1:{self.server_port}/v1"
        options = {"name": name, "url": url, "model": "truth", "retries": 0, "weight": weight}
        return {f"{table}.truth.{option}": value for option, value in options.items()}


@contextmanager
def serving():
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
