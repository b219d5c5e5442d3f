"""Outside grpohub, an export prompts and stops as its run did."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import tiny
from grpohub.chat.template_preamble import add_preamble, remove_preamble
from grpohub.types.message_parser import parse_observation
from grpohub.types.messages import to_dicts, with_system

QUICK = {"eval.every": 0, "batch.prompts": 1, "batch.group_size": 2}
MOODY = "{% if mood %}[{{ mood }}]{% endif %}" + tiny.CHATML
USER = {"role": "user", "content": "hello"}
AWKWARD = '{{ 7 * 7 }} %} #} "it\'s" \\n\r\n\U0001f993 é'


def render(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **variables
    )


def as_trained_with(system, messages):
    return to_dicts(with_system(system, parse_observation(messages)))


@pytest.fixture
def export(train, cli):
    def run(settings, **arguments):
        result = train(steps=1, settings=QUICK | settings, **arguments)
        done = cli("export", result.path, "--out=exported")
        assert done.code == 0, done.err
        return transformers.AutoTokenizer.from_pretrained("exported")

    return run


@pytest.mark.parametrize("own", [[], [{"role": "system", "content": "Be brief."}]])
def test_the_template_adds_any_system_prompt_as_training_does_and_only_once(own):
    tokenizer = tiny.tokenizer()
    as_trained = as_trained_with(AWKWARD, [*own, USER])
    expected = render(tokenizer, as_trained)
    add_preamble(tokenizer, AWKWARD, {})
    assert render(tokenizer, [*own, USER]) == render(tokenizer, as_trained) == expected
    remove_preamble(tokenizer)
    assert tokenizer.chat_template == tiny.CHATML


@pytest.mark.parametrize("own", [[], [{"role": "system", "content": "Be brief."}]])
def test_content_that_is_a_list_of_parts_gets_the_system_prompt_as_a_part(own):
    def in_parts(messages):
        return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]

    tokenizer = tiny.tokenizer(tiny.CHATML.replace("m.content", "m.content[0].text"))
    expected = render(tokenizer, in_parts(as_trained_with("Rhyme.", [*own, USER])))
    add_preamble(tokenizer, "Rhyme.", {})
    assert render(tokenizer, in_parts([*own, USER])) == expected


def test_a_system_message_that_starts_with_a_picture_keeps_it():
    tokenizer = tiny.tokenizer("{% for p in messages[0].content %}{{ p.text or '@' }}{% endfor %}")
    add_preamble(tokenizer, "Rhyme.", {}, reads_strings=True)
    own = {"role": "system", "content": [{"type": "image"}, {"type": "text", "text": "See."}]}
    assert render(tokenizer, [own, USER]) == "Rhyme.\n\n@See."


@pytest.mark.parametrize("value", [False, 0.5, AWKWARD, ["a", {"b": {"c": True}}]])
def test_a_template_variable_becomes_a_default_that_a_caller_can_replace(value):
    tokenizer = tiny.tokenizer({"default": "{{ mood }}", "tool_use": "{{ mood }}!"})
    add_preamble(tokenizer, None, {"mood": value, "not a name": 1})
    assert render(tokenizer, [USER]) == str(value)
    assert render(tokenizer, [USER], tools=[{"name": "f"}]) == f"{value}!"
    assert render(tokenizer, [USER], mood="calm") == "calm"


def test_a_base_model_that_was_taught_a_template_exports_its_prompt_and_end_of_turn(export):
    tiny.save_model("llama", Path("base"), eos_token_id=tiny.END_OF_TEXT)
    base_tokenizer = tiny.tokenizer(template=None)
    base_tokenizer.eos_token = "<|endoftext|>"
    Path("base/chat_template.jinja").unlink()
    base_tokenizer.save_pretrained("base")
    Path("moody.jinja").write_text(MOODY)
    settings = {
        "chat.template": "moody.jinja",
        "chat.system": "Rhyme.",
        "chat.template_kwargs.mood": "glad",
    }
    tokenizer = export(settings, model="base")
    assert render(tokenizer, [USER]) == (
        "[glad]<|im_start|>system\nRhyme.<|im_end|>\n"
        "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("exported")
    assert tokenizer.eos_token_id == model.config.eos_token_id == tiny.END
    for end in (tiny.END, tiny.END_OF_TEXT):
        ids = model.generate(torch.tensor([[9]]), max_new_tokens=3, sequence_bias={(end,): 99.0})
        assert ids.tolist() == [[9, end]]


def test_stop_strings_and_an_end_of_turn_that_is_no_token_end_generation(export):
    Path("borrowed.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<eot>"))
    tokenizer = export({"chat.template": "borrowed.jinja", "sampling.stop": "zz"})
    model = transformers.AutoModelForCausalLM.from_pretrained("exported")
    assert model.generation_config.stop_strings == ["<eot>", "zz"]
    (z,) = tokenizer.encode("z")
    options = {"max_new_tokens": 5, "sequence_bias": {(z,): 99.0}, "tokenizer": tokenizer}
    assert model.generate(torch.tensor([[9]]), **options).tolist() == [[9, z, z]]


def test_a_mix_with_two_system_prompts_records_both_and_adds_neither(export):
    settings = {"sampling.max_tokens": 2}
    for label in "ab":
        settings |= {f"envs.{label}.name": "reverse-text", f"envs.{label}.chat.system": label * 9}
    assert export(settings | {"batch.prompts": 2}, env=None).chat_template == tiny.CHATML
    envs = json.loads(Path("exported/grpohub.json").read_text())["envs"]
    assert {label: env["system"] for label, env in envs.items()} == {"a": "a" * 9, "b": "b" * 9}
    assert "different system prompts" in Path("exported/README.md").read_text()


def test_a_plugins_model_is_exported_with_the_runs_template(export, llama):
    shutil.copytree(llama, "weights")
    Path("plugin.py").write_text(
        "import tiny, transformers\n"
        "def build():\n"
        "    return transformers.AutoModelForCausalLM.from_pretrained('weights'), tiny.tokenizer()"
    )
    Path("moody.jinja").write_text(MOODY)
    assert export({"chat.template": "moody.jinja"}, model="plugin.py:build").chat_template == MOODY
