"""A hub dataset stays at the commit that a run saved. The hub is a small server on loopback."""

import json
import socket
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest

import grpohub as gh
from configs import config_of
from grpohub.app.sft_builder import SftBuilder
from grpohub.config.saving import to_toml
from grpohub.rollout.environments import load_tasks

datasets = pytest.importorskip("datasets")

FILE = "train.jsonl"


class Hub(BaseHTTPRequestHandler):
    """Serves the dataset me/quiz, which has one file. `server.commits` has its versions."""

    def respond(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        commits = self.server.commits
        commit = next((commit for commit in commits if commit in path), list(commits)[-1])
        body = commits[commit]
        entries = [{"type": "file", "path": FILE, "size": len(body), "oid": commit}]
        if path.endswith((f"/tree/{commit}", "/tree/main")) or "/paths-info/" in path:
            body = json.dumps(entries).encode()
        elif path == "/api/datasets/me/quiz" or "/revision/" in path:
            body = json.dumps({"id": "me/quiz", "sha": commit}).encode()
        elif not path.endswith(FILE):
            body = b""
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header(*(("ETag", f'"{commit}"') if body else ("X-Error-Code", "EntryNotFound")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = respond

    def log_message(self, *arguments):
        pass


@pytest.fixture
def publish(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    hub = huggingface_hub.constants
    look_up = socket.getaddrinfo

    def only_the_server(host, port, *arguments, **options):
        assert (host, port) == server.server_address
        return look_up(host, port, *arguments, **options)

    for owner, name, value in [
        (hub, "ENDPOINT", url),
        (hub, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"),
        (hub, "HF_HUB_CACHE", str(tmp_path / "hub")),
        (hub, "HF_HUB_OFFLINE", False),
        (hub, "HF_HUB_DISABLE_TELEMETRY", True),
        (hub, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (socket, "getaddrinfo", only_the_server),
        (datasets.config, "HF_ENDPOINT", url),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "USE_PARQUET_EXPORT", False),
        (datasets.config, "HF_DATASETS_CACHE", str(tmp_path / "datasets")),
    ]:
        monkeypatch.setattr(owner, name, value)

    def add_commit(commit, word):
        rows = (json.dumps({"prompt": f"{word} {n}", "answer": str(n)}) + "\n" for n in range(9))
        server.commits[commit] = "".join(rows).encode()

    yield add_commit
    server.shutdown()
    server.server_close()


@pytest.mark.long
def test_a_run_resumes_on_its_own_commit_and_a_new_one_gets_the_newest(publish, llama, read_lines):
    publish("a" * 40, "old")
    settings = {"env.path": "me/quiz", "batch.prompts": 1, "sampling.max_tokens": 2}
    arguments = {"model": llama, "out": "run", "resume": True, "quiet": True}
    gh.train("dataset", steps=1, settings=settings, **arguments)
    saved = tomllib.loads(Path("run/config.toml").read_text())
    assert saved["env"]["commits"] == {"me/quiz": "a" * 40}

    publish("b" * 40, "new")
    gh.train("dataset", steps=2, settings=settings, **arguments)
    episode = read_lines(Path("run/episodes/step-000002.jsonl"))[0]
    assert episode["messages"][0]["content"].startswith("old")
    assert gh.make("dataset", path="me/quiz").tasks("train")[0].prompt.startswith("new")


@pytest.mark.long
def test_sft_data_stays_at_the_commit_that_the_run_saves(publish):
    def start(saved):
        config = config_of("reverse-text", settings={"sft.data": "me/quiz", **saved})
        builder = SftBuilder(config, [load_tasks(config.envs[0])])
        config = tomllib.loads(to_toml({"sft": builder.config.settings.sft}))
        return builder.conversations.longest()[0]["content"], config

    publish("a" * 40, "old")
    _, saved = start({})
    publish("b" * 40, "new")
    assert start(saved) == ("old 0", saved)
    assert start({})[0] == "new 0"
