"""How the process ends: on SIGHUP, without its terminal, and with threads that a plugin leaked."""

import fcntl
import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

import grpohub as gh
import letters
import torchrun
from grpohub.runs import checkpoints
from grpohub.runs.reading import read_metrics

FILE = f"{letters.__file__}:Letters"
SMALL = {"batch.prompts": 1, "batch.group_size": 2, "eval.every": 0, "checkpoint.every": 0}
LEAKY = """
import atexit
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpohub as gh


class Leaky(gh.Env):
    max_turns = 1

    class Config(gh.EnvConfig):
        pool: bool = False
        fails: bool = False

    def tasks(self, split):
        if self.config.pool:
            ThreadPoolExecutor().submit(threading.Event().wait)
        else:
            threading.Thread(target=threading.Event().wait, name="poller").start()
        atexit.register(print, "flushed at exit", end="")
        return [] if self.config.fails else [gh.Task(split, split)]

    def step(self, action):
        return "", 1.0, True, False, {}

    def solve(self):
        return "done"


class Buffered:
    def log(self, step, metrics, episodes):
        self.last = step

    def close(self):
        Path("tracked").write_text(str(self.last))
"""


def grpohub(*arguments):
    return [sys.executable, "-m", "grpohub", *arguments]


def hang_up(metrics):
    if metrics["step"] == 2:
        os.kill(os.getpid(), signal.SIGHUP)


@pytest.fixture
def on_hangup():
    """Sets the handler of SIGHUP for one test."""
    previous = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous)


def test_sighup_saves_the_run_unless_it_is_ignored(train, on_hangup):
    on_hangup(lambda *_: None)
    with pytest.raises(SystemExit) as exit:
        train(FILE, SMALL, out="run", callbacks=[hang_up])
    assert (exit.value.code, checkpoints.latest(Path("run")).name) == (129, "step-000002")
    on_hangup(signal.SIG_IGN)
    assert train(FILE, SMALL, callbacks=[hang_up]).metrics[-1]["step"] == 3


def wait_for_steps(count, process, terminal=None):
    """Wait until the run has made this many steps, reading its terminal meanwhile."""
    deadline = time.monotonic() + 300
    while len(read_metrics(Path("run"))) < count:
        assert process.poll() is None and time.monotonic() < deadline
        if select.select([] if terminal is None else [terminal], [], [], 0.05)[0]:
            os.read(terminal, 65536)


@pytest.mark.long
@pytest.mark.parametrize("how", ["plain", "piped", "ranks", "nohup", "disowned"])
def test_a_closed_terminal_saves_the_run_or_lets_it_go_on(how, llama):
    def control_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        if how != "disowned":
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    flags = [f"--set={key}={value}" for key, value in {**SMALL, "device": "cpu"}.items()]
    command = grpohub("train", FILE, f"--model={llama}", "--steps=100000", "--out=run", *flags)
    if how == "nohup":
        command.insert(0, "nohup")
    if how == "ranks":
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command[1:1] = [*launcher, f"--master-port={torchrun.free_port()}"]
    terminal, inner = pty.openpty()
    reader, output = os.pipe() if how == "piped" else (terminal, inner)
    process = subprocess.Popen(
        command,
        stdin=inner,
        stdout=output,
        stderr=output,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=control_terminal,
    )
    try:
        wait_for_steps(2, process, reader)
        for descriptor in dict.fromkeys((terminal, reader, inner, output)):
            os.close(descriptor)
        goes_on = how in ("nohup", "disowned")
        if goes_on:
            wait_for_steps(len(read_metrics(Path("run"))) + 30, process)
            process.terminate()
        code = process.wait(120)
    finally:
        process.kill()
    assert how == "ranks" or code == (143 if goes_on else 129)
    saved = checkpoints.step_of(checkpoints.latest(Path("run")))
    assert saved >= len(read_metrics(Path("run"))) >= 2
    result = gh.train(out="run", resume=True, steps=saved + 1, quiet=True)
    assert [row["step"] for row in result.metrics] == list(range(1, saved + 2))


def test_a_leaked_thread_or_pool_costs_no_output_or_exit_code():
    Path("leaky.py").write_text(LEAKY)
    command = grpohub("eval", "leaky.py:Leaky", "--solve", "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    thread = subprocess.Popen(command, **pipes)
    pool = subprocess.Popen([*command, "--set=env.pool=true", "--set=env.fails=true"], **pipes)
    try:
        out, err = thread.communicate(timeout=90)
        pool_out, pool_err = pool.communicate(timeout=90)
    finally:
        thread.kill()
        pool.kill()
    assert (thread.returncode, pool.returncode) == (0, 2)
    assert out.endswith("flushed at exit") and pool_out == "flushed at exit"
    assert json.loads(out.removesuffix("flushed at exit"))["reward"] == 1
    assert "left running: poller." in err and "left running: ThreadPoolExecutor" in pool_err
    assert "Traceback" not in err + pool_err


@pytest.mark.long
def test_training_ends_despite_a_leaked_thread_and_closes_its_tracker(llama):
    Path("leaky.py").write_text(LEAKY)
    flags = ["--steps=2", "--set=sampling.max_tokens=2", "--tracker=leaky.py:Buffered"]
    command = grpohub("train", "leaky.py:Leaky", f"--model={llama}", *flags)
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "The run is in" in done.stdout) == (0, True), done.stderr
    assert "left running: poller" in done.stderr and Path("tracked").read_text() == "2"
