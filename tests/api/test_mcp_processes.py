"""No process of an MCP server outlives its episode."""

import asyncio
import functools
import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import grpohub as gh
from grpohub.api.mcp import toolset, transports
from grpohub.types.trajectory import Owner
from mcp_envs import call, env_on, events, plain, run, running, started
from processes import survivors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux finds daemons")


@pytest.fixture(autouse=True)
def without_leftovers():
    yield
    survivors(running(), seconds=0)


@gh.tool
def fail(self) -> None:
    raise RuntimeError("broken")


@pytest.mark.parametrize(
    ("reply", "stop"), [("Done.", "terminated"), (call("fail"), "error"), (call("die"), "error")]
)
def test_a_stubborn_server_and_its_children_end_with_the_episode(reply, stop):
    left = []
    env = env_on(plain("stubborn"), fail=fail, close=lambda self: left.extend(running()))
    (trajectory,) = run(env, reply)
    assert (trajectory.episode.stop, len(started()), left) == (stop, 3, [])


async def on_reply(self, text):
    return None


@pytest.mark.parametrize("attributes", [{}, {"on_reply": on_reply}], ids=["sync", "async"])
def test_a_call_that_hangs_is_not_the_models_failure_and_its_server_ends(attributes):
    (trajectory,) = run(env_on(plain(), **attributes), call("hang"), timeout=0.5)
    assert (trajectory.failure, trajectory.episode.reward) == (Owner.WORLD_TIMEOUT, None)
    assert started() and not running()


@pytest.mark.long
@pytest.mark.parametrize("attributes", [{}, {"on_reply": on_reply}], ids=["sync", "async"])
def test_a_call_that_the_server_computes_on_for_too_long_gets_the_lowest_score(attributes):
    env = env_on(plain(), solve=lambda self: call("submit", word="1"), **attributes)
    (trajectory,) = run(env, call("hang", compute=True), timeout=0.5)
    assert (trajectory.failure, trajectory.episode.reward) == (Owner.REPLY, 0)
    assert not running()


def test_the_soft_limit_on_open_files_costs_no_episode():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    run(env_on(plain()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 2, limits[1]))
    try:
        trajectories = run(env_on(plain()), size=4)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [trajectory.episode.error for trajectory in trajectories] == [None] * 4


def test_threads_that_start_the_first_servers_at_once_share_a_loop(monkeypatch):
    async def running_loop():
        return asyncio.get_running_loop()

    monkeypatch.setattr(toolset, "_event_loop", functools.cache(toolset._event_loop.__wrapped__))
    with ThreadPoolExecutor(8) as pool:
        loops = set(pool.map(lambda _: toolset._submit(running_loop()).result(), range(8)))
    for loop in loops:
        loop.call_soon_threadsafe(loop.stop)
    assert len(loops) == 1


def test_by_hand_a_server_lasts_until_the_next_reset_or_close():
    env = env_on(plain(env={"A": "b"}))()
    for episode in (1, 2):
        env.reset()
        assert not running()
        (result,), *_ = env.step(call("variable", name="A"))
        assert len(env.tool_schemas) == 5
        assert (result["content"], len(started()), len(running())) == ("b", episode, 1)
    env.close()
    assert not running()
    with pytest.raises(gh.UsageError, match="call reset first"):
        env.step(call("variable", name="A"))


def test_an_environment_that_is_never_closed_takes_its_server_along():
    env = env_on(plain())()
    env.reset()
    env.step(call("variable", name="A"))
    processes = running()
    del env
    gc.collect()
    assert processes and not survivors(processes)


def test_servers_start_a_few_at_a_time_and_waiting_costs_no_episode(monkeypatch):
    two_slots = functools.cache(lambda loop: asyncio.Semaphore(2))
    monkeypatch.setattr("grpohub.api.mcp.connection.start_slots", two_slots)
    monkeypatch.setattr(transports, "IDLE_SECONDS", 60)
    # Together the starts take longer than the time limit.
    trajectories = run(env_on(plain("slow")), size=10, timeout=0.5)
    assert [trajectory.failure for trajectory in trajectories] == [None] * 10
    starting = itertools.accumulate(1 if event == "started" else -1 for event, _ in events())
    assert max(starting) <= 2 and len(set(started())) == 10


@pytest.mark.long
def test_a_start_that_only_waits_holds_up_no_other(monkeypatch):
    one_slot = functools.cache(lambda loop: asyncio.Semaphore(1))
    monkeypatch.setattr("grpohub.api.mcp.connection.start_slots", one_slot)
    # This server starts only once another has.
    waits = 'until [ -e events.txt ]; do read -t 2 <> <(:); done; exec "$@"'
    entry = plain()
    first = {"command": "bash", "args": ["-c", waits, "-", entry["command"], *entry["args"]]}
    (trajectory,) = run(env_on(first, entry))
    assert "both have a tool" in trajectory.episode.error


TRAINER = """
import os, sys, threading, time
from mcp_envs import *

def fork():
    while not any(event == "hangs" for event, _ in events()):
        time.sleep(0.05)
    # A forked child, such as a data loader's, keeps the servers' input open.
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
    print("hanging", flush=True)

threading.Thread(target=fork, daemon=True).start()
run(env_on(plain("stubborn")), call("hang"), size=4)
"""


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_when_the_trainer_is_stopped(number):
    paths = [str(Path(__file__).parents[1]), *sys.path]
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    ) as trainer:
        assert trainer.stdout.readline() == b"hanging\n"
        processes = running()
        guards = {process.parent() for process in processes} - set(processes)
        trainer.send_signal(number)
        trainer.wait()
        assert (len(processes), len(guards)) == (12, 4)
        assert not survivors([*processes, *guards])
