"""Environments that tests name by this file's path. They report through the working folder."""

import asyncio
import ctypes
import functools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import psutil

import grpohub as gh
from grpohub.secrets.redaction import remember_secrets

UNPICKLABLE = threading.Lock()


def note(name, **facts):
    with Path(f"{name}.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **facts}) + "\n")


def is_first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@functools.cache
def greet_once():
    logging.getLogger("plugin").warning("The plugin says hello.")


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def is_dull(task):
    """Its episodes all get one reward, so its group is dropped and refilled."""
    return task.id.endswith(("0", "3", "6", "9"))


@gh.group_reward
def later(episodes):
    if is_dull(episodes[0].task):
        return [0.0] * len(episodes)
    return [sum(other.reply < episode.reply for other in episodes) / 4 for episode in episodes]


later.ranks_within_group = True


class Wandering(gh.Env):
    """Episodes differ in their turns and their speed, and some end because the context is full."""

    max_turns = 4
    rewards = {"env": 1.0, "later": 0.1}
    defaults = {
        "sampling.max_tokens": 6,
        "sampling.stop": ["e"],
        "rollout.max_context": 160,
        "optimizer.lr": 0.02,
        "eval.tasks": 3,
        "batch.prompts": 3,
        "batch.group_size": 4,
    }

    def tasks(self, split):
        note("tasks")
        return [gh.Task(f"{split}{n}", f"hello {split} {n}") for n in range(16)]

    def step(self, action):
        with UNPICKLABLE:
            note(
                "steps",
                home=str(Path.home()),
                nice=os.nice(0),
                torch="torch" in sys.modules,
                key=os.environ.get("JUDGE_API_KEY"),
            )
        chance = sum(action.encode())
        time.sleep(chance % 5 / 500)
        observation = "x " * 200 if chance % 4 == 0 else "And then"
        if is_dull(self.task):
            return observation, 0.5, True, False, {}
        return observation, chance % 7 / 7, chance % 5 == 0, False, {}


class Killing(Wandering):
    """When a file says so, one episode kills its worker, or the cluster's second node."""

    @classmethod
    def load(cls, config):
        if "NODE" in os.environ:
            note("loads")

    def step(self, action):
        if Path("kill-worker").exists() and is_first_time("killed-worker"):
            os.kill(os.getpid(), signal.SIGKILL)
        is_due = Path("kill-node").exists() and os.environ.get("NODE") == "second"
        if is_due and is_first_time("killed-node"):
            raylet = psutil.Process().parent()
            assert raylet.name() == "raylet"
            raylet.kill()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Troubled(gh.Env):
    """Each task's id says what goes wrong in it."""

    class Config(gh.EnvConfig):
        ids: list[str]

    defaults = {"eval.every": 0}

    def tasks(self, split):
        return [gh.Task(name, "Go.") for name in self.config.ids]

    def solve(self):
        if self.task.id != "unsolvable":
            return "Done."
        while len(Path("running.jsonl").read_text().splitlines()) < 6:
            time.sleep(0.05)
        return None

    def step(self, action):
        name = self.task.id
        note("steps", task=name)
        if name == "always-crashes":
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "hangs-once" and is_first_time("hung"):
            hold_the_gil(600)
        if name.startswith("raises"):
            greet_once()
            warnings.warn("The plugin is old.", stacklevel=1)
            # A client or an MCP server that is made for a task does this.
            remember_secrets("client", {"api_key": f"{name}-secret-key-1"})
            raise ValueError(name)
        return "", 1.0, True, False, {}


@gh.reward
def slow(episode):
    """It holds the GIL for longer than a hang in `step` may last, but within its own limit."""
    if episode.task.id == "slow":
        hold_the_gil(8)
    return 1.0


class Counted(gh.Env):
    class Config(gh.EnvConfig):
        seconds: float = 0.05
        wait_for: int = 1
        """No episode ends before this many have begun, however late a worker is."""

    def tasks(self, split):
        return [gh.Task(str(number), "Go.") for number in range(6)]

    def solve(self):
        return "Done."

    async def step(self, action):
        note("running", change=1)
        while Path("running.jsonl").read_text().count('"change": 1') < self.config.wait_for:
            await asyncio.sleep(0.01)
        await asyncio.sleep(self.config.seconds)
        note("running", change=-1)
        return "", 1.0, True, False, {}

    def close(self):
        if hasattr(self, "task"):
            note("closed")


class Occupied(gh.ToolEnv):
    """It waits for ever, with a child, a sandbox, and an MCP server that ignores every hint."""

    defaults = {"eval.every": 0}
    server = Path(__file__).parents[1] / "mcp_servers/plain.py"
    mcp_servers = [{"command": sys.executable, "args": ["-S", server, "stubborn"]}]

    def tasks(self, split):
        return [gh.Task("1", "Go.")]

    def solve(self):
        return self.write_call("wait")

    @gh.tool
    def wait(self) -> None:
        """Wait."""
        child = subprocess.Popen(["sleep", "600"])
        with gh.Workspace() as workspace:
            workspace.run("sleep 600 > /dev/null 2>&1 &")
            note("occupied")
            child.wait()


_ASKING = """
import json, os, urllib.request as http
schema = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}
wanted = {"name": "reply", "schema": schema | {"additionalProperties": False}}
body = {"messages": [{"role": "user", "content": "hello"}]}
body["response_format"] = {"type": "json_schema", "json_schema": wanted}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
headers = {"x-api-key": os.environ["OPENAI_API_KEY"]}
answer = json.load(http.urlopen(http.Request(url, json.dumps(body).encode(), headers)))
print(answer["choices"][0]["message"]["content"])
"""


class Delegating(gh.AgentEnv):
    """Its child process asks for JSON."""

    rewards = {"number": gh.Reward(lambda episode: json.loads(episode.reply)["n"])}
    defaults = {"sampling.max_tokens": 64}

    def tasks(self, split):
        return [gh.Task(str(number), "Go.") for number in range(4)]

    def run(self, policy):
        note("agents", url=policy.base_url)
        command = [sys.executable, "-S", "-c", _ASKING]
        return subprocess.check_output(command, env=os.environ | policy.environ, text=True)
