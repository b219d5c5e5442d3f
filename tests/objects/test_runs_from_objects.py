"""What a run that is made from Python objects saves and logs, and how it resumes."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import safetensors.torch
import torch
import transformers

import grpohub as gh
import torchrun
from letters import Letters

SMALL = {"batch.prompts": 2, "batch.group_size": 4, "sampling.max_tokens": 4, "eval.every": 0}


def rows(word="private"):
    table = [{"prompt": f"{word} {n}", "answer": "a"} for n in range(6)]
    return datasets.DatasetDict(train=datasets.Dataset.from_list(table))


def length(episode, table={1: "a large table"}):  # noqa: B006
    return len(episode.reply) + len(table[1])


def train(llama, out, env=None, **arguments):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    arguments = {"steps": 1, "quiet": True, "rewards": [length, lambda episode: 0], **arguments}
    return gh.train(env or rows(), model=model, out=out, settings=SMALL, **arguments)


@pytest.fixture(scope="module")
def first_step(folder_of, tmp_path_factory):
    return train(folder_of("llama"), tmp_path_factory.mktemp("runs") / "run").path


@pytest.fixture
def run(first_step):
    return Path(shutil.copytree(first_step, "run"))


def test_the_config_names_the_objects_and_holds_none_of_their_data(run):
    config = (run / "config.toml").read_text()
    assert 'rows = "<Python object: 6 rows' in config
    assert "private" not in config and "large table" not in config
    needed = json.loads((run / "run.json").read_text())["objects"]
    assert needed == ["env.rows", "rewards.length.name", "rewards.lambda.name"]


def test_a_resume_with_the_same_objects_ends_as_an_unbroken_run_and_logs_its_needs(
    run, llama, caplog
):
    with caplog.at_level(logging.INFO, "grpohub"):
        resumed = train(llama, run, steps=2, resume=True)
    assert (
        "resume=True) in Python, with the same objects for env.rows, rewards.length" in caplog.text
    )
    unbroken = train(llama, "unbroken", steps=2)
    files = [result.checkpoint / "adapter_model.safetensors" for result in (resumed, unbroken)]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert resumed.metrics[-1]["grad_norm"] > 0


def test_a_resume_without_the_objects_says_what_it_needs(run, llama, cli):
    refused = cli("train", "--resume", "--out", run)
    assert refused.code == 2
    assert "gh.train(..., out='run', resume=True)" in refused.err
    assert "env.rows, rewards.length, rewards.lambda" in refused.err
    with pytest.raises(gh.UsageError, match="made from Python objects"):
        train(llama, run, resume=True, rewards=())


def test_a_mix_resumes_with_the_reward_functions_that_its_environments_share(llama):
    mix = {"envs.a.name": "reverse-text", "envs.b.name": "dataset", "envs.b.env.rows": rows()}
    arguments = {"model": llama, "settings": SMALL | mix, "out": "run", "quiet": True}
    gh.train(rewards=[length], steps=1, **arguments)
    with pytest.raises(gh.UsageError, match=r"same objects for envs\.a\.rewards\.length"):
        gh.train(steps=2, resume=True, **arguments)
    result = gh.train(rewards={length: 2}, steps=2, resume=True, **arguments)
    last = result.metrics[-1]
    assert (last["step"], last["reward/mean"]) == (2, pytest.approx(2 * last["rewards/length"]))


def test_a_resume_with_other_rows_is_refused(run, llama):
    with pytest.raises(gh.UsageError, match=r"env\.rows"):
        train(llama, run, rows("other"), steps=2, resume=True)


def test_the_config_never_takes_a_bundled_reward_for_a_function_of_its_name(run, cli):
    refused = cli("eval", "--solve", "--config", run / "config.toml")
    assert refused.code == 2 and "Python objects (env.rows, rewards.length" in refused.err


def test_compare_does_not_advise_a_config_that_it_would_refuse(run, llama, cli):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows()["train"]))
    flags = ["--set=env.path=rows.jsonl", "--set=sampling.max_tokens=1"]
    compared = cli("compare", "dataset", *flags, "--model", llama, "--model", run)
    assert compared.code == 0
    assert "--reward FILE.py:FUNCTION" in compared.err and "--config" not in compared.err


def test_a_stopped_run_of_a_notebooks_environment_says_how_to_resume(llama, cli, caplog):
    class InNotebook(Letters):
        pass

    def interrupt(metrics):
        raise KeyboardInterrupt

    arguments = {"model": llama, "steps": 2, "out": "run", "settings": SMALL, "quiet": True}
    with pytest.raises(KeyboardInterrupt):
        gh.train(InNotebook, callbacks=[interrupt], **arguments)
    advice = "resume=True) in Python, with the same objects for environment"
    assert advice in caplog.text
    assert advice in cli("train", "--resume", "--out", "run").err
    assert gh.train(InNotebook, resume=True, **arguments).metrics[-1]["step"] == 2


def test_outside_a_terminal_the_log_has_no_escape_codes(llama, capfd, monkeypatch):
    # transformers reports a weight that the model lacks in bold, and `datasets` draws bars.
    shutil.copytree(llama, "model")
    tensors = safetensors.torch.load_file("model/model.safetensors")
    safetensors.torch.save_file(tensors | {"extra": torch.ones(1)}, "model/model.safetensors")
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(f'{{"prompt": "{n}"}}\n' for n in range(4)))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    # As in a script, nothing but grpohub and transformers handles the log.
    logging.getLogger("grpohub").handlers = []
    logging.getLogger("grpohub").propagate = False
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [logging.StreamHandler()])

    def colourful(episode):
        raise ValueError("\x1b[31mred")

    capfd.readouterr()
    arguments = {
        "model": "model",
        "rewards": [gh.Reward(colourful, on_failure=0)],
        "settings": {"env.path": "data", **SMALL},
    }
    gh.train("dataset", steps=1, out="run\x1b[1m", **arguments)
    log = "".join(capfd.readouterr())
    assert "LOAD REPORT" in log and r"\x1b[31mred" in log and "step 1/1" in log
    assert "\x1b" not in log and "\r" not in log
    assert not datasets.are_progress_bars_disabled()


@pytest.mark.long
def test_a_script_with_objects_trains_on_two_ranks_as_on_one(llama):
    Path("script.py").write_text(
        "import sys, transformers, grpohub as gh\n"
        f"model = transformers.AutoModelForCausalLM.from_pretrained({llama!r})\n"
        "model.model.norm.weight.data *= 2\n"
        "rows = [{'prompt': str(n)} for n in range(6)]\n"
        "rewards = [lambda episode: len(episode.reply)]\n"
        f"settings = {SMALL | {'device': 'cpu'}!r}\n"
        "out = sys.argv[1]\n"
        "gh.train(rows, model=model, rewards=rewards, settings=settings, steps=1, out=out)\n"
    )
    torchrun.finish(torchrun.start("script.py", "two"))
    subprocess.run([sys.executable, "script.py", "one"], check=True, timeout=300)
    two, one = (json.loads(Path(run, "metrics.jsonl").read_text()) for run in ("two", "one"))
    assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-4)
    assert one["grad_norm"] > 0
