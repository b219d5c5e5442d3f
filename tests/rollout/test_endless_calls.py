"""A reply cannot escape its score by making a call run past its time limit."""

import asyncio
import errno
import inspect
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

import grpohub as gh
from grpohub.isolation import call_limit
from grpohub.isolation.call_limit import CallLimit
from grpohub.isolation.calls import Caller
from grpohub.isolation.event_loop import submit
from grpohub.isolation.faults import Fault
from grpohub.isolation.plugin_thread import PluginThread
from grpohub.isolation.time_limit import CpuTimeoutError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads a thread's CPU time")

TASK = gh.Task("1", "What is 1 + 2?", "3")
SECONDS = 0.8


def act(reply):
    if reply == "loop":
        while True:
            pass
    if reply == "loop in a child":
        subprocess.run(["sh", "-c", "while :; do :; done"])
    if reply == "wait":
        for _ in range(100):
            time.sleep(0.1)
    return float(reply == "3")


def compute(seconds):
    began = time.thread_time()
    while time.thread_time() - began < seconds:
        pass


class Acting(gh.SingleTurnEnv):
    rewards = {"exact-match": 1.0}

    def tasks(self, split):
        return [TASK]

    def step(self, action):
        act(action)
        return super().step(action)


class Scoring(gh.SingleTurnEnv):
    rewards = {"act": gh.Reward(lambda episode: act(episode.reply), timeout=SECONDS)}

    def tasks(self, split):
        return [TASK]


def rewards(env, replies, concurrency=1):
    remaining = iter(replies)
    scripted = type("Scripted", (env,), {"solve": lambda self: next(remaining)})
    settings = {"eval.draws": len(replies), "rollout.concurrency": concurrency}
    settings["rollout.timeout"] = SECONDS
    return [e.reward for e in gh.evaluate(scripted, solve=True, settings=settings).episodes]


@pytest.mark.parametrize("env", [Acting, Scoring])
@pytest.mark.parametrize(("reply", "reward"), [("loop", 0), ("loop in a child", 0), ("wait", None)])
def test_a_time_out_is_the_replys_only_if_the_call_was_computing(env, reply, reward):
    assert rewards(env, ["3", reply]) == [1, reward]


@pytest.mark.long
@pytest.mark.parametrize(("reply", "reward"), [("loop", 0), ("wait", None)])
def test_the_same_holds_for_an_isolated_reward(reply, reward):
    # A worker cannot import this file.
    score = "def score(episode):\n    return act(episode.reply)\n"
    Path("slow.py").write_text(f"import time\n{inspect.getsource(act)}\n{score}")
    isolated = gh.Reward("slow.py:score", timeout=SECONDS, isolate=True)
    env = type("Isolated", (Scoring,), {"rewards": {"score": isolated}})
    assert rewards(env, ["3", reply]) == [1, reward]


def test_a_reward_that_loops_only_once_is_not_blamed_on_the_reply():
    actions = iter(["3", "loop", "3"])
    flaky = gh.Reward(lambda episode: act(next(actions)), timeout=SECONDS)
    assert rewards(type("Flaky", (Scoring,), {"rewards": {"act": flaky}}), ["3", "3"]) == [1, None]


def crowded_scores(draws, seconds_each):
    def step(self, action):
        compute(seconds_each)
        return gh.SingleTurnEnv.step(self, action)

    return rewards(type("Crowded", (Acting,), {"step": step}), ["3"] * draws, concurrency=draws)


def test_calls_that_share_a_core_each_get_their_whole_time():
    assert crowded_scores(3, SECONDS / 2) == [1, 1, 1]


def test_calls_that_time_out_in_a_crowd_are_not_blamed_on_their_replies():
    scores = crowded_scores(30, SECONDS / 3)
    assert None in scores
    assert 0 not in scores


def test_replies_that_loop_at_the_same_time_all_score_lowest(monkeypatch):
    # Other tests may take a part of the core that these five share.
    monkeypatch.setattr(call_limit, "EXTRA_SECONDS_PER_CPU_SECOND", 99)
    scores = rewards(Acting, ["3", *["loop"] * 5], concurrency=6)
    assert Counter(scores) == {1: 1, 0: 5}


def time_out_of(function, **options):
    with pytest.raises(Fault, match="no answer") as raised:
        submit(Caller(SECONDS).call(function, **options)).result(60)
    return raised.value


def test_an_agent_that_waits_is_not_blamed_for_the_computing_of_its_earlier_turns():
    turns = []

    def run():
        for turn in range(8):
            compute(SECONDS / 3)
            with gh.pause_timeout():
                turns.append(turn)
        act("wait")

    assert time_out_of(run, restart_after_pause=True).__cause__ is None
    assert len(turns) == 8


def test_a_loop_that_often_pauses_its_limit_is_still_computing():
    def loop():
        while True:
            compute(SECONDS / 30)
            with gh.pause_timeout():
                time.sleep(0.02)

    assert isinstance(time_out_of(loop).__cause__, CpuTimeoutError)


def test_the_limit_holds_when_the_cpu_time_cannot_be_read(monkeypatch):
    def fail(self):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(PluginThread, "cpu_seconds", fail)
    assert time_out_of(lambda: act("wait")).timed_out


def test_each_check_is_due_within_the_time_that_the_watchdog_was_told(monkeypatch):
    told = []
    delays = []
    monkeypatch.setattr(CallLimit, "_tell_watchdog", lambda self, seconds: told.append(seconds))
    # The second of two whole intervals would end after the limit.
    monkeypatch.setattr(call_limit, "CHECKS_PER_LIMIT", 1.5)

    async def wait():
        loop = asyncio.get_running_loop()
        call_later = loop.call_later

        def spy(delay, *arguments):
            delays.append(delay)
            return call_later(delay, *arguments)

        monkeypatch.setattr(loop, "call_later", spy)
        async with CallLimit(SECONDS, None, lambda: 0.0, restarts=False):
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(wait())
    for delay, seconds in zip(delays, told[:-1], strict=True):
        assert delay <= seconds + call_limit.SHORTEST_INTERVAL
