"""Environments on the servers in mcp_servers/."""

import sys
from pathlib import Path

import psutil

import grpohub as gh
from configs import spec_of
from grpohub.rollout.environments import build_rollout_env
from grpohub.rollout.turn import RolloutPolicy
from grpohub.rollout.worker import run_tasks
from grpohub.types.trajectory import SeededTask

FOLDER = Path(__file__).with_name("mcp_servers")
SHOP = {"command": sys.executable, "args": [FOLDER / "shop.py"]}
TASK = gh.Task("1", "Go.", "1")
call = gh.ToolEnv.write_call


def plain(*flags, **keys):
    return {"command": sys.executable, "args": ["-S", FOLDER / "plain.py", *flags], **keys}


class Served(gh.ToolEnv):
    """Read the task's word from a server's variable, and submit it."""

    defaults = {"sampling.max_tokens": 96, "eval.tasks": 2}
    max_turns = 8

    def tasks(self, split):
        words = ["ant", "bee"] if split == "train" else ["cat", "dog"]
        return [gh.Task(word, f"What is the word for {split} {word[0]}?", word) for word in words]

    @gh.tool
    def submit(self, word: str) -> None:
        """Give the word."""
        self.end(reward=float(word == self.task.answer))


class PerTask(Served):
    @property
    def mcp_servers(self):
        return [plain(env={"WORD": self.task.answer})]

    def solve(self):
        if self.metrics["tool_calls"]:
            return call("submit", word=self.task.answer)
        return call("variable", name="WORD")


class Shop(Served):
    mcp_servers = [SHOP]


def env_on(*servers, **attributes):
    return type("Variant", (Served,), {"mcp_servers": list(servers), **attributes})


class Script(RolloutPolicy):
    """Gives every episode the same replies."""

    def __init__(self, replies):
        self.replies = replies

    async def reply(self, turn):
        if turn.number == len(self.replies):
            return "max_turns"
        return turn.reply_from_text(self.replies[turn.number])


def run(env, *replies, size=1, timeout=300):
    """The trajectories of one group, which tell whose failure an error is."""
    spec = spec_of(env, settings={"rollout.timeout": timeout})
    tasks = [SeededTask(TASK, ("test",))]
    (group,) = run_tasks(build_rollout_env(spec), Script(replies), tasks, size)
    return group.trajectories


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def events():
    path = Path("events.txt")
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def started():
    return [int(pid) for event, pid in events() if event == "started"]


def running():
    return [psutil.Process(pid) for pid in started() if psutil.pid_exists(pid)]
