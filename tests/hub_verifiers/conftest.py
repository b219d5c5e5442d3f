import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import grpohub as gh
import tiny


@pytest.fixture(autouse=True)
def environments(monkeypatch):
    """The tests' own environments, and those of verifiers' source distribution."""
    folders = [str(Path(__file__).parent / "environments"), str(Path(sys.prefix) / "fixtures")]
    for folder in folders:
        monkeypatch.syspath_prepend(folder)
        # Tool servers import the environment in a process of their own.
        monkeypatch.setenv("PYTHONPATH", folder, prepend=":")
    monkeypatch.setenv("UV_CACHE_DIR", str(Path(sys.prefix) / "uv-cache"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


@pytest.fixture
def evaluate_and_train(cli, model):
    """Run `grpohub eval` and one training step. Gives the step's metrics."""

    def run(name):
        settings = {"device": "cpu", "sampling.max_tokens": 6, "eval.tasks": 1}
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        done = cli("eval", name, "--model", model, "--json", *flags)
        assert done.code == 0, done.err
        assert json.loads(done.out)["reward"] is not None
        settings |= {"batch.prompts": 1, "batch.group_size": 2, "eval.every": 0}
        # A random model earns the same in every episode of most environments.
        settings |= {"rewards.noise.weight": 1.0}
        (metrics,) = gh.train(name, model=model, steps=1, settings=settings, quiet=True).metrics
        assert metrics["reward/unscored"] == 0
        assert metrics["grad_norm"] > 0
        assert metrics["staleness/kl"] < 1e-6
        return metrics

    return run


@pytest.fixture
def play():
    """Run the first evaluation task. A reply is text, or a tool's name and arguments."""

    def run(env, replies):
        texts = [r if isinstance(r, str) else gh.ToolEnv.write_call(r[0], **r[1]) for r in replies]
        return gh.play(env, env.tasks("eval")[0], texts)

    return run


class _Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.server.replies:
            self.send_error(503)
            return
        reply = self.server.replies.pop(0)
        message = {"role": "assistant", "content": reply}
        if not isinstance(reply, str):
            function = {"name": reply[0], "arguments": json.dumps(reply[1])}
            call = {"index": 0, "id": f"c{len(self.server.replies)}", "type": "function"}
            message |= {"content": None, "tool_calls": [call | {"function": function}]}
        streams = request.get("stream")
        choice = {"index": 0, "finish_reason": "stop", "delta" if streams else "message": message}
        kind = "chat.completion.chunk" if streams else "chat.completion"
        body = json.dumps(
            {"id": "1", "object": kind, "created": 0, "model": "m", "choices": [choice]}
        )
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if streams else body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve():
    """Start a chat completions server that has these replies and no part of grpohub."""
    servers = []

    def start(replies):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Scripted)
        server.replies = list(replies)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}/v1"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
