"""Whether torch's threads spin shows in how often they go to sleep."""

import os
import subprocess
import sys

import loky
import pytest
import torch

from grpohub.model.device import choose_placement

SCRIPT = """
import resource, subprocess, sys, threading, time
import torch
from grpohub.model.cpu_threads import yielding_to_other_processes

def sleeps_per_operation():
    x = torch.ones(2**17)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(200):
        x.add_(1)
        sum(range(10_000))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before) / 200

torch.set_num_threads(2)
spinning = sleeps_per_operation()
busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
try:
    with yielding_to_other_processes():
        deadline = time.monotonic() + 60
        while (yielding := sleeps_per_operation()) < 0.5 and time.monotonic() < deadline:
            pass
finally:
    busy.kill()
print(spinning, yielding, threading.active_count())
"""


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs libgomp and 2 CPUs"
)
def test_threads_stop_spinning_beside_a_busy_process():
    cpus = sorted(os.sched_getaffinity(0))[:2]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
    output = subprocess.check_output(
        [sys.executable, "-c", f"import os; os.sched_setaffinity(0, {cpus})\n{SCRIPT}"],
        env=environment,
        text=True,
    )
    spinning, yielding, threads_left = map(float, output.split())
    assert spinning < 0.5 <= yielding
    assert threads_left == 1


@pytest.mark.parametrize(("chosen", "expected"), [(None, [3]), ("64", [])])
def test_torch_gets_no_more_threads_than_the_cpu_quota_unless_asked(monkeypatch, chosen, expected):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    counts = []
    monkeypatch.setattr(loky, "cpu_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    choose_placement("cpu")
    assert counts == expected
