"""Which thread runs a plugin's code, and when its time limit runs."""

import asyncio
import queue
import sqlite3
import threading
import time
import weakref

import pytest

import grpohub as gh
from countup import Countup
from grpohub.isolation import calls
from grpohub.isolation.plugin_thread import PluginThread


class Database(gh.ToolEnv):
    """Its connection refuses any thread but the one that opened it."""

    closed = []
    seconds = 0.0

    def tasks(self, split):
        return [gh.Task("1", "?")]

    def reset(self, **arguments):
        self.connection = sqlite3.connect(":memory:")
        return super().reset(**arguments)

    @gh.tool
    def query(self) -> None:
        """Run a query."""
        time.sleep(self.seconds)
        self.end(reward=self.connection.execute("select 1").fetchone()[0])

    def solve(self):
        return self.write_call("query")

    def close(self):
        if hasattr(self, "connection"):
            self.connection.close()
            self.closed.append(self)


class WithAsyncTool(Database):
    @gh.tool
    async def other(self) -> None:
        """Do nothing."""


def solve(env, **settings):
    return gh.evaluate(env, solve=True, settings=settings)


@pytest.mark.parametrize("base", [Database, WithAsyncTool])
@pytest.mark.parametrize(("seconds", "stop"), [(0, "terminated"), (1.5, "timeout")])
def test_reset_tools_and_close_share_a_thread_even_after_a_time_out(base, seconds, stop, caplog):
    env = type("Env", (base,), {"seconds": seconds, "closed": []})
    (episode,) = solve(env, **{"rollout.timeout": 1}).episodes
    assert (episode.stop, len(env.closed)) == (stop, 1)
    assert "environment's close" not in caplog.text


def test_close_runs_later_if_the_call_that_timed_out_stays_stuck(monkeypatch, caplog):
    release = threading.Event()
    closed = threading.Event()

    class Stuck(Database):
        def step(self, action):
            release.wait()

        def close(self):
            if hasattr(self, "connection"):
                self.connection.close()
                closed.set()

    monkeypatch.setattr(calls, "CLOSING_SECONDS", 0.05)
    (episode,) = solve(Stuck, **{"rollout.timeout": 0.5}).episodes
    assert (episode.stop, closed.is_set()) == ("timeout", False)
    assert "has not returned" in caplog.text
    release.set()
    assert closed.wait(30)


def test_a_thread_lets_go_of_a_function_before_it_gives_the_outcome():
    thread = PluginThread()
    may_start = threading.Event()
    thread.submit(may_start.wait)
    env = Database()
    reference = weakref.ref(env)
    outcome = thread.submit(env.close)
    del env
    seen = queue.SimpleQueue()
    # The thread itself runs this, at the first moment that a caller could go on.
    outcome.add_done_callback(lambda _: seen.put(reference()))
    may_start.set()
    thread.end()
    assert seen.get(timeout=30) is None


def test_only_environments_with_blocking_code_take_threads(monkeypatch):
    started = []
    start = PluginThread.__init__
    monkeypatch.setattr(PluginThread, "__init__", lambda self: started.append(start(self)))

    class Plain(gh.SingleTurnEnv):
        rewards = {"env": 1}

        def tasks(self, split):
            return [gh.Task(str(n), "?", "!") for n in range(50)]

    class Async(Plain):
        async def step(self, action):
            return super().step(action)

    class Blocking(Plain):
        def step(self, action):
            return super().step(action)

    counts = []
    for env in (Plain, Async, Blocking):
        started.clear()
        assert solve(env).unscored == 0
        counts.append(len(started))
    assert counts[0] == counts[1] == counts[2] - 50


def test_waiting_for_an_isolated_worker_does_not_count_against_the_time_limit(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 1)

    class Napping:
        concurrency = 20

        def __init__(self):
            self.nap = gh.isolated(time.sleep)

        def __call__(self, episode):
            return self.nap(0.15) or 1

    env = type("Env", (Countup,), {"rewards": {"nap": gh.Reward(Napping, timeout=1.5)}})
    assert solve(env).unscored == 0


def test_the_time_limit_goes_on_after_that_wait():
    class Napping:
        def __init__(self):
            self.nap = gh.isolated(time.sleep)

        def __call__(self, episode):
            return self.nap(3)

    env = type("Env", (Countup,), {"rewards": {"nap": gh.Reward(Napping, timeout=0.3)}})
    assert "no answer within 0.3 s" in solve(env, **{"eval.tasks": 1}).episodes[0].error


def test_an_async_rewards_threads_do_not_queue():
    everyone = threading.Barrier(60)

    async def together(episode):
        return await asyncio.to_thread(everyone.wait, 30)

    env = type("Env", (Countup,), {"rewards": {"together": gh.Reward(together)}})
    assert solve(env, **{"eval.draws": 3}).unscored == 0


def test_the_math_reward_uses_all_of_its_workers(monkeypatch):
    from grpohub.isolation import workers as isolation

    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    everyone = threading.Barrier(isolation.MAX_WORKERS)
    monkeypatch.setattr(isolation._Worker, "ready", lambda self: None)
    monkeypatch.setattr(isolation._Worker, "call", lambda *_: everyone.wait(30) >= 0)

    class Sums(gh.SingleTurnEnv):
        rewards = {"math": 1}

        def tasks(self, split):
            return [gh.Task(str(n), "?", n) for n in range(16)]

    assert solve(Sums).reward == 1


def test_an_environment_that_is_closing_when_its_batch_fails_is_still_closed():
    closed = []

    class SlowToClose(Countup):
        def solve(self):
            return None

        async def close(self):
            await asyncio.sleep(0.01 if getattr(self, "number", 80) == 80 else 0.2)
            closed.append(self)

    with pytest.raises(gh.UsageError, match="solve gives no reply"):
        solve(SlowToClose)
    # One more instance gave the tasks.
    assert len(closed) == 21


def test_waiting_for_many_groups_in_lockstep_takes_work_in_proportion(monkeypatch):
    waited_for = []
    wait = asyncio.wait

    def counted(futures, **options):
        waited_for.append(len(futures))
        return wait(futures, **options)

    class Many(gh.SingleTurnEnv):
        rewards = {"env": 1}

        def tasks(self, split):
            return [gh.Task(str(n), "?", "!") for n in range(500)]

    monkeypatch.setattr(asyncio, "wait", counted)
    assert solve(Many, **{"eval.tasks": 500}).tasks == 500
    assert 0 < sum(waited_for) <= 2 * 500
