import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tiny

SCRIPT = Path(__file__).parents[2] / "benchmarks/compare.py"
RUNNER = SCRIPT.with_name("run.py")


def test_the_runner_names_every_case_and_only_files_that_exist():
    modules = runpy.run_path(str(RUNNER))["MODULES"].values()
    named = {RUNNER.parent / f"{module.replace('.', '/')}.py" for module in modules}
    assert named >= set(RUNNER.parent.glob("cases/[a-z]*.py"))
    assert all(path.is_file() for path in named)


@pytest.mark.long
def test_the_search_benchmark_runs_at_toy_size():
    command = [sys.executable, RUNNER, "search", "--small", "100", "--large", "200"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "slowest grep" in done.stdout, done.stderr


@pytest.mark.long
def test_the_benchmark_gives_both_trainers_the_same_conversation(tmp_path):
    pytest.importorskip("trl")
    llama = tiny.save_model("llama", tmp_path, max_position_embeddings=4096)
    options = [
        "--workload",
        "multi-turn",
        "--steps",
        "1",
        "--trl-micro-batch",
        "8",
        "--model",
        llama,
    ]
    done = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    grpohub_row, trl_row = (
        line.split("|") for line in done.stdout.splitlines() if "| multi" in line
    )
    assert "of the limit" in done.stdout
    most = 2 * 8 * 4 * 8
    assert [int(grpohub_row[4]), int(trl_row[4])] == pytest.approx([most, most], rel=0.1)


@pytest.mark.long
@pytest.mark.skipif("cuda" in tiny.DEVICES, reason="it would run at full size")
def test_the_gpu_benchmark_runs_both_trainers_on_all_workloads_at_toy_size_offline():
    done = subprocess.run(
        [sys.executable, SCRIPT.with_name("gpu_compare.py")],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split("|") for line in done.stdout.splitlines() if line.startswith("| toy")]
    most_tokens = {"speedrun": 4 * 3, "reasoning": 4 * 7, "documents": 4 * 3, "agent": 4 * 6 * 2}
    assert [row[2].strip() for row in rows] == 2 * list(most_tokens)
    for row, most in zip(rows, 2 * list(most_tokens.values()), strict=True):
        assert [int(row[6]), int(row[7])] == pytest.approx([most, most], rel=0.25)


@pytest.mark.long
@pytest.mark.skipif("cuda" in tiny.DEVICES, reason="it would run at full size")
def test_the_gpu_profile_shows_decoding_and_training_at_toy_size():
    command = [sys.executable, SCRIPT.with_name("gpu_profile.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "A decode step:" in done.stdout
    assert "A micro-batch:" in done.stdout
    assert done.stdout.count(" 6 decode steps ") == 2


@pytest.mark.long
def test_the_host_benchmark_runs_at_toy_size():
    command = [sys.executable, RUNNER, "host", "--episodes=16", "--tokens=20"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count("19 steps of 16 rows") == 2, done.stdout + done.stderr
    assert done.stdout.count("for 320 sampled tokens") == 2
