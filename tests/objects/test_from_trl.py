"""docs/from-trl.md: its scripts train, and its table agrees with TRL and the settings."""

import dataclasses
import inspect
import json
import re
import runpy
import shutil
import tomllib
from pathlib import Path

import datasets
import pytest
import transformers

import grpohub as gh
import tiny
from configs import spec_of
from grpohub.config.dicts import flatten
from grpohub.config.trl_names import SETTINGS, WITHOUT_SETTING

PAGE = (Path(__file__).parents[2] / "docs/from-trl.md").read_text(encoding="utf-8")
GSM8K, PORTED = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
CELLS = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in PAGE.splitlines()]
TABLE = [row[:4] for row in CELLS if len(row) == 5][2:]


def test_the_gsm8k_script_has_15_lines_and_trains_as_it_is_written(llama, monkeypatch):
    # Folders with the names of the hub's dataset and model take their place.
    shutil.copytree(llama, "HuggingFaceTB/SmolLM2-135M-Instruct")
    Path("openai/gsm8k").mkdir(parents=True)
    Path("openai/gsm8k/README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files: train.jsonl\n---\n"
    )
    rows = [{"question": f"What is {n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(5)]
    Path("openai/gsm8k/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    Path("script.py").write_text(GSM8K)
    script = runpy.run_path("script.py", run_name="__main__")
    assert len(GSM8K.splitlines()) <= 15
    (_, step) = script["result"].metrics
    assert step["grad_norm"] > 0
    assert script["result"].after.rewards.keys() == {"correct", "finished"}
    task = gh.Task("1", "?", "So 5 * 240.\n#### 1,200")
    replies = ["She has $1,200.", "1200 or 1201", "No idea."]
    assert [script["correct"](gh.Episode(task, [], reply)) for reply in replies] == [1, 0, 0]


@pytest.mark.long
def test_the_ported_script_trains_with_trls_reward_functions(llama):
    objects = {
        "gh": gh,
        "model": transformers.AutoModelForCausalLM.from_pretrained(llama),
        "tokenizer": tiny.tokenizer(),
        "dataset": datasets.Dataset.from_dict({"prompt": list("abcd"), "answer": list("ABCD")}),
        "accuracy": lambda completions, answer, **kwargs: [
            float(right in said) for said, right in zip(completions, answer, strict=True)
        ],
        "style": lambda completions, **kwargs: [len(said) / 100 for said in completions],
    }
    exec(PORTED, objects)
    rewards = tomllib.loads(Path("run/config.toml").read_text())["rewards"]
    assert [table["weight"] for table in rewards.values()] == [1, 0.5]
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["reward/unscored"]) == (2, 0)
    assert last["grad_norm"] > 0


def as_cell(value):
    return "" if value in (None, {}, []) else json.dumps(value).strip('"')


def test_the_table_has_trls_names_and_defaults_and_every_hint():
    import peft
    import trl

    defaults = {field.name: field.default for field in dataclasses.fields(trl.GRPOConfig)}
    assert {row[0]: row[1] for row in TABLE} == {
        name: as_cell(defaults[name]) for name in SETTINGS if name in defaults
    }
    assert all(f"`{name}`" in PAGE for name in WITHOUT_SETTING if name in defaults)
    others = {*inspect.signature(trl.GRPOTrainer).parameters, *vars(peft.LoraConfig())}
    earlier_names = {"max_prompt_length", "warmup_ratio", "lora_r"}
    assert {*SETTINGS, *WITHOUT_SETTING} - defaults.keys() - others <= earlier_names


def test_the_table_and_the_hints_name_real_settings_with_their_defaults():
    settings = spec_of("dataset", settings={"env.rows": [{"prompt": "a"}]}).settings
    real = flatten(settings.model_dump(exclude={"env"}))
    real |= {"chat.template_kwargs": settings.chat.template_kwargs, "trackers": settings.trackers}
    real["rewards.LABEL.weight"] = real["rewards.exact-match.weight"]
    real["rollout.max_turns"] = None  # It is the environment's own.
    for name, parameter in inspect.signature(gh.get_loss("ppo")).parameters.items():
        real[f"losses.ppo.{name}"] = parameter.default
    assert set(SETTINGS.values()) <= real.keys()
    for name, _, setting, default in TABLE:
        assert (SETTINGS[name], as_cell(real[setting])) == (setting, default)


def test_each_of_trls_names_gets_its_hint():
    for name, hint in (SETTINGS | WITHOUT_SETTING).items():
        with pytest.raises(gh.UsageError, match=f"{name}.*{re.escape(hint)}"):
            gh.train("reverse-text", settings={name: 1})


def test_the_hint_comes_from_keywords_flags_files_and_tables(cli):
    with pytest.raises(gh.UsageError, match=r"(?s)kl\.weight.*optimizer\.lr.*settings=\{"):
        gh.train("reverse-text", beta=0.1, learning_rate=1e-5)
    with pytest.raises(TypeError, match="colour"):
        gh.train("reverse-text", colour="red")
    Path("trl.toml").write_text("num_generations = 4\n[optimizer]\nlearning_rate = 1e-5\n")
    refused = cli("train", "reverse-text", "--config", "trl.toml", "--set", "beta=0.04")
    assert refused.code == 2
    for setting in ("batch.group_size", "optimizer.lr", "kl.weight"):
        assert f"did you mean '{setting}'?" in refused.err


@pytest.mark.parametrize("argument", ["config", "settings"])
def test_a_config_object_points_to_the_page(argument):
    with pytest.raises(gh.UsageError, match=r"from-trl\.md"):
        gh.train("reverse-text", **{argument: transformers.GenerationConfig()})
