"""`grpohub plan --gpus`: the layouts of real models' shapes, and the command that starts them."""

import functools
import itertools
import json
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import torchrun
from grpohub.app.arguments import command_request
from grpohub.backends.vllm.gpus import parallel_flags
from grpohub.config.resolve import resolve
from grpohub.config.validation import check_sense
from grpohub.memory.planned_model import PlannedModel

GB = 2**30
QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
CONFIGS = {
    "8b": QWEN3
    | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_hidden_layers": 36, "num_key_value_heads": 8},
    "30b-a3b": QWEN3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48}
    | {"num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768},
    "14-heads": {"model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864}
    | {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2},
}
ALL_WEIGHTS = "lora.rank=0"
VLLM = "sampling.backend=vllm"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folder of the configs, and a `PlannedModel` whose traces serve every test."""
    folder = tmp_path_factory.mktemp("configs")
    for name, config in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    return folder, functools.cache(PlannedModel)


@pytest.fixture
def ask(cli, models, monkeypatch):
    folder, planned_model = models
    monkeypatch.setattr("grpohub.memory.planner.PlannedModel", planned_model)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(model, flags, *sets):
        arguments = [*flags.split(), *(f"--set={each}" for each in sets)]
        return cli("plan", "reverse-text", "--model", folder / model, *arguments)

    return run


@pytest.fixture
def plan(ask):
    """The JSON, with the settings that `train` reads from its command."""

    def run(model, flags, *sets):
        result = ask(model, f"{flags} --json", *sets)
        assert result.code == 0, result.err
        found = json.loads(result.out)
        words = shlex.split(found["command"])
        given = [value for flag, value in itertools.pairwise(words) if flag == "--set"]
        settings = resolve(command_request("reverse-text", sets=given)).settings
        check_sense(settings)
        assert found["total_gb"] == pytest.approx(max(card["gb"] for card in found["cards"]))
        assert found["total_gb"] == pytest.approx(sum(found["parts"].values()))
        assert found["host_gb"] == pytest.approx(sum(found["main_memory"].values()))
        roles = [card["role"] for card in found["cards"]]
        ranks = int(words[2]) if words[0] == "torchrun" else 1
        assert roles == ranks * ["trainer"] + len(settings.vllm.devices) * ["vllm"]
        sizes = [*settings.vllm.args, *parallel_flags(settings.vllm.devices, settings.vllm.args)]
        notes = " ".join(found["notes"])
        found["fsdp"] = any(parts.get("gathered_layers") for parts in found["phases"].values())
        return found | {"settings": settings, "ranks": ranks, "sizes": sizes, "notes": notes}

    return run


def tensor_parallel_size(found):
    return int(found["sizes"][found["sizes"].index("--tensor-parallel-size") + 1])


def test_a_model_that_fits_one_card_is_replicated_and_needs_no_setting(plan):
    found = plan("8b", "--gpus 8 --nodes 2")
    assert (found["fits"], found["fsdp"], found["ranks"]) == (True, False, 8)
    assert "--set" not in found["command"]
    assert "--nnodes 2" in found["command"]
    assert found["parts"]["frozen_weights"] * GB == 2 * 8_190_735_360  # the published count
    # Each rank has the embeddings twice in 16 bits, as mapped pages and as their copy.
    assert found["main_memory"]["loading"] * GB == 8 * 2 * 2 * 151936 * 4096
    assert "assumes cards of 80 GB" in found["notes"]
    assert "--set batch.prompts=16" in found["notes"]
    assert "batch.prompts" not in plan("8b", "--gpus 8 --nodes 2", "batch.prompts=16")["notes"]
    alone = plan("8b", "--gpu-gb 80")
    assert alone["host_gb"] > alone["parts"]["frozen_weights"]
    assert alone["command"].startswith("grpohub train reverse-text --model ")
    assert alone["command"] == plan("8b", "--gpus 1")["command"]


def test_all_weights_are_sharded_beside_vllm_unless_one_card_holds_them(plan):
    found = plan("8b", "--gpus 8", ALL_WEIGHTS)
    assert (found["fits"], found["fsdp"], found["ranks"]) == (True, True, 4)
    assert found["parts"]["optimizer_state"] * GB == 8 * 8_190_735_360 / 4
    settings = found["settings"]
    assert (settings.sampling.overlap, settings.vllm.devices) == (True, [4, 5, 6, 7])
    assert (tensor_parallel_size(found), settings.vllm.folder) == (1, None)
    assert found["host_gb"] < 4 * 4 * 8_190_735_360 / GB / 2
    small = plan("14-heads", "--gpus 8", ALL_WEIGHTS)
    assert (small["fsdp"], small["ranks"], small["settings"].learner.fsdp) == (False, 8, False)


def test_a_layout_that_only_just_fits_is_a_last_resort(plan):
    sets = (ALL_WEIGHTS, "learner.activation_checkpointing=true")
    barely = plan("8b", "--gpus 8", *sets)["total_gb"] + 0.1
    assert plan("8b", f"--gpus 8 --gpu-gb {barely}", *sets)["ranks"] == 5
    assert plan("8b", f"--gpus 5 --gpu-gb {barely}", *sets)["fits"]


def test_a_replica_gets_more_cards_if_one_has_no_room_for_a_useful_kv_cache(plan):
    long = plan("8b", "--gpus 8", ALL_WEIGHTS, "sampling.max_tokens=16000", "batch.prompts=64")
    assert (long["fits"], tensor_parallel_size(long)) == (True, 2)


def test_an_adapter_of_a_large_mixture_of_experts_is_served_by_one_replica(plan):
    found = plan("30b-a3b", "--gpus 6 --gpu-gb 40")
    # Three cards would not divide its 32 heads. Two hold vLLM, and are then the fullest.
    assert (found["fits"], found["fsdp"], found["ranks"]) == (True, True, 4)
    assert tensor_parallel_size(found) == 2
    assert found["parts"]["vllm"] == found["total_gb"] > 30.5e9 / GB
    assert "leaves the experts untrained, which hold 95%" in found["notes"]
    assert tensor_parallel_size(plan("30b-a3b", "--gpus 8", VLLM)) == 4
    assert "experts" not in plan("30b-a3b", "--gpus 1", "precision=float32")["notes"]


def test_a_run_that_does_not_fit_is_told_how_many_machines_it_needs(ask, plan):
    assert not plan("30b-a3b", "--gpus 8", ALL_WEIGHTS)["fits"]
    assert "fits with --gpus 8 --nodes 2" in ask("30b-a3b", "--gpus 8", ALL_WEIGHTS).out
    # With an adapter, the fullest cards are the two that hold vLLM's 57 GB.
    assert "It fits, in 30." in ask("30b-a3b", "--gpus 8 --nodes 2 --gpu-gb 40", ALL_WEIGHTS).out
    found = plan("30b-a3b", "--gpus 8 --nodes 2", ALL_WEIGHTS)
    assert found["fits"]
    assert found["settings"].vllm.folder is not None
    assert tensor_parallel_size(found) == len(found["settings"].vllm.devices)
    assert "experts" not in found["notes"]


def test_nf4_is_advised_where_no_layout_fits_without_it(plan):
    found = plan("8b", "--gpus 4 --gpu-gb 10", "learner.token_budget=64")
    assert found["fits_with"] == {"quantization": "nf4"}
    quantized = plan("8b", "--gpus 4 --gpu-gb 10", "learner.token_budget=64", "quantization=nf4")
    assert (quantized["fits"], quantized["fsdp"], quantized["ranks"]) == (True, False, 4)
    assert quantized["host_gb"] > 4 * quantized["parts"]["frozen_weights"]


@pytest.mark.parametrize(
    ("sets", "ranks", "fsdp", "devices", "overlap"),
    [
        ([ALL_WEIGHTS, "sampling.backend=local"], 8, True, [], False),
        ([ALL_WEIGHTS, "sampling.url=http://127.0.0.1:9"], 8, True, [], False),
        ([ALL_WEIGHTS, "sampling.overlap=false"], 4, True, [4, 5, 6, 7], False),
        ([VLLM], 4, False, [4, 5, 6, 7], True),
        ([VLLM, "sampling.lag=2"], 4, False, [4, 5, 6, 7], False),
        (["vllm.devices=[6, 7]"], 6, False, [6, 7], True),
        (["learner.fsdp=true"], 4, True, [4, 5, 6, 7], True),
        ([VLLM, "vllm.args=-dp 3"], 5, False, [5, 6, 7], True),
    ],
)
def test_what_the_user_has_set_is_kept(plan, sets, ranks, fsdp, devices, overlap):
    found = plan("8b", "--gpus 8", *sets)
    settings = found["settings"]
    assert (found["fits"], found["ranks"], found["fsdp"]) == (True, ranks, fsdp)
    assert (settings.vllm.devices, settings.sampling.overlap) == (devices, overlap)


def test_two_cards_with_vllm_need_no_torchrun(plan):
    found = plan("8b", "--gpus 2", VLLM)
    assert found["command"].startswith("grpohub train")
    assert found["settings"].vllm.devices == [1]


@pytest.mark.parametrize(
    ("flags", "sets", "message"),
    [
        ("--gpus 0", [], "--gpus"),
        ("--gpus 2 --nodes 0", [], "--nodes"),
        ("--nodes 2", [], "--nodes needs the cards of each machine"),
        ("--gpus 2 --gpu-gb 80", ["device=cuda:1"], "CUDA_VISIBLE_DEVICES"),
        ("--gpus 2", [VLLM, "vllm.devices=[2]"], "names GPU 2, but there are 2"),
        ("--gpus 2", [VLLM, "vllm.devices=[0]"], "the ranks take the first cards"),
        ("--gpus 8", [VLLM, "vllm.args=-tp 4"], "tensor-parallel size can be 1, 2."),
        ("--gpus 2", ["quantization=nf4", "learner.fsdp=true"], "cannot shard quantised weights"),
    ],
)
def test_a_mistake_is_named(ask, flags, sets, message):
    result = ask("14-heads", flags, *sets)
    assert result.code == 2
    assert message in " ".join(result.err.split())


@pytest.mark.long
def test_the_printed_command_runs_on_two_machines_of_cpu_ranks(cli, llama):
    system = 'It\'s "$HOME"; reverse `this`.'
    Path("my settings.toml").write_text("steps = 1\n[eval]\nevery = 0\n[batch]\nprompts = 2\n")
    sets = ("device=cpu", ALL_WEIGHTS, f"chat.system={system}")
    flags = ["--config", "my settings.toml", "--gpus", 1, "--nodes", 2]
    shown = cli("plan", "reverse-text", "--model", llama, *flags, *(f"--set={s}" for s in sets))
    variables = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(torchrun.free_port()),
        "OMP_NUM_THREADS": "1",
    }
    machines = [
        subprocess.Popen(
            f"exec {shown.out.splitlines()[-1]}",
            shell=True,
            env=variables | {"NODE_RANK": str(number)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for number in range(2)
    ]
    try:
        for machine in machines:
            torchrun.finish(machine)
    finally:
        machines[1].terminate()
    (run,) = Path("runs").iterdir()
    saved = tomllib.loads((run / "config.toml").read_text())
    assert (saved["chat"]["system"], saved["learner"]["fsdp"]) == (system, False)
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 1
