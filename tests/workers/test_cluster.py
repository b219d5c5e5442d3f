"""Workers that are lost, on a real cluster of two nodes, and what is left after a run."""

import contextlib
import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import grpohub as gh
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.registry.registry import registry
from grpohub.rollout.actors import pool
from grpohub.secrets.redaction import redact
from processes import is_alive, survivors
from torchrun import free_port
from worker_reports import notes, pids, plugin, wait_until

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters only on Linux"),
]

# Ray would find a node's address from its route to a public host. The variable prevents that, but
# `ray start` then refuses a second node.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
main()
"""


@contextlib.contextmanager
def node(name, token, folder, *flags):
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "NODE": name}
    variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_worker_prestart": "0"}
    # These make the head notice a lost node within seconds.
    variables |= {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "5000"}
    # Without this file in its home folder, a head calls cloud metadata services.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    variables |= {"HOME": str(folder), **ON_LOOPBACK}
    command = [sys.executable, "-c", RAY_ON_LOOPBACK, "start", "--block", *flags]
    command += ["--num-cpus=1", "--object-store-memory=100000000", f"--temp-dir={folder}/{name}"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    output = Path(folder, f"{name}.txt")
    with output.open("w") as file:
        process = psutil.Popen(
            command,
            env=os.environ | variables | {"PYTHONUNBUFFERED": "1"},
            cwd=folder,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        wait_until(lambda: "runtime started" in output.read_text() or not is_alive(process))
        assert is_alive(process), output.read_text()
        yield process
    finally:
        if is_alive(process):
            survivors([*process.children(recursive=True), process], seconds=0)
        process.wait()


@pytest.fixture(scope="module")
def head():
    token = secrets.token_hex(32)
    port = free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as nodes:
        flags = "--head", f"--port={port}", "--include-dashboard=false"
        nodes.enter_context(node("head", token, folder, *flags))
        yield SimpleNamespace(
            address=f"127.0.0.1:{port}", token=token, folder=Path(folder), nodes=nodes, second=None
        )


@pytest.fixture
def cluster(head, monkeypatch):
    """The head with a second node, which is started again after a test has killed it."""
    if head.second is None:
        second = node("second", head.token, head.folder, f"--address={head.address}")
        head.second = head.nodes.enter_context(second)
    for name, value in {"RAY_AUTH_TOKEN": head.token, **ON_LOOPBACK}.items():
        monkeypatch.setenv(name, value)
    return head


def evaluate(env, cluster, settings=(), workers=2, **arguments):
    settings = {"rollout.workers": workers, "ray.address": cluster.address, **dict(settings)}
    return gh.evaluate(env, solve=True, settings=settings, **arguments)


def rewards_by_task(evaluation):
    return {episode.task.id: episode.reward for episode in evaluation.episodes}


def holds(folder, text):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return any(text.encode() in path.read_bytes() for path in files)


def test_the_limit_on_episodes_is_the_runs_and_log_lines_and_secrets_reach_it_once(cluster, caplog):
    settings = {"envs.Troubled.env.ids": ["raises-a", "raises-b", "fine-a", "fine-b"]}
    settings |= {"envs.Counted.rollout.concurrency": 3, "envs.Counted.env.wait_for": 3}
    settings |= {"rollout.lockstep": False}
    with caplog.at_level(logging.WARNING):
        evaluate([plugin("Troubled"), plugin("Counted")], cluster, settings)
    changes = [note["change"] for note in notes("running")]
    assert max(sum(changes[:end]) for end in range(len(changes))) == 3
    assert len(pids("running")) == 2
    assert len({note["pid"] for note in notes("steps") if "raises" in note["task"]}) == 2
    for line in ("The plugin says hello.", "The plugin is old.", "(shown once)"):
        assert sum(line in record.getMessage() for record in caplog.records) == 1
    assert redact("raises-a-secret-key-1") == "[hidden]"


def test_an_evaluation_of_a_model_has_the_episodes_of_one_process(cluster, llama):
    def episodes(settings):
        settings = {"device": "cpu", "eval.draws": 2} | settings
        return gh.evaluate(plugin("Wandering"), model=llama, settings=settings).episodes

    on_workers = episodes({"rollout.workers": 2, "ray.address": cluster.address})
    assert len(pids("steps") - {os.getpid()}) == 2
    assert on_workers == episodes({})


def test_a_hang_in_native_code_costs_a_worker_and_a_slow_reward_does_not(cluster, caplog):
    settings = {"env.ids": ["hangs-once", "slow"], "rollout.timeout": 1, "rollout.lockstep": False}
    evaluation = evaluate(plugin("Troubled"), cluster, settings, rewards=["slow"])
    assert rewards_by_task(evaluation) == {"hangs-once": 1, "slow": 1}
    assert sorted(note["task"] for note in notes("steps")) == ["hangs-once", "hangs-once", "slow"]
    assert caplog.text.count("is lost: ") == 1


def test_a_group_that_kills_every_worker_is_unscored_and_takes_no_other_with_it(cluster):
    settings = {"env.ids": ["always-crashes", "fine-a", "fine-b"]}
    evaluation = evaluate(plugin("Troubled"), cluster, settings, workers=1)
    assert rewards_by_task(evaluation) == {"always-crashes": None, "fine-a": 1, "fine-b": 1}
    assert "three workers were lost" in evaluation.episodes[0].error
    assert [note["task"] for note in notes("steps")].count("always-crashes") == 3


def test_a_usage_error_keeps_its_message_and_closes_the_episodes_that_it_cancels(cluster):
    Path("running.jsonl").touch()
    settings = {"envs.Troubled.env.ids": ["unsolvable"], "envs.Counted.env.seconds": 600}
    with pytest.raises(gh.UsageError, match=r"^Troubled.solve gives no reply for task 'unsolv"):
        evaluate([plugin("Troubled"), plugin("Counted")], cluster, settings, workers=1)
    assert len(notes("closed")) == 6


def test_a_run_that_loses_ray_saves_and_resumes_only_on_a_cluster_that_it_is_given(
    cluster, llama, monkeypatch
):
    def kill_driver(metrics):
        children = psutil.Process().children()
        (driver,) = (child for child in children if "actors.driver" in " ".join(child.cmdline()))
        driver.kill()

    def train(settings, **arguments):
        gh.train(plugin("Wandering"), model=llama, out="run", settings=settings, **arguments)

    on_cluster = {"rollout.workers": 1, "ray.address": cluster.address}
    with pytest.raises(gh.RunError, match=r"the connection to the Ray cluster .* is lost"):
        train(on_cluster | {"device": "cpu", "eval.every": 0}, callbacks=[kill_driver])
    assert Path("run/checkpoints/step-000001").exists()
    with pytest.raises(gh.UsageError, match=f"--set ray.address={cluster.address}"):
        train({}, resume=True)

    def fail(self, requests):
        raise ZeroDivisionError("in the sampler")

    monkeypatch.setattr(LocalSampler, "submit", fail)
    with pytest.raises(ZeroDivisionError, match="in the sampler"):
        train(on_cluster, resume=True)


def test_a_plugin_that_a_worker_lacks_is_named_at_the_start(cluster, install, monkeypatch):
    source = "import grpohub as gh\n@gh.reward\ndef tidy(episode):\n    return 1.0"
    install("tidiness", "[grpohub.rewards]\ntidy = tidiness:tidy", tidiness=source)
    # Workers get the run's own folders, but not its installed packages.
    monkeypatch.syspath_prepend(Path("site").rename("site-packages").absolute())
    registry.cache_clear()
    with pytest.raises(gh.UsageError, match=r"worker on .*cannot load the reward 'tidy': unknown"):
        evaluate(plugin("Counted"), cluster, workers=1, rewards=["tidy"])
    assert not notes("running")


def test_a_cluster_that_is_too_small_is_an_error(cluster, monkeypatch, caplog):
    monkeypatch.setattr(pool, "PLACING_SECONDS", 3)
    with pytest.raises(gh.UsageError, match=r"no free CPU .* lower rollout.workers"):
        evaluate(plugin("Counted"), cluster, workers=3)
    assert "has 2 CPUs for 3 workers" in caplog.text


def test_a_wrong_token_is_refused_with_the_fix(cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with pytest.raises(gh.UsageError, match="RAY_AUTH_MODE=token"):
        evaluate(plugin("Counted"), cluster)


def occupied_worker(run, count):
    """The newest worker, with all that it has started."""
    wait_until(lambda: len(notes("occupied")) == count or run.poll() is not None)
    worker = psutil.Process(notes("occupied")[count - 1]["pid"])
    processes = [worker, *worker.children(recursive=True)]
    assert sum(process.name() == "sleep" for process in processes) == 4
    return processes


@pytest.mark.parametrize("is_local", [True, False], ids=["local", "cluster"])
def test_nothing_outlives_a_killed_worker_or_a_killed_run(cluster, is_local, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "key-of-the-judge-1")
    # To Ray, this shell looks like `uv run`, under which it would install a worker's packages anew.
    Path("run").write_text('"$@"; exit')
    command = ["uv", "run", sys.executable, "-m", "grpohub", "eval", plugin("Occupied"), "--solve"]
    command += ["--set=rollout.workers=1"]
    command += [f"--set=ray.address={'local' if is_local else cluster.address}"]
    run = psutil.Popen(command, executable="bash", start_new_session=True)
    try:
        first = occupied_worker(run, 1)
        first[0].kill()
        assert survivors(first) == []
        started = [*occupied_worker(run, 2), *run.children(recursive=True)]
        (driver,) = (child for child in run.children()[0].children() if "-m" in child.cmdline())
        folder = Path(driver.cmdline()[-1]) if is_local else cluster.folder
        token = driver.environ()["RAY_AUTH_TOKEN"]
        assert (token == cluster.token) != is_local
        if is_local:
            (server,) = (child for child in driver.children() if child.name() == "gcs_server")
            (port,) = {c.laddr.port for c in server.net_connections() if c.status == "LISTEN"}
            with pytest.raises(gh.UsageError, match="token is missing or wrong"):
                evaluate(plugin("Counted"), SimpleNamespace(address=f"127.0.0.1:{port}"))
        assert folder.stat().st_mode & 0o077 == 0
        assert holds(folder, "EpisodeWorker")
        assert not holds(folder, token) and not holds(folder, "key-of-the-judge-1")
    finally:
        os.killpg(run.pid, signal.SIGKILL)
        run.wait()
    assert survivors(started, seconds=60) == []
    assert folder.exists() != is_local


def test_killing_a_worker_and_then_a_node_loses_no_task(cluster, llama, caplog):
    cluster.second = None

    def plan_kills(metrics):
        Path({1: "kill-worker", 2: "kill-node"}.get(metrics["step"], "nothing")).touch()
        # The second node may have no worker until the replacement is there, so the run goes on.
        return Path("killed-node").exists()

    def train(env, settings, steps, callbacks=()):
        settings = {"device": "cpu", "eval.every": 0, "optimizer.lr": 0} | settings
        result = gh.train(env, model=llama, steps=steps, settings=settings, callbacks=callbacks)
        files = sorted(result.path.glob("episodes/step-*.jsonl"))
        rows = (json.loads(line) for file in files for line in file.read_text().splitlines())
        return [(row["task_id"], row["messages"], row["reward"]) for row in rows]

    on_cluster = {"rollout.workers": 2, "ray.address": cluster.address}
    disturbed = train(plugin("Killing"), on_cluster, 500, [plan_kills])
    assert Path("killed-worker").exists() and Path("killed-node").exists()
    assert caplog.text.count("is lost: ") == 2
    assert disturbed == train(plugin("Killing"), {}, steps=len(disturbed) // (3 * 4))
    assert None not in [reward for *_, reward in disturbed]
    workers = [psutil.Process(pid) for pid in pids("loads") if psutil.pid_exists(pid)]
    assert survivors([p for p in workers if p.pid != os.getpid()], seconds=5) == []
