"""An environment on MCP servers works in every command."""

import io
import json
import os
import re
import runpy
import socket
import sys
from pathlib import Path

import pytest

import grpohub as gh
import mcp_envs
import tiny
from grpohub.tools.check.baselines import baseline_policies
from mcp_envs import TASK, PerTask, env_on, plain, results, running, started

PER_TASK = f"{mcp_envs.__file__}:PerTask"
WITHOUT_SERVER = f"{mcp_envs.__file__}:Served"
SHOP = f"{mcp_envs.__file__}:Shop"
SMALL = {"batch.prompts": 1, "batch.group_size": 2, "eval.every": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 64, "max_position_embeddings": 4096, "initializer_range": 0.02}
    return tiny.save_model("llama", tmp_path_factory.mktemp("model"), **shape)


def write_conversations(*conversations):
    lines = (json.dumps({"messages": messages}) for messages in conversations)
    Path("conversations.jsonl").write_text("\n".join(lines))
    return "conversations.jsonl"


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.long
def test_the_example_of_the_docs_trains_on_its_server(model, monkeypatch, read_lines):
    page = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
    section = page.partition("## MCP servers")[2]
    example, server, *_ = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert len([line for line in example.splitlines() if line]) <= 10
    Path("example.py").write_text(example)
    Path("server.py").write_text(server)
    train = gh.train
    results = []

    def warm_up_and_train(env, settings):
        # A random model calls no tool, so it first learns to ask for one bin and to guess.
        tool_call = {"type": "function", "function": {"name": "count", "arguments": {"bin": 12}}}
        conversations = (
            [
                said("user", task.prompt),
                {"role": "assistant", "content": "", "tool_calls": [tool_call | {"id": "1"}]},
                {"role": "tool", "tool_call_id": "1", "content": "4"},
                said("assistant", guess),
            ]
            for task in env().tasks("train")
            for guess in "124"
        )
        data = write_conversations(*conversations)
        warm_up = {"lora.rank": 0, "optimizer.lr": 0.01, "batch.prompts": 4, "eval.every": 0}
        warm = gh.sft(env, data=data, model=model, steps=120, settings=warm_up, quiet=True)
        settings = settings | {"sampling.temperature": 0.6, "eval.every": 0}
        results.append(train(env, model=warm.path, steps=2, settings=settings, quiet=True))

    monkeypatch.setattr(gh, "train", warm_up_and_train)
    runpy.run_path("example.py")
    (result,) = results
    assert all(metrics["staleness/kl"] < 1e-6 for metrics in result.metrics)
    assert any(metrics["grad_norm"] > 0 for metrics in result.metrics)
    episodes = read_lines(result.path / "episodes/step-000001.jsonl")
    assert "4" in [m["content"] for e in episodes for m in e["messages"] if m["role"] == "tool"]


@pytest.mark.long
def test_sft_and_eval_follow_solve_through_each_tasks_own_server(model, trained_on):
    gh.sft(PerTask, model=model, steps=1, settings=SMALL, quiet=True)
    (sample,) = trained_on
    text = tiny.tokenizer().decode(sample.branches[0].ids)
    assert re.search(r"- variable\(.*<tool_response>\s*(ant|bee)", text, re.DOTALL)
    assert gh.evaluate(PerTask, solve=True).reward == 1
    assert not running()


def test_sft_from_a_file_shows_the_servers_tools(model, trained_on):
    data = write_conversations([said("user", "Hello"), said("assistant", "Hi")])
    gh.sft(PerTask, data=data, model=model, steps=1, settings=SMALL, quiet=True)
    assert "- variable(" in tiny.tokenizer().decode(trained_on[0].branches[0].ids)


def test_no_key_reaches_the_runs_folder(model):
    key = "z9y8x7w6v5u4t3s2"
    dies = plain("broken", env={"API_KEY": key})

    class Leaky(PerTask):
        @property
        def mcp_servers(self):
            return [dies if self.task.id == "dog" else plain(env={"API_KEY": key})]

    settings = SMALL | {"eval.every": 1, "sampling.max_tokens": 4}
    folder = gh.train(Leaky, model=model, steps=1, settings=settings, quiet=True).path
    files = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    assert any(b"no database for [hidden]" in data for data in files)
    assert not any(key.encode() in data for data in files)


def test_a_server_that_does_not_start_is_refused_before_a_run_begins(model):
    with pytest.raises(gh.UsageError, match="no database"):
        gh.train(env_on(plain("broken")), model=model, steps=1, quiet=True, out="run")
    assert len(started()) == 1 and not Path("run").exists()


def test_a_server_that_cannot_be_reached_is_refused_before_a_run_begins(model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    with pytest.raises(gh.RunError, match="did not start"):
        gh.train(env_on({"url": url}), model=model, steps=1, quiet=True, out="run")
    assert not Path("run").exists()


@pytest.mark.long
def test_info_and_plan_know_the_servers_tools(cli, model):
    assert "variable(name: any)" in cli("info", PER_TASK).out
    plans = [cli("plan", env, "--model", model).out for env in (WITHOUT_SERVER, PER_TASK)]
    without, served = (int(re.search(r"prompts\s+of\s+(\d+)\s", plan)[1]) for plan in plans)
    assert served > without + 200


def test_a_person_calls_a_tool_with_a_dash_in_its_name(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO('get-price("lemon cake")\nsubmit("cat")\n'))
    shown = cli("play", SHOP, "--task", "cat").out
    assert re.search(r"\b100\b", shown) and "step reward +1" in shown


@pytest.mark.long
def test_it_runs_in_a_worker_process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    def play():
        return results(gh.play(PerTask, TASK, [PerTask.write_call("variable", name="WORD")]))

    assert gh.isolated(play, timeout=120)() == ["1"]
    assert started() and not running()


@pytest.mark.parametrize("servers", [[plain()], PerTask.mcp_servers], ids=["list", "property"])
def test_the_check_tries_to_quit_with_only_the_environments_own_tools(servers):
    class Generous(PerTask):
        mcp_servers = servers

        @gh.tool
        def give_up(self) -> None:
            self.end(reward=1)

    baselines = baseline_policies(Generous(), max_turns=8, solved=[])
    replies = [baseline.script(None) for baseline in baselines if baseline.name == "stop-at-once"]
    assert replies == [Generous.write_call("give_up")]


@pytest.mark.long
def test_it_passes_the_check():
    verdict = gh.check(PerTask)
    assert not verdict.faults and not running()
