import logging
import math
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import grpohub as gh
from letters import Letters

NASTY = """
import ctypes, itertools, pathlib
import grpohub as gh
from letters import Letters

def due(episode):
    return episode.task.id == "train3" and pathlib.Path("run/checkpoints").exists()

@gh.reward
def crashes(episode):
    return ctypes.string_at(0) if due(episode) else float(len(episode.reply))

@gh.reward
def freezes(episode):
    return sum(itertools.repeat(1, 10**15)) if due(episode) else float(len(episode.reply))
"""


def spin():
    while True:
        pass


def fail():
    raise KeyError("no such thing at https://me:hush@localhost/?api_key=hush")


FAULTS = {
    "raises": fail,
    "exits": sys.exit,
    "hangs": lambda: time.sleep(30),
    "spins": spin,
    "nan": lambda: math.nan,
    "text": lambda: "1",
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("where", ["step", "reward"])
def test_a_fault_costs_its_episode_and_is_logged_once(where, fault, train, caplog):
    def value(task):
        return FAULTS[fault]() if task.id == "bad" else 0.0

    class Shaky(Letters):
        rewards = {"env": 1, "own": gh.Reward(lambda e: value(e.task) if where == "reward" else 0)}

        def tasks(self, split):
            return [gh.Task(name, "hello") for name in ("a", "b", "bad")]

        def step(self, action):
            seen, reward, *rest = super().step(action)
            return seen, (value(self.task) if where == "step" else 0) or reward, *rest

    before = set(threading.enumerate())
    limits = {"rollout.timeout": 1, "rewards.own.timeout": 1, "eval.every": 0}
    result = train(Shaky, steps=1, settings={**limits, "batch": {"prompts": 3, "group_size": 2}})
    (row,) = result.metrics
    assert (row["reward/unscored"], row["grad_norm"] > 0) == (2, True)
    (record,) = [record for record in caplog.records if "shown once" in record.getMessage()]
    assert ("Traceback" in logging.Formatter().format(record)) == (fault in ("raises", "exits"))
    assert ("isolate" in record.getMessage()) == (fault in ("hangs", "spins"))
    for thread in set(threading.enumerate()) - before:
        frame = sys._current_frames().get(thread.ident)
        assert frame is None or frame.f_code.co_name != "spin"


def test_a_run_in_which_most_episodes_fail_stops_with_the_cause_and_is_saved(train):
    def picky(episode):
        return float(len(episode.reply)) if episode.task.id == "train0" else fail()

    broken = type("Broken", (Letters,), {"rewards": {"picky": gh.Reward(picky)}})
    with pytest.raises(gh.RunError, match=r"3 steps in a row had mostly unscored.*no such thing"):
        train(broken, steps=50, out="run", settings={"eval.every": 0})
    assert Path("run/checkpoints/step-000002").is_dir()
    assert "hush" not in Path("run/episodes/step-000001.jsonl").read_text()


def test_a_gradient_that_is_not_finite_skips_its_update(train):
    Path("mine.py").write_text(
        "def odd(batch):\n    return batch.logprobs * float('nan'), {}\n",
    )
    result = train(steps=2, settings={"algorithm.loss": "mine.py:odd"})
    assert (result.metrics[-1]["grad_norm"], result.after) == (None, result.before)


@pytest.mark.long
@pytest.mark.parametrize(
    ("reward", "words"), [("crashes", "died during a call to"), ("freezes", "blocks the whole")]
)
def test_a_reward_that_takes_the_process_down_is_named_and_isolate_cures_it(
    reward, words, llama, cli, read_lines, monkeypatch
):
    Path("nasty.py").write_text(NASTY)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    sets = ["eval.every=0", "checkpoint.every=1", "batch.prompts=8", "batch.group_size=2"]
    flags = [f"--set={flag}" for flag in (*sets, f"rewards.{reward}.timeout=1")]
    command = ["train", "nasty.py:Letters", f"--reward={reward}", f"--model={llama}", "--steps=4"]
    done = subprocess.run(
        [sys.executable, "-m", "grpohub", *command, *flags, "--out=run"],
        capture_output=True,
        text=True,
    )
    cure = f"--set rewards.{reward}.isolate=true"
    assert done.returncode < 0
    for said in (done.stderr, Path("run/log.txt").read_text()):
        assert all(text in said for text in (words, f"reward {reward!r}", cure, "--resume"))
    assert cli("train", "--resume", "--out=run", *cure.split()).code == 0
    rows = read_lines(Path("run/metrics.jsonl"))
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert max(row["reward/unscored"] for row in rows) >= 2
