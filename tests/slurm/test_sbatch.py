"""docs/recipes/train.sbatch on a real Slurm, with two nodes in network namespaces."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import letters
import own_servers
import processes
import recipes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, ["slurmctld", "slurmd", "munged", "ip"])) or os.geteuid() != 0,
        reason="needs root, and Debian's slurm-wlm and iproute2",
    ),
]


class Cluster:
    def __init__(self, first_process):
        self._first = first_process
        Path("home").mkdir()
        self.variables = os.environ | {
            "SLURM_CONF": str(Path("slurm/slurm.conf").absolute()),
            "HOME": str(Path("home").absolute()),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_TMPDIR": "/run",
            "OMP_NUM_THREADS": "1",
        }

    def run(self, *command):
        inside = ["nsenter", "--all", f"--target={self._first.pid}", f"--wd={Path.cwd()}"]
        return subprocess.check_output([*inside, *command], env=self.variables, text=True).strip()

    def submit(self, recipe, *flags):
        job = ["sbatch", "--parsable", "--nodes=2", "--time=60", "--output=job.log"]
        self.job = self.run(*job, recipes.FOLDER / "train.sbatch", "1", recipe, "run", *flags)

    def show(self, field):
        return re.search(rf"\b{field}=(\S+)", self.run("scontrol", "show", "job", self.job))[1]

    def set_time_limit(self, minutes):
        self.run("scontrol", "update", f"JobId={self.job}", f"TimeLimit={minutes}")

    def processes(self, word):
        found = []
        for process in self._first.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert self.show("JobState") not in ("FAILED", "TIMEOUT") or condition(), log()
            assert time.monotonic() < deadline, log()
            time.sleep(0.5)

    def wait_for_steps(self):
        """Wait until the run is past its newest checkpoint."""
        self.wait_until(lambda: len(steps()) > saved_step() + 1)

    def wait_for_requeue(self, restarts):
        """Wait until the job is back in the queue with nothing left running."""
        self.wait_until(lambda: self.show("Restarts") == str(restarts))
        self.wait_until(lambda: self.show("JobState") == "PENDING")
        assert not processes.survivors(self.processes("python") + self.processes("ray"), 5)

    def wait_for_end(self):
        self.wait_until(lambda: self.show("JobState") in ("COMPLETED", "FAILED", "CANCELLED"))
        assert not processes.survivors(self.processes("python") + self.processes("ray"))
        return self.show("JobState"), int(self.show("Restarts"))


def log():
    return Path("job.log").read_text()[-8000:]


def steps():
    path = Path("run/metrics.jsonl")
    lines = path.read_text() if path.exists() else ""
    return [int(step) for step in re.findall(r'"step": ?(\d+)', lines)]


def saved_step():
    return max((int(path.name[5:]) for path in Path("run/checkpoints").glob("step-*")), default=0)


def write_recipe(text, steps):
    Path("recipe.toml").write_text(f"steps = {steps}\n" + re.sub(r"(?m)^steps = .*", "", text))


@pytest.fixture
def cluster():
    Path("slurm").mkdir()
    namespaces = ["--net", "--uts", "--mount", "--pid", "--kill-child", "--mount-proc"]
    command = ["unshare", *namespaces, Path(__file__).with_name("cluster.sh")]
    with subprocess.Popen(command, cwd="slurm", stdout=subprocess.PIPE, text=True) as slurm:
        try:
            assert slurm.stdout.readline() == "ready\n"
            yield Cluster(*psutil.Process(slurm.pid).children())
        finally:
            slurm.kill()


@pytest.fixture
def recipe(llama):
    """It saves only when it stops."""
    text = f'environment = "{letters.__file__}:Letters"\nmodel = "{llama}"\ndevice = "cpu"\n'
    text += "eval.every = 0\ncheckpoint.every = 1000000\nbatch.drop = false\n"
    write_recipe(text, 100_000)
    return text


def test_a_run_goes_on_after_the_time_limit_a_requeue_a_preemption_and_a_kill(cluster, recipe):
    def preempt():
        cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")

    def requeue():
        cluster.run("scontrol", "requeue", cluster.job)

    cluster.submit("recipe.toml")
    for restarts, stop in enumerate([lambda: cluster.set_time_limit(9), requeue, preempt], 1):
        cluster.wait_for_steps()
        reached = len(steps())
        stop()
        cluster.wait_for_requeue(restarts)
        cluster.set_time_limit(60)
        assert saved_step() >= reached, log()

    cluster.wait_for_steps()
    saved = saved_step()
    # The requeue wakes torchrun, which would otherwise take this for the run's own failure.
    for torchrun in cluster.processes("bin/torchrun"):
        torchrun.suspend()
    for rank in cluster.processes("-u -m grpohub"):
        rank.kill()
    requeue()
    cluster.wait_for_requeue(4)
    assert saved_step() == saved
    write_recipe(recipe, saved + 2)
    assert cluster.wait_for_end() == ("COMPLETED", 4), log()
    assert steps() == list(range(1, saved + 3))


def test_a_run_that_fails_is_cancelled_or_gets_nowhere_is_not_requeued(cluster, recipe):
    cluster.submit("recipe.toml", "--set", "batch.promts=2")
    assert cluster.wait_for_end() == ("FAILED", 0) and "batch.promts" in Path("job.log").read_text()

    cluster.submit("recipe.toml")
    cluster.wait_for_steps()
    cluster.run("scancel", cluster.job)
    assert cluster.wait_for_end() == ("CANCELLED", 0) and saved_step() >= 2, log()

    Path("stuck").write_text("#!/bin/sh\nexec sleep 999\n")
    Path("stuck").chmod(0o755)
    cluster.submit("recipe.toml", "--set=sampling.backend=vllm", "--set=vllm.command=./stuck")
    cluster.wait_until(lambda: cluster.processes("sleep 999"))
    cluster.set_time_limit(9)
    assert cluster.wait_for_end() == ("FAILED", 0) and "longer --time" in log()


def test_the_search_recipe_runs_with_vllm_and_ray_on_both_nodes(cluster, read_lines):
    text = recipes.SEARCH.read_text()
    write_recipe(text, 100_000)
    vllm = [f"--set=vllm.command={own_servers.PROGRAM}", "--set=vllm.args=--enforce-eager"]
    cluster.variables |= own_servers.ON_A_CPU | {"GLOO_SOCKET_IFNAME": "eth0"}
    cluster.submit("recipe.toml", *recipes.tiny_search(), *vllm, "--set=rollout.workers=2")
    cluster.wait_until(lambda: saved_step() >= 2)
    hosts = [own_servers.flag(guard, "--host") for guard in cluster.processes("vllm/guard.py")]
    assert sorted(hosts) == ["10.9.0.2", "127.0.0.1"]
    raylets = [process.environ() for process in cluster.processes("raylet/raylet")]
    assert [variables["RAY_AUTH_MODE"] for variables in raylets] == ["token", "token"]
    (usage,) = cluster.processes("dashboard/dashboard.py")
    # Without this file, the head would ask the clouds' metadata addresses where it runs.
    heads_home = Path(usage.environ()["HOME"])
    assert (heads_home / "ray_bootstrap_config.yaml").exists()
    homes = [worker.environ()["HOME"] for worker in cluster.processes("ray::EpisodeWorker")]
    assert homes == [cluster.variables["HOME"]] * 2
    cluster.set_time_limit(9)
    cluster.wait_for_requeue(1)
    assert not heads_home.exists()
    cluster.set_time_limit(60)
    write_recipe(text, (saved := saved_step()) + 2)
    assert cluster.wait_for_end() == ("COMPLETED", 1), log()
    assert steps() == list(range(saved + 3))
    assert max(row["staleness/kl"] for row in read_lines(Path("run/metrics.jsonl"))[1:]) < 1e-3
    assert raylets[0]["RAY_AUTH_TOKEN"] not in Path("job.log").read_text()
