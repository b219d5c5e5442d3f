"""Runs with workers give what one process gives."""

import os
import select
import signal
import socket
import textwrap
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import grpohub as gh
import torchrun
from grpohub.backends.local.sampling.local import LocalSampler
from looking import Looking
from processes import survivors
from worker_reports import notes, pids, plugin, wait_until

pytestmark = pytest.mark.long


def weights(result):
    return safetensors.torch.load_file(result.checkpoint / "adapter_model.safetensors")


def episodes(result):
    return {path.name: path.read_text() for path in result.path.glob("episodes/*.jsonl")}


def without_times(result):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in result.metrics]


def test_in_lockstep_the_batches_episodes_and_weights_are_bitwise_those_of_one_process(
    llama, monkeypatch
):
    batches = []
    submit = LocalSampler.submit

    def spy(self, requests):
        batches.append([(r.prompt.ids, r.seed, r.group, r.stop_strings.texts) for r in requests])
        return submit(self, requests)

    monkeypatch.setattr(LocalSampler, "submit", spy)
    monkeypatch.setenv("JUDGE_API_KEY", "key-of-the-judge-1")
    # Fewer episodes run at once than a batch has, so the order in which they start matters too.
    settings = {"device": "cpu", "rollout.concurrency": 5, "batch.refill": True, "eval.every": 3}
    settings |= {"difficulty.tasks": 10, "difficulty.below": 9}

    def train(workers):
        batches.clear()
        given = settings | {"rollout.workers": workers}
        result = gh.train(plugin("Wandering"), model=llama, steps=3, settings=given, quiet=True)
        return result, list(batches)

    alone, batches_alone = train(0)
    Path("steps.jsonl").unlink()
    children = psutil.Process().children(recursive=True)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        # Ray's calls to cloud metadata services would come here.
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        shared, batches_shared = train(2)
        assert not select.select([proxy], [], [], 0)[0]

    assert batches_shared == batches_alone
    assert max(map(len, batches_alone)) == 5
    assert episodes(shared) == episodes(alone)
    for stop in ("terminated", "max_turns", "max_context"):
        assert f'"{stop}"' in "".join(episodes(alone).values())
    assert without_times(shared) == without_times(alone)
    assert all(row["grad_norm"] > 0 for row in alone.metrics[1:])
    assert any(len(text.splitlines()) > 3 * 4 for text in episodes(alone).values())
    assert any("win_rate" in key for key in alone.metrics[-1])
    for name, tensor in weights(alone).items():
        assert torch.equal(weights(shared)[name], tensor)

    assert len(pids("steps") - {os.getpid()}) == 2
    assert pids("tasks") == {os.getpid()}
    assert {(note["torch"], note["key"], note["home"]) for note in notes("steps")} == {
        (False, "key-of-the-judge-1", str(Path.home()))
    }
    assert {note["nice"] for note in notes("steps")} == {os.nice(0)}
    assert set(psutil.Process().children(recursive=True)) <= set(children)


def test_pictures_agents_and_an_environment_without_workers_train_in_one_mix_with_overlap(
    vision_folder_of,
):
    envs = [Looking, plugin("Delegating"), plugin("Wandering")]
    settings = {"device": "cpu", "eval.every": 0, "sampling.overlap": True, "optimizer.lr": 0}
    settings |= {"batch.prompts": 6, "batch.group_size": 2, "rollout.workers": 2}
    settings |= {"envs.Looking.rollout.workers": 1, "envs.Wandering.rollout.workers": 0}
    model = str(vision_folder_of("smolvlm"))
    result = gh.train(envs, model=model, steps=2, settings=settings, quiet=True)
    for row in result.metrics[-2:]:
        assert row["reward/unscored"] == 0
        assert row["staleness/kl"] < 1e-6
        assert 1 <= row["env/Delegating/reward/mean"] <= 3
    assert pids("steps") == {os.getpid()}
    assert len({note["url"] for note in notes("agents")}) == len(pids("agents")) == 2


SCRIPT = """
import dataclasses, json, os, time
from pathlib import Path
import grpohub as gh

@dataclasses.dataclass
class Secret:
    word: str

class InScript(gh.Env):
    def tasks(self, split):
        return [gh.Task(str(n), "hello", data={"secret": Secret("hello")}) for n in range(4)]

    def solve(self):
        return self.task.data["secret"].word

    def step(self, action):
        with Path("steps.jsonl").open("a") as file:
            rank = [name for name in ("RANK", "TORCHELASTIC_RUN_ID") if name in os.environ]
            file.write(json.dumps({"pid": os.getpid(), "rank": rank}) + "\\n")
        while Path("hold").exists():
            Path("held").touch()
            time.sleep(0.1)
        return "", 1.0, True, False, {}

def closure(scale):
    return lambda episode: scale * len(episode.reply)

InScript.rewards = {"scaled": gh.Reward(closure(2))}
settings = {"device": "cpu", "rollout.workers": 1, "eval.every": 0, "checkpoint.every": 0}
hold = lambda metrics: Path("hold").touch()
gh.sft(InScript, model=MODEL, steps=3, out="run", settings=settings, callbacks=[hold])
"""


def test_a_script_under_torchrun_has_workers_that_are_no_ranks_and_saves_on_sigterm(
    llama, read_lines
):
    Path("script.py").write_text(f"MODEL = {llama!r}\n{textwrap.dedent(SCRIPT)}")
    process = torchrun.start("script.py")
    try:
        wait_until(lambda: Path("held").exists() or process.poll() is not None)
        started = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.send_signal(signal.SIGTERM)
        output = torchrun.finish(process, succeeds=False)
    assert [path.name[-1] for path in Path("run/checkpoints").glob("step-*")] == ["1"], output
    # Rank 0 itself runs one episode, to see that there is a `solve`.
    on_rank, *on_worker = (len(note["rank"]) for note in notes("steps"))
    assert (on_rank, set(on_worker)) == (2, {0})
    assert {row["reward"] for row in read_lines(Path("run/episodes/step-000001.jsonl"))} == {10}
    assert survivors(started) == []
