"""`grpohub plan`, and the same advice in an out-of-memory error."""

import functools
import json
import re
import shlex
from pathlib import Path

import peft
import pytest
import safetensors.torch
import transformers

import grpohub as gh
import tiny
from grpohub.memory.planned_model import PlannedModel
from letters import Letters

GB = 2**30
LLAMA_3_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
WIDE = LLAMA_3_70B | {"num_hidden_layers": 4}
"""It takes about 10 GB in bfloat16, and builds quickly."""


def config_only(config, name="model"):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    return name


def sets(*settings):
    return [argument for setting in settings for argument in ("--set", setting)]


def saved_bytes(file):
    return sum(tensor.nbytes for tensor in safetensors.torch.load_file(file).values())


@pytest.fixture
def plan(cli, monkeypatch):
    # A test asks about one model several times, so one set of traces serves all its plans.
    monkeypatch.setattr("grpohub.memory.planner.PlannedModel", functools.cache(PlannedModel))

    def run(model, *arguments, env="reverse-text"):
        result = cli("plan", env, "--model", model, *arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


def test_a_70b_config_is_planned_for_a_card_from_a_folder_without_weights(plan):
    found = plan(config_only(LLAMA_3_70B), "--gpu-gb", 80)
    assert found["parts"]["frozen_weights"] * GB == 2 * 70_553_706_496  # the published count
    assert found["total_gb"] == pytest.approx(sum(found["parts"].values()))
    assert not found["fits"]
    assert found["fits_with"] == {"quantization": "nf4"}


@pytest.mark.parametrize("rank", [16, 0])
def test_the_advice_saves_what_it_says_when_it_is_followed(cli, plan, rank):
    model = config_only(WIDE)
    asked = ["--gpu-gb", 14, *sets("sampling.max_tokens=1024", f"lora.rank={rank}")]
    found = plan(model, *asked)
    assert not found["fits"]
    for change in found["changes"][:2]:
        changed = plan(model, *asked, *sets(f"{change['setting']}={change['value']}"))
        assert found["total_gb"] - changed["total_gb"] == pytest.approx(change["saves_gb"])
    shown = cli("plan", "reverse-text", "--model", model, *asked).out
    flags = re.search(r"It fits, in [\d.]+ GB, with: (.*)", shown)[1]
    assert plan(model, *asked, *shlex.split(flags))["fits"]


def test_nf4_is_advised_under_vllm_only_together_with_the_local_sampler(plan):
    found = plan(config_only(WIDE), "--gpu-gb", 9, *sets("sampling.backend=vllm"))
    assert "quantization" not in [change["setting"] for change in found["changes"]]
    assert found["fits_with"] == {"sampling.backend": "local", "quantization": "nf4"}


def test_a_card_that_nothing_fits_is_told_so(cli):
    shown = cli("plan", "reverse-text", "--model", config_only(WIDE), "--gpu-gb", 2).out
    assert "No change of these settings makes it fit" in shown


def test_a_run_is_planned_with_its_own_adapter(plan, llama):
    settings = {"lora.rank": 3, "lora.targets": ["v_proj"], "eval.every": 0, "device": "cpu"}
    run = gh.train(Letters, model=llama, steps=1, settings=settings, quiet=True)
    found = plan(run.path, *sets("device=cpu"))
    expected = saved_bytes(run.checkpoint / "adapter_model.safetensors")
    assert found["parts"]["trainable_weights"] * GB == expected
    assert (found["device"], found["precision"], found["fits"]) == ("cpu", "float32", True)


def test_an_adapter_of_pefts_is_counted_with_all_that_it_trains(plan, llama):
    config = peft.LoraConfig(
        r=2,
        target_modules=r".*\.[qk]_proj",
        rank_pattern={"k_proj": 5},
        modules_to_save=["lm_head"],
    )
    adapter = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), config)
    adapter.save_pretrained("adapter")
    trainable = adapter.get_nb_trainable_parameters()[0]
    assert plan("adapter")["parts"]["trainable_weights"] * GB == 4 * trainable


def test_a_model_plugin_is_traced_too(plan):
    Path("custom.py").write_text("import tiny\ndef build():\n    return tiny.recurrent()\n")
    found = plan("custom.py:build", *sets("lora.rank=0", "sampling.max_tokens=4"))
    assert found["parts"]["trainable_weights"] * GB == 4 * tiny.recurrent()[0].num_parameters()
    assert "upper bounds" not in " ".join(found["notes"])


def test_the_teacher_the_judge_and_the_kl_reference_are_counted(plan, llama, folder_of):
    other = folder_of("qwen3")
    size = saved_bytes(other / "model.safetensors")
    asked = ["--reward", "judge", *sets(f"teacher.model={other}", "kl.weight=0.1", "device=cpu")]
    asked += sets(f"rewards.judge.model={other}", "rewards.judge.question=Good?")
    parts = plan(llama, *asked)["parts"]
    assert parts["teacher"] * GB == parts["judge"] * GB == size
    assert parts["kl_reference"] == parts["trainable_weights"]
    assert plan(llama, *asked, *sets("rollout.workers=3"))["parts"]["judge"] * GB == 3 * size
    on_gpu = ["--gpu-gb", 8, *sets("rollout.workers=3", "rewards.judge.device=cuda")]
    assert plan(llama, *asked, *on_gpu)["parts"]["judge"] * GB == 3 * (size / 2 + GB)
    on_card = plan(llama, *asked, "--gpu-gb", 8, *sets("rewards.judge.url=http://127.0.0.1:9/v1"))
    assert on_card["parts"]["teacher"] * GB == size / 2
    assert on_card["parts"]["judge"] == on_card["parts"]["kl_reference"] == 0
    assert on_card["main_memory"]["kl_reference"] > 0


def test_vllm_must_start_within_its_share_of_the_card(plan):
    model = config_only(WIDE)
    vllm = sets("sampling.backend=vllm")
    assert plan(model, "--gpu-gb", 80, *vllm)["parts"]["vllm"] == pytest.approx(0.3 * 80)
    assert plan(model, "--gpu-gb", 32, *vllm)["fits"]
    small_share = sets("vllm.args=--gpu-memory-utilization=0.3")
    cramped = plan(model, "--gpu-gb", 32, *vllm, *small_share)
    assert cramped["total_gb"] < 32
    assert not cramped["fits"]
    larger_share = sets(f"vllm.args={json.dumps(cramped['fits_with']['vllm.args'])}")
    assert plan(model, "--gpu-gb", 32, *vllm, *larger_share)["fits"]
    apart = plan(model, "--gpu-gb", 32, *vllm, *sets("vllm.devices=[1]"))
    assert (apart["fits"], apart["parts"]["vllm"]) == (True, 0)


def test_prompts_and_observations_are_measured_from_the_environment(plan, llama):
    Path("long.py").write_text(
        "import grpohub as gh\n"
        "class Long(gh.Env):\n"
        "    max_turns = 3\n"
        "    def tasks(self, split): return [gh.Task('a', 'x' * 400)]\n"
        "    def step(self, action): return 'y' * 150, 0.0, False, False, {}\n"
    )
    found = plan(llama, *sets("sampling.max_tokens=10"), env="long.py:Long")
    prompt, episode = map(int, re.findall(r"of (\d+)", found["notes"][0])[:2])
    messages = [{"role": "user", "content": "x" * 400}]
    ids = tiny.tokenizer().apply_chat_template(messages, return_dict=False)
    assert prompt == pytest.approx(len(ids), rel=0.1)
    assert episode - prompt == pytest.approx(3 * 10 + 2 * 150, rel=0.1)


def test_an_environment_that_ends_at_once_is_not_counted_with_the_default_turns(plan, llama):
    Path("once.py").write_text(
        "import grpohub as gh\n"
        "class Once(gh.Env):\n"
        "    def tasks(self, split): return [gh.Task('a', 'hello')]\n"
        "    def step(self, action): return '', 0.0, True, False, {}\n"
    )

    def total(*settings):
        return plan(llama, *sets(*settings), env="once.py:Once")["total_gb"]

    assert total() == total("rollout.max_turns=1") < total("rollout.max_turns=3")


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (WIDE, ["--gpu-gb", 0], "--gpu-gb is 0"),
        (WIDE, ["--gpu-gb", "nan"], "--gpu-gb is nan"),
        (WIDE, sets("lora.targets=qproj"), "the model has no 'qproj'"),
        (WIDE, sets("lora.targets=['q_proj', 'vproj']"), "the model has no 'vproj'"),
        (WIDE, sets("lora.rank=0", "quantization=nf4"), "lora.rank"),
        ({"model_type": "unheard-of"}, [], "the config of model"),
        ({"model_type": "vit"}, [], "A plan takes a causal language model"),
    ],
)
def test_a_mistake_is_named(cli, config, arguments, message):
    result = cli("plan", "reverse-text", "--model", config_only(config), *arguments)
    assert result.code == 2
    assert message in result.err


def run_out_of_memory(llama):
    Path("greedy.py").write_text("def greedy(batch):\n    batch.mask.new_empty(2**55)\n")
    settings = {"algorithm.loss": "greedy.py:greedy", "eval.every": 0, "device": "cpu"}
    with pytest.raises(gh.RunError, match="out of memory while learning") as error:
        gh.train(Letters, model=llama, settings=settings, quiet=True)
    return str(error.value)


def test_an_out_of_memory_error_gives_the_plans_advice(llama, monkeypatch):
    # The tiny model is then all that counts, on a machine that is too small for it.
    monkeypatch.setattr("grpohub.memory.estimate.RUNTIME_ON_CPU", 0)
    monkeypatch.setattr("grpohub.memory.hardware._main_memory", lambda: 2 * 2**20)
    message = run_out_of_memory(llama)
    assert re.search(r"GB +--set learner\.token_budget=\d+", message)
    assert "`grpohub plan` estimates" in message


def test_a_plan_that_fails_does_not_hide_the_out_of_memory_error(llama, monkeypatch):
    monkeypatch.setattr("grpohub.memory.planned_model.build_meta_model", None)
    assert "grpohub plan" not in run_out_of_memory(llama)
