"""`grpohub info` lists the tools that an episode sends to the model, and no others."""

import re
from pathlib import Path

import pytest

from configs import spec_of
from grpohub.config.parsing import read_flags
from grpohub.rollout.environments import build_rollout_env, closing, training_order
from grpohub.rollout.turn import RolloutPolicy
from grpohub.rollout.worker import run_tasks

SOURCE = '''
import grpohub as gh

class Desk(gh.ToolEnv):
    def tasks(self, split):
        return [gh.Task("1", "Hello", data={"allowed": "read"})]

    @gh.tool
    def read(self) -> str:
        """Read."""

    @gh.tool
    def erase(self) -> str:
        """Erase."""

class ByTask(Desk):
    allowed = None

    def reset(self, **arguments):
        start = super().reset(**arguments)
        self.allowed = self.task.data["allowed"]
        return start

    @property
    def tool_schemas(self):
        return [t for t in super().tool_schemas if self.allowed in (None, t["function"]["name"])]

class LateProgrammatic(Desk):
    def reset(self, **arguments):
        self.programmatic = True
        return super().reset(**arguments)

class NoToolEnv(gh.SingleTurnEnv):
    rewards = {"exact-match": 1}
    tool_schemas = Desk().tool_schemas
    tasks = Desk.tasks

class Down(Desk):
    def reset(self, **arguments):
        raise ConnectionError("the desk is locked")
'''
SEC_SEARCH = ["bm25_search", "grep_corpus", "read_document", "curate", "drop_curated", "finish"]


class Recorder(RolloutPolicy):
    async def reply(self, turn):
        self.tools = [tool["function"]["name"] for tool in turn.tools]
        return "max_turns"


def tools_sent(env, flags):
    spec = spec_of(env, settings=read_flags(flags)[0])
    policy = Recorder()
    with closing(spec):
        run_tasks(build_rollout_env(spec, scored=False), policy, [training_order(spec).task(0)])
    return policy.tools


@pytest.mark.parametrize(
    ("env", "flags", "expected"),
    [
        ("desks.py:ByTask", [], ["read"]),
        ("desks.py:LateProgrammatic", [], ["python"]),
        ("desks.py:NoToolEnv", [], ["read", "erase"]),
        ("sec-search", [], SEC_SEARCH),
        ("sec-search", ["env.programmatic=true"], ["python"]),
    ],
)
def test_info_lists_the_tools_that_the_model_is_sent(env, flags, expected, cli):
    Path("desks.py").write_text(SOURCE)
    result = cli("info", env, *(f"--set={flag}" for flag in flags))
    section = result.out.partition("\nTools\n")[2].partition("\n\n")[0]
    assert result.code == 0
    assert re.findall(r"^  (\w+)\(", section, re.MULTILINE) == tools_sent(env, flags) == expected


def test_info_says_why_it_has_no_tools_if_no_episode_starts(cli):
    Path("desks.py").write_text(SOURCE)
    result = cli("info", "desks.py:Down")
    assert result.code == 0 and "Hello" in result.out and "erase" not in result.out
    assert "the desk is locked" in result.err and "The tools are not shown" in result.err
