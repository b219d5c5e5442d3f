import json
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import grpohub as gh
import letters
import tiny
import torchrun
from grpohub.backends.local.learning.batches import shares, units_of
from grpohub.types.model_input import ModelInput
from grpohub.types.tokens import Branch, Sample

FILE = f"{letters.__file__}:Letters"
RANKS = {"cpu": 2, "cuda": min(2, torch.cuda.device_count())}
# Adam's default would turn the rounding of a gradient near 0 into a whole step.
STEADY = ["optimizer.eps=1e-4", "eval.every=2", "checkpoint.best=false", "precision=float32"]
LAGGING_QLORA = ["quantization=nf4", "sampling.lag=1", "sampling.max_kl=9", "kl.weight=0.1"]
EVERYTHING = [
    *("lora.rank=0", "optimizer.lr=0.003", "kl.weight=0.1", "kl.refresh=3", "sampling.lag=1"),
    *("algorithm.minibatches=2", "algorithm.correction=tis", "optimizer.clip=0.05"),
    *("learner.activation_checkpointing=true", "learner.token_budget=100", "sampling.max_kl=9"),
]


def command(model, steps, out, sets, device="cpu"):
    flags = (f"--set={flag}" for flag in (*STEADY, *sets, f"device={device}"))
    return ["train", FILE, f"--model={model}", f"--steps={steps}", f"--out={out}", *flags]


def tensors(run, step):
    files = Path(run, f"checkpoints/step-{step:06d}").glob("*.safetensors")
    return {f"{f.name}/{k}": v for f in files for k, v in safetensors.torch.load_file(f).items()}


def assert_alike(run, other, step, tolerance=1e-3):
    found = tensors(run, step)
    expected = tensors(other, step)
    assert {k: (v.shape, v.dtype) for k, v in found.items()} == {
        k: (v.shape, v.dtype) for k, v in expected.items()
    }
    for key, tensor in expected.items():
        assert (found[key] - tensor).norm() <= tolerance * tensor.norm(), key


def group(prompt, replies, length=1):
    start = random.Random(prompt).sample(range(10**6), prompt)
    return [
        Sample([Branch(ModelInput([*start, *[n] * length, 0]), [prompt], [0.0])], 1.0)
        for n in range(replies)
    ]


def test_shares_are_balanced_by_distinct_tokens_and_keep_groups_whole():
    groups = [group(30, 8), group(92, 8), group(28, 2), group(30, 2)]  # 38, 100, 30 and 32 tokens
    units = units_of(groups, 200, tree=True)
    assert shares(units, 200, 2, tree=True) == [[units[1]], [units[0], units[3], units[2]]]
    assert [sum(map(len, share)) for share in shares(units[1:2], 200, 2, tree=False)] == [4, 4]


def test_a_group_is_split_between_ranks_only_if_they_then_end_sooner():
    def episodes(groups, ranks):
        found = shares(units_of(groups, 9999, tree=True), 9999, ranks, tree=True)
        return [sorted(unit[0].episode for part in share for unit in part) for share in found]

    three = episodes([group(prompt, 8, length=50) for prompt in (10, 11, 12)], ranks=2)
    assert [len(share) for share in three] == [12, 12]
    assert sorted(three[0] + three[1]) == list(range(24))
    assert [len(share) for share in episodes([group(10, 8, length=50)], ranks=4)] == [2] * 4
    long_prompts = episodes([group(prompt, 8) for prompt in (1000, 1001, 1002)], ranks=2)
    assert sorted(map(len, long_prompts)) == [8, 16]


@pytest.mark.long
@pytest.mark.parametrize("device", tiny.DEVICES)
def test_ranks_give_the_gradient_of_one_process(device, folder_of):
    folders = {name: str(folder_of(name)) for name in ("llama", "moe", "gemma2", "qwen3.5")}
    script = Path(__file__).with_name("gradients.py")
    ranks = RANKS[device]
    torchrun.finish(torchrun.start(script, json.dumps(folders), device, ranks=ranks))
    rows = json.loads(Path("gradients.json").read_text())
    assert len(rows) == 80
    for row in rows:
        worst = max(row["gradient"], row["norm"], row["logprobs"], row["loss"] / 10)
        assert worst < tiny.tolerance(row["case"], device), row
        assert row["held"] == pytest.approx(1 / ranks if "Fsdp" in row["case"] else 1, abs=0.01)
    if ranks == 2:
        assert [row["episodes"] for row in rows[2:4]] == [[1, 1], [1, 0]]


@pytest.mark.long
@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("sets", [LAGGING_QLORA, EVERYTHING], ids=["qlora", "everything"])
def test_a_run_moves_between_several_ranks_and_one(sets, device, cli, llama, read_lines):
    def on_ranks(*arguments):
        return torchrun.finish(torchrun.start("-m", "grpohub", *arguments, ranks=RANKS[device]))

    sets = [*sets, "checkpoint.every=2", "checkpoint.keep=9"]
    assert cli(*command(llama, 6, "one", sets, device)).code == 0
    output = on_ranks(*command(llama, 2, "run", sets, device))
    assert output.count("step 2/2  reward") == output.count("The run is in") == 1
    assert_alike("run", "one", 2)
    assert cli("train", "--resume", "--out=run", "--steps=4").code == 0
    on_ranks("train", "--resume", "--out=run", "--steps=6", "--from-step=2")
    assert_alike("run", "one", 6)
    assert_alike("run/branch-1", "one", 4)
    rows = (read_lines(Path(run, "metrics.jsonl")) for run in ("run", "one"))
    for found, expected in zip(*rows, strict=True):
        for key in ("reward/mean", "grad_norm", "loss/kl", "staleness/ratio_p99", "eval/reward"):
            assert found.get(key, 0) == pytest.approx(expected.get(key, 0), rel=1e-3, abs=1e-6)


@pytest.mark.long
def test_a_script_trains_with_muon_on_two_machines_and_each_gets_the_result(llama):
    settings = {"optimizer.name": "muon", "optimizer.lr": 0.003, "device": "cpu"}
    arguments = {"model": llama, "steps": 2, "settings": settings}
    Path("script.py").write_text(
        "import grpohub as gh\n"
        f"first = gh.sft('reverse-text', out='warm', **{arguments!r})\n"
        f"print('score', gh.train({FILE!r}, out='run', **{arguments!r}).after.reward, first.path)\n"
    )
    layout = {"ranks": 1, "machines": 2, "port": torchrun.free_port()}
    machines = [torchrun.start("script.py", machine=n, **layout) for n in range(2)]
    outputs = [torchrun.finish(machine) for machine in machines]
    alone = gh.train(FILE, out="one", quiet=True, **arguments)
    assert all(f"score {alone.after.reward} warm" in output for output in outputs)
    assert_alike("run", "one", 2, tolerance=0.05)  # Muon works in bfloat16
    assert json.loads(Path("run/run.json").read_text())["hardware"]["ranks"] == 2


@pytest.mark.long
@pytest.mark.parametrize("victim", ["torchrun", "rank 1"])
def test_a_signal_or_a_dead_rank_ends_the_run_and_it_resumes(victim, llama, cli):
    # A rank that dies during an optimizer step leaves nothing that could be saved.
    sets = ["checkpoint.every=" + ("0" if victim == "torchrun" else "1"), "eval.every=0"]
    process = torchrun.start("-m", "grpohub", *command(llama, 10_000, "run", sets))
    while not Path("run/episodes/step-000003.jsonl").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    everyone = psutil.Process(process.pid).children(recursive=True)
    if victim == "torchrun":
        process.terminate()
    else:
        os.kill(next(p.pid for p in everyone if p.environ().get("RANK") == "1"), signal.SIGKILL)
    assert "To resume: grpohub train --resume" in torchrun.finish(process, succeeds=False)
    assert not psutil.wait_procs(everyone, 20)[1]
    saved = int(max(Path("run/checkpoints").glob("step-*")).name[5:])
    assert saved >= 2 and cli("train", "--resume", "--out=run", f"--steps={saved + 1}").code == 0


KILLS_RANK_ONE = """
import sys, psutil, grpohub as gh
from letters import Letters

def kill(metrics):
    if metrics["step"] == 2:
        (other,) = set(psutil.Process().parent().children()) - {psutil.Process()}
        other.kill()

settings = {"device": "cpu", "checkpoint.every": 0, "eval.every": 0}
gh.train(Letters, model=sys.argv[1], steps=99, out="run", settings=settings, callbacks=[kill])
"""


@pytest.mark.long
def test_rank_zero_saves_its_whole_model_when_another_rank_dies_between_updates(llama):
    Path("script.py").write_text(KILLS_RANK_ONE)
    output = torchrun.finish(torchrun.start("script.py", llama), succeeds=False)
    assert [path.name for path in Path("run/checkpoints").glob("step-*")] == ["step-000002"], output


@pytest.mark.long
def test_after_a_failure_no_run_starts_and_the_ranks_end_although_the_teardown_waits():
    process = torchrun.start(Path(__file__).with_name("failing.py"))
    output = torchrun.finish(process, succeeds=False)
    assert "first run: out of memory" in output
    assert "second run: an earlier failure has left the ranks out of sync" in output
