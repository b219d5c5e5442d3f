"""The vLLM tests that need no running server."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import grpohub as gh
from grpohub.sampling.vllm.fingerprint import WeightVerifier
from grpohub.sampling.vllm.flags import ServerRequirements
from grpohub.sampling.vllm.process import LaunchConfig
from letters import Letters

REQUIREMENTS = ServerRequirements(
    "org/model", "bfloat16", lora_rank=20, adapters=3, context=99, context_is_capped=True
)


def program(body):
    Path("fake").write_text(f"#!/bin/sh\n{body}\n")
    Path("fake").chmod(0o755)
    return str(Path("fake").absolute())


def test_it_shares_the_trainers_gpu_or_takes_its_own_and_the_users_flags_come_last(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    for name, value in {
        "CUDA_VISIBLE_DEVICES": "4,6,7",
        "TORCHELASTIC_RUN_ID": "",
        "RANK": "0",
    }.items():
        monkeypatch.setenv(name, value)
    shared = LaunchConfig(sys.executable, ["--seed", "3"], [], torch.device("cuda:1"))
    assert " ".join(shared.command(REQUIREMENTS, 8)[1:]) == (
        "serve org/model --dtype bfloat16 --logprobs-mode processed_logprobs "
        "--generation-config vllm --max-model-len 99 --enable-lora --max-lora-rank 32 "
        "--max-loras 3 --host 127.0.0.1 --port 8 --gpu-memory-utilization 0.3 --seed 3"
    )
    dedicated = LaunchConfig(sys.executable, [], [1, 2], torch.device("cuda"))
    assert dedicated.command(REQUIREMENTS, 8)[-2:] == ["--tensor-parallel-size", "2"]
    assert [x.variables(REQUIREMENTS)["CUDA_VISIBLE_DEVICES"] for x in (shared, dedicated)] == [
        "6",
        "6,7",
    ]
    assert "RANK" not in dedicated.variables(REQUIREMENTS)
    with pytest.raises(gh.UsageError, match="names GPU 3, but there are 3"):
        LaunchConfig("vllm", [], [3], torch.device("cuda")).variables(REQUIREMENTS)


@pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run there")
def test_a_server_that_cannot_start_shows_its_log_or_is_stopped_at_the_limit(llama):
    def start(body, **more):
        settings = {"sampling.backend": "vllm", "vllm.command": program(body), "device": "cpu"}
        gh.train(Letters, model=llama, settings=settings | more, quiet=True)

    with pytest.raises(gh.UsageError, match=r"(?s)did not start.*no such flag"):
        start("echo no such flag; exit 2")
    with pytest.raises(gh.UsageError, match=r"not up within vllm\.timeout = 2"):
        start("echo $$ >pid; exec sleep 99", **{"vllm.timeout": 2})
    assert not psutil.pid_exists(int(Path("pid").read_text()))


@pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run there")
def test_a_server_and_its_workers_end_when_the_trainer_is_killed():
    from grpohub.sampling.vllm import guard

    command = [sys.executable, guard.__file__, program("sleep 99 & echo $$ $! >pids; wait")]
    code = f"import subprocess as s; s.Popen({command!r}, stdin=s.PIPE).wait()"
    trainer = subprocess.Popen([sys.executable, "-c", code])
    while not (Path("pids").exists() and Path("pids").read_text()):
        time.sleep(0.05)
    processes = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]
    trainer.kill()
    trainer.wait()
    alive = psutil.wait_procs(processes, 10)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("sampling.url=localhost:8000", "must look like http://127.0.0.1:8000"),
        ("vllm.args=--api-key=hush", "set VLLM_API_KEY"),
        ("vllm.args=--port 9", "--port is grpohub's to choose"),
        ("vllm.command=absent", "there is no program 'absent'"),
    ],
)
def test_mistakes_show_before_a_model_loads(flag, message, cli):
    done = cli(
        "train", "reverse-text", "--model=a/b", "--set=sampling.backend=vllm", f"--set={flag}"
    )
    assert (done.code, message in done.err, "hush" in done.err) == (2, True, False), done.err


def test_updates_too_small_to_tell_add_up_until_they_show_and_noise_is_no_alarm():
    rng = np.random.default_rng(0)
    start, direction, noise = rng.normal(size=(3, 15))
    stale = WeightVerifier(exact=True)
    synced = WeightVerifier(exact=True)
    verdicts = []
    for version in range(200):
        expected = start + 1e-5 * version * direction
        assert synced.mismatch(expected + 1e-4 * rng.normal(size=15), expected) is None
        verdicts.append(stale.mismatch(start + 1e-4 * noise, expected))
    assert verdicts[10] is None and "earlier weights" in verdicts[60]
