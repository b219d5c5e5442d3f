"""Naming the environments of workers/plugins.py, and reading what they report."""

import json
import time
from pathlib import Path

PLUGINS = Path(__file__).with_name("workers") / "plugins.py"


def plugin(name):
    return f"{PLUGINS}:{name}"


def notes(name):
    path = Path(f"{name}.jsonl")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def pids(name):
    return {note["pid"] for note in notes(name)}


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
