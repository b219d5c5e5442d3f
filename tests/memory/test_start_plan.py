"""What `train` and `sft` decide from the memory plan, before any weights load."""

import collections
import functools
import json
import random
import re
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import grpohub as gh
import torchrun
from grpohub.memory import planned_model
from grpohub.memory.hardware import GB, Hardware
from grpohub.memory.planned_model import PlannedModel
from grpohub.model import layers
from letters import Letters

SETTING = "learner.activation_checkpointing"
TURNED_ON = "Activation checkpointing is on"
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 40960,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
QWEN3_6_35B_A3B = {
    "model_type": "qwen3_5_moe",
    "text_config": {
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "layer_types": 10 * [*3 * ["linear_attention"], "full_attention"],
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "max_position_embeddings": 262144,
    },
    "vision_config": {"out_hidden_size": 2048},
}
MOE_MODELS = {"qwen3-30b": QWEN3_30B_A3B, "gpt-oss-20b": GPT_OSS_20B, "qwen3.6": QWEN3_6_35B_A3B}


class LoadsWeights(BaseException):
    """A run has come as far as loading its model."""


@pytest.fixture
def on_card(cli, monkeypatch):
    """Runs `plan` for a card, and then `train` as if on that card, up to loading the model."""

    rows = ({"prompt": "word " * 70 + str(number), "answer": "1"} for number in range(100))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def load(settings, *arguments):
        raise LoadsWeights(settings.learner.activation_checkpointing)

    # The command and the run ask about the same model, so one set of traces serves both.
    monkeypatch.setattr("grpohub.memory.planner.PlannedModel", functools.cache(PlannedModel))

    def run(config, gb, *sets):
        Path("model").mkdir(exist_ok=True)
        Path("model/config.json").write_text(json.dumps(config))
        flags = [
            "dataset",
            "--model=model",
            *(f"--set={s}" for s in ("env.path=rows.jsonl", *sets)),
        ]
        planned = json.loads(cli("plan", *flags, "--gpu-gb", gb, "--json").out)
        card = Hardware("cuda", "bfloat16", gb * GB)
        monkeypatch.setattr("grpohub.app.start_plan.find_hardware", lambda *_: card)
        monkeypatch.setattr("grpohub.backends.local.build.build_for_training", load)
        try:
            refusal = cli("train", *flags, "--out=run")
        except LoadsWeights as started:
            assert not planned["refused"]
            assert planned["activation_checkpointing"] is started.args[0]
            return planned, None
        assert planned["refused"]
        assert refusal.code == 2
        assert not Path("run").exists()
        return planned, refusal.err

    return run


@pytest.fixture
def little_memory(monkeypatch):
    """Makes this a machine that holds a tiny model's weights, but hardly its activations."""

    def shrink():
        monkeypatch.setattr("grpohub.memory.estimate.RUNTIME_ON_CPU", 0)
        monkeypatch.setattr("grpohub.memory.hardware._main_memory", lambda: 2**20)

    return shrink


@pytest.fixture
def recomputed(monkeypatch):
    """The layers' forward passes that ran under activation checkpointing."""
    calls = []
    checkpoint = layers.checkpoint

    def spy(*arguments, **options):
        calls.append(arguments)
        return checkpoint(*arguments, **options)

    monkeypatch.setattr(layers, "checkpoint", spy)
    return calls


def train(model, env=Letters, settings=None, **options):
    settings = {"eval.every": 0, "device": "cpu", **(settings or {})}
    return gh.train(env, model=model, settings=settings, **{"steps": 1, **options})


def learning(result):
    return [(row["reward/mean"], row["grad_norm"]) for row in result.metrics if row["step"]]


@pytest.mark.parametrize(
    ("name", "sets"),
    [
        ("qwen3-30b", []),
        ("qwen3.6", []),
        pytest.param("gpt-oss-20b", ["sampling.max_tokens=1024"], marks=pytest.mark.long),
    ],
)
def test_an_moe_model_fits_80_gb_because_checkpointing_is_turned_on(on_card, name, sets):
    planned, refusal = on_card(MOE_MODELS[name], 80, *sets)
    assert (planned["fits"], planned["activation_checkpointing"], refusal) == (True, True, None)
    planned, refusal = on_card(MOE_MODELS[name], 80, *sets, f"{SETTING}=false")
    assert (planned["fits"], planned["activation_checkpointing"], refusal) == (False, False, None)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-30b", 30.5),
        pytest.param("gpt-oss-20b", 20.9, marks=pytest.mark.long),
        pytest.param("qwen3.6", 34.7, marks=pytest.mark.long),
    ],
)
def test_an_moe_model_is_refused_on_24_gb_before_it_loads(on_card, name, billions):
    _, refusal = on_card(MOE_MODELS[name], 24)
    least = float(re.search(r"alone take ([\d.]+) GB", " ".join(refusal.split()))[1])
    assert least == pytest.approx(2e9 * billions / GB, rel=0.02)
    assert "No change of these settings makes it fit" in refusal
    assert "grpohub plan --gpus N" in refusal


def test_a_refusal_names_settings_with_which_the_run_starts(on_card):
    llama_7b = {"model_type": "llama"}
    _, refusal = on_card(llama_7b, 10)
    advice = re.findall(r"--set (\S+)", refusal.partition("It fits")[2])
    assert "quantization=nf4" in advice
    assert on_card(llama_7b, 10, *advice)[1] is None


def test_a_run_that_fits_without_checkpointing_leaves_it_off(on_card):
    planned, _ = on_card(GPT_OSS_20B, 80)
    assert (planned["fits"], planned["activation_checkpointing"]) == (True, False)


def test_checkpointing_is_turned_on_where_the_run_would_only_just_fit(on_card):
    asked = (GPT_OSS_20B, 200, "sampling.max_tokens=512")
    needed = on_card(*asked)[0]["total_gb"]
    assert on_card(GPT_OSS_20B, needed + 1, asked[2])[0]["activation_checkpointing"]


def test_a_run_that_fits_only_with_short_episodes_is_not_refused(on_card):
    planned, refusal = on_card(GPT_OSS_20B, 42, "sampling.max_tokens=32768")
    assert (planned["fits"], refusal) == (False, None)


def test_a_checkpoint_that_stays_quantized_is_not_refused_for_its_size_in_16_bits(on_card):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "gptq", "bits": 4}}
    assert on_card(config, 10)[1] is None


def test_a_run_is_refused_only_if_the_card_cannot_hold_vllms_copy_of_the_weights_too(on_card):
    vllm = ("sampling.backend=vllm", "vllm.command=true")
    assert on_card({"model_type": "llama"}, 40, *vllm)[1] is None
    assert on_card({"model_type": "llama"}, 20)[1] is None
    assert "alone take" in " ".join(on_card({"model_type": "llama"}, 20, *vllm)[1].split())


@pytest.fixture
def on_ranks(cli, monkeypatch):
    """Starts a run as rank 0 of eight cards. Gives its `learner.fsdp`, or its refusal."""

    def load(settings, *arguments):
        raise LoadsWeights(settings.learner.fsdp)

    monkeypatch.setattr("grpohub.memory.planner.PlannedModel", functools.cache(PlannedModel))
    monkeypatch.setattr("grpohub.backends.local.build.build_for_training", load)
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "llama"}))

    def run(gb, *sets, command="train"):
        cards = Hardware("cuda", "bfloat16", gb * GB, ranks=8)
        monkeypatch.setattr("grpohub.app.start_plan.find_hardware", lambda *_: cards)
        flags = [f"--set={each}" for each in sets]
        try:
            return " ".join(cli(command, "reverse-text", "--model=model", *flags).err.split())
        except LoadsWeights as started:
            return started.args[0]

    return run


def test_auto_shards_if_all_weights_train_or_if_that_helps_a_model_that_is_too_large(on_ranks):
    # The model takes 12.6 GB in bfloat16.
    on_server = "sampling.url=http://127.0.0.1:9"
    assert on_ranks(80, "lora.rank=0") is True
    assert on_ranks(24, on_server) is False
    assert on_ranks(12, on_server) is True
    assert on_ranks(12, "eval.every=0", command="sft") is True
    assert on_ranks(5, "quantization=nf4") is False
    assert on_ranks(24, "learner.fsdp=true") is True
    # The local sampler would need the whole model beside the shard.
    assert on_ranks(14) is False
    assert "grpohub plan --gpus N" in on_ranks(12)
    assert "learner.fsdp=true" in on_ranks(12, on_server, "learner.fsdp=false")
    assert "vllm.devices" in on_ranks(24, "lora.rank=0")


def test_auto_recomputes_layers_only_when_memory_is_short_and_learns_the_same(
    llama, little_memory, recomputed, caplog
):
    roomy = train(llama, steps=2)
    assert not recomputed
    assert TURNED_ON not in caplog.text
    little_memory()
    train(llama, settings={SETTING: False})
    assert not recomputed
    cramped = train(llama, steps=2)
    assert recomputed
    assert TURNED_ON in caplog.text
    assert np.allclose(learning(cramped), learning(roomy), rtol=1e-5)


@pytest.mark.parametrize(("saved", "recomputes"), [("auto", True), (False, False)])
def test_a_resumed_run_decides_anew_unless_it_saved_a_choice(
    llama, little_memory, recomputed, saved, recomputes
):
    run = train(llama, settings={} if saved == "auto" else {SETTING: saved}).path
    little_memory()
    gh.train(Letters, out=run, resume=True, steps=2)
    assert bool(recomputed) == recomputes
    config = tomllib.loads((run / "config.toml").read_text())
    assert config["learner"]["activation_checkpointing"] == saved


@pytest.mark.parametrize("from_file", [True, False])
@pytest.mark.parametrize(("reply", "recomputes"), [("ok", False), ("long reply " * 80, True)])
def test_sft_decides_by_the_length_of_its_examples(
    llama, monkeypatch, recomputed, from_file, reply, recomputes
):
    class Solved(Letters):
        max_turns = 1

        def solve(self):
            return reply

    monkeypatch.setattr("grpohub.memory.estimate.RUNTIME_ON_CPU", 0)
    monkeypatch.setattr("grpohub.memory.hardware._main_memory", lambda: 8 * 2**20)
    settings = {"eval.every": 0, "device": "cpu", "batch.prompts": 1}
    if from_file:
        messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": reply}]
        Path("data.jsonl").write_text(json.dumps({"messages": messages}))
        settings["sft.data"] = "data.jsonl"
    gh.sft(Letters if from_file else Solved, model=llama, steps=1, settings=settings)
    assert bool(recomputed) == recomputes


def test_a_model_without_layers_to_recompute_trains_without_checkpointing(
    llama, little_memory, monkeypatch, recomputed
):
    monkeypatch.setattr(layers, "GradientCheckpointingLayer", torch.nn.RNN)
    little_memory()
    assert learning(train(llama))
    assert not recomputed


def test_a_run_with_ample_memory_starts_without_a_trace(llama, monkeypatch, little_memory):
    trace = mock.Mock(wraps=planned_model.trace_saved)
    monkeypatch.setattr(planned_model, "trace_saved", trace)
    set_up = mock.Mock(wraps=planned_model.as_trainable)
    monkeypatch.setattr(planned_model, "as_trainable", set_up)
    train(llama)
    assert trace.call_count == set_up.call_count == 0
    little_memory()
    train(llama)
    assert trace.call_count == 1


def test_a_model_plugin_is_built_once(little_memory):
    Path("custom.py").write_text(
        "import tiny\n"
        "def build():\n"
        "    with open('builds', 'a') as file: file.write('x')\n"
        "    return tiny.recurrent()\n"
    )
    little_memory()
    assert learning(train("custom.py:build"))
    assert Path("builds").read_text() == "x"


def test_planning_runs_no_episode_and_changes_no_random_stream(llama, monkeypatch, caplog):
    calls = collections.Counter()

    def make_task(number):
        return gh.Task(str(number), f"{random.random()} {np.random.rand()} {torch.rand(1)}")

    class Counted(Letters):
        def tasks(self, split):
            calls["tasks"] += 1
            return gh.LazyTasks(64, make_task)

        def reset(self, **options):
            calls["reset"] += 1
            return super().reset(**options)

        def step(self, action):
            calls["step"] += 1
            return super().step(action)

    def run():
        calls.clear()
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        return learning(train(llama, Counted)), dict(calls)

    planned = run()
    assert "No memory plan" not in caplog.text
    # The fault also shows that a run goes on when its plan fails.
    monkeypatch.setattr("grpohub.app.start_plan.find_hardware", None)
    assert run() == planned
    assert "No memory plan" in caplog.text


def test_a_wrong_value_is_told_the_right_ones(cli):
    result = cli("train", "reverse-text", "--set", f"{SETTING}=sometimes")
    message = " ".join(result.err.split())
    assert f"setting '{SETTING}': it must be auto, true or false, but got 'sometimes'" in message


ON_EACH_RANK = """
import os, pathlib, sys
import grpohub as gh
from grpohub.memory import estimate
from grpohub.memory import hardware
from grpohub.model import layers
from letters import Letters

def spy(*arguments, checkpoint=layers.checkpoint, **options):
    pathlib.Path(f"recomputed-{os.environ['RANK']}").touch()
    return checkpoint(*arguments, **options)

layers.checkpoint = spy
estimate.RUNTIME_ON_CPU = 0
hardware._main_memory = lambda: int(sys.argv[2])
hardware._swap = lambda: 0
gh.train(Letters, model=sys.argv[1], steps=1, settings={"eval.every": 0, "device": "cpu"})
"""


@pytest.mark.long
def test_under_torchrun_every_rank_follows_the_decision(llama):
    Path("script.py").write_text(ON_EACH_RANK)
    refused = torchrun.finish(torchrun.start("script.py", llama, 1000), succeeds=False)
    assert "this run cannot fit in memory" in refused
    torchrun.finish(torchrun.start("script.py", llama, 2**20))
    assert sorted(path.name for path in Path().glob("recomputed-*")) == [
        "recomputed-0",
        "recomputed-1",
    ]
