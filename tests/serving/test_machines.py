"""A server on each of two machines, which are both this one."""

import re
import time
from pathlib import Path

import psutil
import pytest

import own_servers
import processes
import recipes
import torchrun

pytestmark = pytest.mark.vllm


def test_the_search_recipe_samples_on_both_machines_until_a_server_dies(own_server, read_lines):
    # tests/slurm runs it with its Ray workers too.
    settings = own_server | {"rollout.workers": 0, "steps": 100_000}
    # The wait before the one retry gives a killed server's guard the time to exit.
    settings |= {"vllm.retries": 1, "vllm.timeout": 400}
    flags = [f"--config={recipes.SEARCH}", "--out=run", *recipes.tiny_search()]
    flags += [f"--set={key}={value}" for key, value in settings.items()]
    layout = {"ranks": 1, "machines": 2, "port": torchrun.free_port()}
    machines = [
        torchrun.start("-m", "grpohub", "train", *flags, machine=n, **layout) for n in range(2)
    ]
    try:
        while not list(Path("run/checkpoints").glob("step-*3")):
            assert machines[0].poll() is None, machines[0].stdout.read()
            time.sleep(0.2)
        guards = [own_servers.under(psutil.Process(machine.pid))[0] for machine in machines]
        keys = {own_servers.check_guarded(guard) for guard in guards}
        started = [process for guard in guards for process in guard.children(recursive=True)]
        calls = [own_servers.log_of(guard).count("POST /v1/completions") for guard in guards]
        assert min(calls) > 0.7 * max(calls)
        port = own_servers.flag(guards[1], "--port")
        guards[1].children()[0].kill()
        output, _ = (torchrun.finish(machine, succeeds=False) for machine in machines)
    finally:
        for machine in machines:
            machine.terminate()
    assert re.search(rf"server at \S+:{port} is on \S+ It has exited", output), output
    assert len(keys) == 2 and not [key for key in keys if key in output]
    assert not processes.survivors(started)
    rows = read_lines(Path("run/metrics.jsonl"))[1:]
    assert all(row["grad_norm"] > 0 and row["staleness/kl"] < 1e-3 for row in rows)
    assert not list(Path("runs/weights").iterdir())
