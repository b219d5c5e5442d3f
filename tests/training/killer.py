"""Runs `grpohub train --resume` until it ends, killing it with SIGKILL so many times on the way.

Each try is a fork, so that torch is imported once. Prints where each kill found the run.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import peft  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

from grpohub.cli.main import main


def lines(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def writing(run):
    return any(run.glob("checkpoints/.*.partial"))


def start(arguments):
    if child := os.fork():
        return child
    sys.argv = ["grpohub", "train", *arguments, "--resume"]
    os.dup2(2, 1)
    try:
        main()
    except SystemExit as exit:
        os._exit(exit.code or 0)
    finally:
        os._exit(1)


def wait_until(condition, child):
    while not condition():
        assert os.waitpid(child, os.WNOHANG) == (0, 0), "the run ended before its last kill"
        time.sleep(0.0005)


def kill_and_resume(kills, run, arguments):
    rng, found = random.Random(0), []
    for number in range(kills):
        child, had = start([*arguments, f"--out={run}"]), lines(run)
        if number % 4:  # else it is killed while it starts
            wait_until(lambda had=had: lines(run) > had, child)
        if number % 4 == 1:
            wait_until(lambda: writing(run), child)
        time.sleep(rng.uniform(0, 0.002 if number % 4 == 1 else 0.3))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        found.append({"lines": lines(run), "writing": writing(run)})
    assert os.waitpid(start([*arguments, f"--out={run}"]), 0)[1] == 0
    return found


if __name__ == "__main__":
    print(json.dumps(kill_and_resume(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])))
