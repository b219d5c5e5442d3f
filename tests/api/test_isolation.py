import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import grpohub as gh
from processes import survivors

MOODY = """
import ctypes, os, grpohub as gh

class Say(gh.SingleTurnEnv):
    rewards = {"Moody": gh.Reward("Moody", isolate=True, timeout=1, bonus=2)}

    def tasks(self, split):
        return [gh.Task(word, word) for word in ("first", "spin", "crash", "raise", "last")]

    def solve(self):
        return self.task.prompt

@gh.reward
class Moody:
    def __init__(self, bonus: int):
        self.bonus, self.home = 1 / bonus, os.getpid()

    async def __call__(self, episode):
        while episode.reply == "spin":
            pass
        if episode.reply == "crash":
            ctypes.string_at(0)
        if episode.reply == "raise":
            raise KeyError("no such mood")
        return self.bonus + (self.home != os.getpid() or self.home == int(os.environ["TRAINER"]))
"""


def test_a_call_runs_in_another_process_that_is_kept_for_the_next():
    where = gh.isolated(lambda number, plus=0: (os.getpid(), number + plus))
    (first, total), (second, _) = where(1, plus=2), where(0)
    assert (total, first == second, first != os.getpid()) == (3, True, True)


def test_each_kind_of_overrun_has_its_error_and_the_next_call_works():
    work = gh.isolated(lambda code: eval(code, {"os": os}), timeout=1, memory=2**27)
    busy = work("os.getpid()")
    failures = {
        "9 ** 9 ** 9": TimeoutError,
        "os._exit(3)": ChildProcessError,
        "__import__('sys').exit()": ChildProcessError,
        "1 / 0": ZeroDivisionError,
        **({"bytearray(2**28)": MemoryError} if sys.platform == "linux" else {}),
    }
    for code, error in failures.items():
        with pytest.raises(error):
            work(code)
        assert work("len(bytearray(2**24))") == 2**24
    assert not psutil.pid_exists(busy)


def test_an_overrun_spares_the_calls_beside_it():
    nap = gh.isolated(lambda seconds: time.sleep(seconds) or seconds, timeout=1)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(nap, seconds) for seconds in (60, 0.3, 0.3, 0.3)]
    assert [type(f.exception()) for f in futures] == [TimeoutError, *[type(None)] * 3]


def test_mistakes_are_named():
    with pytest.raises(gh.UsageError, match="memory in bytes"):
        gh.isolated(abs, memory=512)
    lock = threading.Lock()
    with pytest.raises(gh.UsageError, match="must be picklable"):
        gh.isolated(lambda: lock)()


def test_a_script_runs_once_and_its_worker_ends_when_it_is_killed():
    script = (
        "import os, grpohub as gh\nwhere = gh.isolated(os.getpid)\nprint(where(), flush=True)\n"
    )
    Path("script.py").write_text(script + "input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "script.py"], **pipes) as process:
        worker = psutil.Process(int(process.stdout.readline()))
        process.kill()
        assert process.stdout.read() == b""  # it ends when the last child has let go of it
    assert survivors([worker]) == []


def test_an_isolated_reward_that_spins_or_crashes_costs_only_its_episode(monkeypatch):
    monkeypatch.setenv("TRAINER", str(os.getpid()))
    Path("moody.py").write_text(MOODY)
    episodes = gh.evaluate("moody.py:Say", solve=True).episodes
    assert [episode.reward for episode in episodes] == [0.5, None, None, None, 0.5]
    causes = ["no answer within 1 s", "crashed", "no such mood"]
    assert all(cause in e.error for cause, e in zip(causes, episodes[1:4], strict=True))
    with pytest.raises(gh.UsageError, match="could not be built: ZeroDivisionError"):
        gh.evaluate("moody.py:Say", solve=True, settings={"rewards.Moody.bonus": 0})


def test_a_call_under_way_does_not_hold_the_exit_up():
    script = """
import threading, time, grpohub as gh
nap = gh.isolated(time.sleep, timeout=600)
nap(0)
threading.Thread(target=nap, args=(500,), daemon=True).start()
time.sleep(0.2)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a worker polls for its parent")
def test_a_worker_that_holds_the_gil_and_its_subprocess_die_with_a_killed_run():
    script = """
import ctypes, os, subprocess, grpohub as gh

def hold_the_gil():
    sleeper = subprocess.Popen(["sleep", "60"])
    print(os.getpid(), sleeper.pid, flush=True)
    ctypes.PyDLL(None).sleep(60)

gh.isolated(hold_the_gil, timeout=600)()
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as run:
        workers = [psutil.Process(int(pid)) for pid in run.stdout.readline().split()]
        run.kill()
    assert len(workers) == 2
    assert survivors(workers) == []


def test_a_worker_outlives_the_thread_that_started_it():
    where = gh.isolated(os.getpid)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(where).result()
    assert where() == first
