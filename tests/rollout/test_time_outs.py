"""What a time-out costs: one episode, and no later call, child process or run."""

import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import grpohub as gh
from countup import Countup
from grpohub.isolation import calls
from grpohub.isolation.calls import Caller
from grpohub.isolation.event_loop import submit
from grpohub.isolation.faults import Fault
from grpohub.training.interrupts import Interrupts
from processes import is_alive, survivors


def call(caller, function):
    return submit(caller.call(function)).result(60)


def spin():
    while True:
        pass


def test_the_calls_after_an_interrupted_one_stay_on_its_thread():
    caller = Caller(1)
    thread = caller.build(threading.current_thread)
    with pytest.raises(Fault, match="no answer"):
        call(caller, spin)
    assert submit(caller.rebuild_if_stuck("the same")).result() == "the same"
    assert call(caller, threading.current_thread) is thread


def test_an_object_whose_thread_stays_stuck_is_built_again_once(monkeypatch):
    monkeypatch.setattr(calls, "STUCK_SECONDS", 0.01)
    release = threading.Event()
    caller = Caller(1)
    first = caller.build(lambda: sqlite3.connect(":memory:"))
    with pytest.raises(Fault, match="no answer"):
        call(caller, release.wait)
    second = submit(caller.rebuild_if_stuck(first)).result()
    release.set()
    assert call(caller, lambda: second.execute("select 7").fetchone()) == (7,)
    assert submit(caller.rebuild_if_stuck(second)).result() is second


def test_a_reward_that_hides_its_errors_still_scores_after_a_stuck_call(monkeypatch):
    monkeypatch.setattr(calls, "STUCK_SECONDS", 0.01)
    release = threading.Event()
    waits = [release.wait]

    class Query:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def __call__(self, episode):
            if waits:
                waits.pop()()
            try:
                return self.database.execute("select 1").fetchone()[0]
            except sqlite3.Error:
                return 0

    env = type("Env", (Countup,), {"rewards": {"query": gh.Reward(Query, timeout=1.5)}})
    episodes = gh.evaluate(env, solve=True, settings={"eval.tasks": 4}).episodes
    release.set()
    assert [episode.rewards["query"] for episode in episodes[1:]] == [1, 1, 1]


@pytest.mark.skipif(os.name != "posix", reason="it uses a shell")
def test_a_time_out_kills_the_children_that_the_call_waits_for_and_no_others():
    started = {}

    def step():
        started["server"] = subprocess.Popen(["sleep", "100"])
        shell = subprocess.Popen("sleep 100 & echo $!; wait", shell=True, stdout=subprocess.PIPE)
        started["awaited"] = [psutil.Process(p) for p in (shell.pid, int(shell.stdout.readline()))]
        shell.communicate()

    with pytest.raises(Fault, match="no answer"):
        call(Caller(1), step)
    with started["server"] as server:
        is_spared = is_alive(psutil.Process(server.pid))
        server.kill()
    assert is_spared
    assert not survivors(started["awaited"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_child_does_not_keep_the_runs_signal_handlers():
    with Interrupts().caught():
        child = multiprocessing.get_context("fork").Process(target=sum, args=(range(10**15),))
        child.start()
        child.terminate()
        child.join(30)
        code = child.exitcode
        child.kill()
    assert code == -signal.SIGTERM
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


LEAKY = """
import multiprocessing, subprocess, time
from grpohub.cli.shutdown import register_exit_hooks

inherited = subprocess.Popen(["sleep", "100"], stdout=-3, stderr=-3)
register_exit_hooks()
shell = subprocess.Popen(["sleep", "100"], stdout=-3, stderr=-3)
worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
worker.start()
print(inherited.pid, shell.pid, worker.pid)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_command_ends_and_names_the_children_that_it_started():
    done = subprocess.run([sys.executable, "-c", LEAKY], capture_output=True, text=True, timeout=60)
    inherited, *leaked = map(int, done.stdout.split())
    assert survivors([psutil.Process(inherited)], seconds=0)
    assert not any(map(psutil.pid_exists, leaked))
    assert all(f"({pid})" in done.stderr for pid in leaked)


PAUSED = """
import asyncio, sys, time
import grpohub as gh
from grpohub.isolation import watchdog
from grpohub.isolation.call_limit import PluginInfo
from grpohub.isolation.calls import Caller
from grpohub.isolation.event_loop import submit

async def waits():
    with gh.pause_timeout():
        await asyncio.sleep(8)

async def blocks_after_a_pause():
    with gh.pause_timeout():
        await asyncio.sleep(0.1)
    time.sleep(100)

with watchdog.watching(""):
    caller = Caller(0.5, PluginInfo("the agent", "rollout.timeout", ""))
    submit(caller.call(globals()[sys.argv[1]], blocking=False)).result()
"""


@pytest.mark.long
@pytest.mark.parametrize(("name", "code"), [("waits", 0), ("blocks_after_a_pause", -15)])
def test_the_watchdog_lets_a_paused_call_wait_but_not_block_the_event_loop(name, code):
    with Path("log").open("w") as log:
        done = subprocess.run([sys.executable, "-c", PAUSED, name], stderr=log, timeout=60)
    assert done.returncode == code
    assert ("the agent blocks the whole process" in Path("log").read_text()) == bool(code)
