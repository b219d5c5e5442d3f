"""The examples that svg and sec-search put before a task."""

import pytest

import grpohub as gh
from grpohub.chat.token_history import TokenHistory
from grpohub.runs.migrations import migrated
from grpohub.types.message_parser import parse_observation
from grpohub_sec_search.example import CLUE
from grpohub_svg.figures import COLOURS
from templates import chat_of

TEMPLATES = ["smollm2", "qwen3", "qwen3_6", "llama3_1", "mistral_medium_3_5", "gptoss", "gemma3"]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("name", "shown"), [("svg", ["navy", "maroon"]), ("sec-search", [CLUE, "Zenith", "1 curated"])]
)
def test_every_family_sees_the_example_and_then_the_task(name, shown, template):
    env = gh.make(name)
    task = env.tasks("eval")[0]
    chat = chat_of(template)
    tokens = TokenHistory(chat, getattr(env, "tool_schemas", ()))
    ids = tokens.prompt(parse_observation(task.prompt)).ids
    text = chat.codec.decode(ids)
    places = [text.index(part) for part in (*shown, task.prompt[-1]["content"])]
    assert places == sorted(places)


def test_no_svg_example_has_a_colour_that_a_task_asks_for():
    examples = gh.make("svg").tasks("train")[0].prompt[:-1]
    text = " ".join(message["content"] for message in examples)
    assert text.count("<svg") == 4
    assert not [colour for colour in COLOURS if colour in text]


def test_the_search_example_names_nothing_of_the_corpus():
    chunks = gh.make("sec-search").shared.chunks
    assert not chunks.grep("Akron|1990", True, 1)
    assert not {"17_2", "42_5"} & {chunks[row].id for row in range(len(chunks))}


@pytest.mark.parametrize("options", [{"programmatic": True}, {"level": "full"}])
def test_other_kinds_of_search_have_no_example(options):
    prompt = gh.make("sec-search", **options).tasks("eval")[0].prompt
    assert [message["role"] for message in prompt] == ["system", "user"]


def test_a_run_from_before_the_examples_keeps_its_prompts():
    def first_prompt(name):
        options = migrated({"environment": name, "env": {}})["env"]
        return gh.make(name, **options).tasks("eval")[0].prompt

    assert first_prompt("svg") == (
        'A teal circle in SVG is <svg viewBox="0 0 100 100"><circle cx="50" cy="50" r="40" '
        'fill="teal"/></svg>\nDraw a red circle. Write only the SVG.'
    )
    assert [message["role"] for message in first_prompt("sec-search")] == ["system", "user"]
