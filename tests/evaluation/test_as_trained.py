"""A run or an export that is named as a model brings the chat settings of its training."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

import grpohub as gh
import tiny
from configs import config_of
from grpohub.runs.trained_chat import as_trained, read_trained_chat
from grpohub.tools.export import export
from letters import Letters

MOODY = "{% if mood %}[{{ mood }}]{% endif %}" + tiny.CHATML
CHAT = {"chat.system": "Rhyme.", "chat.template_kwargs.mood": "glad", "sampling.stop": ["zz"]}
SMALL = {"eval.tasks": 1, "eval.every": 0, "batch.prompts": 1, "batch.group_size": 2}
START = "[glad]<|im_start|>system\nRhyme.<|im_end|>\n<|im_start|>user\n"


class Instructed(Letters):
    defaults = {"chat.system": "Count.", "sampling.stop": "\n"}


@pytest.fixture(scope="module")
def trained(folder_of, tmp_path_factory):
    """A folder with a run and its export. The file of the run's template is gone."""
    folder = tmp_path_factory.mktemp("trained")
    template = folder / "moody.jinja"
    template.write_text(MOODY)
    settings = SMALL | CHAT | {"chat.template": str(template), "device": "cpu"}
    model = folder_of("llama")
    gh.train(Letters, model=model, steps=1, out=folder / "run", settings=settings, quiet=True)
    template.unlink()
    export(folder / "run", folder / "export")
    return folder


@pytest.fixture
def prompts(monkeypatch):
    """The text and the stop strings of each request that reaches the sampler."""
    from grpohub.backends.local.sampling.local import LocalSampler

    seen = []
    submit = LocalSampler.submit
    tokenizer = tiny.tokenizer()

    def spy(self, requests):
        for request in requests:
            stop = request.stop_strings and list(request.stop_strings.texts)
            seen.append((tokenizer.decode(request.prompt.ids), stop))
        return submit(self, requests)

    monkeypatch.setattr(LocalSampler, "submit", spy)
    return seen


def all_as_trained(prompts):
    return prompts and all(text.startswith(START) and stop == ["zz"] for text, stop in prompts)


def settings_with(model, env=Letters, settings=()):
    mix = config_of(env, settings=dict(settings))
    return as_trained(mix, str(model.resolve())).settings


@pytest.mark.parametrize("model", ["run", "export"])
def test_an_evaluation_has_the_prompts_and_stop_strings_of_the_training(model, trained, prompts):
    gh.evaluate(Letters, model=trained / model, settings=SMALL)
    assert all_as_trained(prompts)


@pytest.mark.parametrize("model", ["run", "export"])
def test_what_the_user_gives_replaces_them(model, trained, prompts):
    given = {"chat.system": "", "chat.template_kwargs.mood": "sad", "sampling.stop": []}
    gh.evaluate(Letters, model=trained / model, settings=SMALL | given)
    assert prompts[0][0].startswith("[sad]<|im_start|>user\n")
    assert not prompts[0][1]


def test_a_run_that_starts_from_it_saves_them_as_its_own(trained, prompts):
    result = gh.train(Letters, model=trained / "export", steps=1, settings=SMALL, quiet=True)
    assert all_as_trained(prompts)
    saved = tomllib.loads((result.path / "config.toml").read_text())
    assert saved["chat"] == {"system": "Rhyme.", "template_kwargs": {"mood": "glad"}}


def test_a_model_without_settings_is_compared_on_the_runs_prompts(trained, prompts, cli, llama):
    import letters

    models = ["--model", llama, "--model", trained / "run"]
    result = cli("compare", f"{letters.__file__}:Letters", *models, "--set=eval.tasks=1")
    assert result.code == 0, result.err
    assert len(prompts) == 4
    assert all("system\nRhyme." in text and stop == ["zz"] for text, stop in prompts)


def test_another_environment_keeps_its_own_system_prompt_and_stop_strings(trained):
    class Plain(Letters):
        pass

    plain, instructed = (settings_with(trained / "export", env) for env in (Plain, Instructed))
    assert (plain.chat.system, plain.sampling.stop) == ("Rhyme.", [])
    assert (instructed.chat.system, instructed.sampling.stop) == ("Count.", ["\n"])
    assert plain.chat.template_kwargs == instructed.chat.template_kwargs == {"mood": "glad"}


def test_a_checkpoint_has_the_settings_from_before_a_later_change(trained):
    run = shutil.copytree(trained / "run", Path("run"))
    change = {"chat.system": {"old": "Whisper.", "new": "Rhyme."}}
    line = json.dumps({"step": 1, "settings": change, "alters_score": True})
    (run / "changes.jsonl").write_text(line + "\n")
    assert settings_with(run / "checkpoints/step-000001").chat.system == "Whisper."


def test_a_runs_renderer_gives_way_to_a_template_that_the_user_gives():
    Path("grpohub.json").write_text(json.dumps({"envs": {}, "renderer": "qwen3"}))
    assert settings_with(Path()).chat.renderer == "qwen3"
    assert settings_with(Path(), settings={"chat.template": "plain"}).chat.renderer is None


def test_a_damaged_record_is_named():
    Path("grpohub.json").write_text('{"envs": {"a": {"name": "a", "stop": 3}}}')
    with pytest.raises(gh.UsageError, match=r"grpohub\.json is damaged: envs\.a\.stop"):
        settings_with(Path())


def test_a_system_prompt_that_was_not_saved_is_named(caplog):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/dataset-2ffd439/run", "run")
    checkpoint = Path("run/checkpoints/step-000001").resolve()
    read_trained_chat(checkpoint)
    assert not caplog.text
    about = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(about | {"unsaved": ["envs.quiz.chat.system"]}))
    read_trained_chat(checkpoint)
    assert "did not save its envs.quiz.chat.system" in caplog.text
