import asyncio
import json

import pydantic
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import grpohub as gh
from calculator import Calculator
from grpohub.types.tool_calls import Call, read_calls

TASK = gh.Task("1", "Add 1 and 2.", 3)
call = gh.ToolEnv.write_call
RIGHT = call("submit", answer=3)


def run_replies(*replies, **attributes):
    return gh.play(type("Variant", (Calculator,), attributes)(), TASK, replies)


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.mark.filterwarnings("ignore:.*(spec|space)")
def test_it_keeps_gymnasiums_contract():
    check_env(Calculator())


def test_schemas_come_from_hints_and_docstrings():
    add, submit = (tool["function"] for tool in Calculator().tool_schemas)
    assert (add["name"], add["description"], submit["name"]) == (
        "add",
        "Add whole numbers.",
        "submit",
    )
    assert add["parameters"]["required"] == ["numbers"]
    assert add["parameters"]["properties"] == {
        "numbers": {"type": "array", "items": {"type": "integer"}, "description": "What to add."},
        "note": {"type": "string", "default": ""},
        "base": {"type": "integer", "enum": [2, 10], "default": 10},
    }


def test_several_calls_run_in_order_until_one_ends_the_episode():
    episode = run_replies(
        f"First {call('add', numbers=[1, '2'])} then {RIGHT}{call('add', numbers=[])}"
    )
    assert (episode.stop, episode.reward) == ("terminated", 1)
    assert results(episode) == ['{"sum":3,"note":""}', "Done."]
    assistant, first, second = episode.messages[1:]
    assert [c["id"] for c in assistant["tool_calls"][:2]] == [
        first["tool_call_id"],
        second["tool_call_id"],
    ]
    assert json.loads(assistant["tool_calls"][1]["function"]["arguments"]) == {"answer": 3}


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (call("add", numbers=[]), "give a number"),
        (call("add", numbers=["x"]), "numbers.0"),
        (call("add"), "numbers: Field required"),
        (call("add", numbers=[1], extra=1), "extra"),
        (call("ad", numbers=[1]), "did you mean 'add'"),
        (call("reset"), "no tool 'reset'"),
        (call("add", numbers=[1], note="x" * 10**6), "over 20,000 characters"),
        ('<tool_call>{"name": "add"', "no closing"),
        ("<tool_call>add(1, 2)</tool_call>", "not valid JSON"),
        ('<tool_call>{"name": "submit", "answer": 3}</tool_call>', '"arguments"'),
        ('<tool_call>{"name": "\\ud800"}</tool_call>', "not valid JSON"),
        ('<tool_call>{"name": "add", "arguments": {"a": [-1e999]}}</tool_call>', "too large"),
        (f"<tool_call>{'[' * 5000}</tool_call>", "not valid JSON"),
    ],
    ids=range(13),
)
def test_a_bad_call_goes_back_to_the_model_and_is_counted(reply, complaint):
    episode = run_replies(reply, RIGHT)
    assert results(episode)[0].startswith("Error: ") and complaint in results(episode)[0]
    assert (episode.reward, episode.metrics) == (1, {"tool_calls": 2, "tool_errors": 1})


@given(st.text(st.characters(codec="utf-8")) | st.just("</tool_call><tool_call>"))
def test_any_text_survives_as_an_argument(text):
    assert read_calls(call("add", note=text)) == [Call("add", {"note": text})]


def test_any_other_exception_is_the_environments_failure():
    episode = run_replies(RIGHT, submit=lambda self, answer: 1 / 0)
    assert (episode.stop, episode.reward) == ("error", None)


def test_limits_on_calls_and_on_result_size():
    add = call("add", numbers=[1], note="x" * 100)
    episode = run_replies(
        add * 50, add * 2, RIGHT, max_calls_per_turn=2, max_calls=3, max_result_chars=60
    )
    assert (episode.stop, episode.metrics) == ("truncated", {"tool_calls": 3, "tool_errors": 2})
    assert ["characters cut" in text for text in results(episode)] == [1, 1, 0, 1, 0]


def test_a_reply_without_a_call_ends_the_episode_unless_on_reply_answers():
    assert (run_replies("three", RIGHT).stop, run_replies("three", RIGHT).reward) == (
        "terminated",
        0,
    )
    episode = run_replies("three", RIGHT, on_reply=lambda self, text: f"Submit {text}.")
    assert (episode.messages[2]["content"], episode.reward) == ("Submit three.", 1)


def test_tools_may_be_async():
    @gh.tool
    async def wait(self, seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "waited"

    episode = run_replies(call("wait", seconds=0) + RIGHT, wait=wait)
    assert (results(episode), episode.reward) == (["waited", "Done."], 1)


def test_using_up_the_calls_does_not_escape_on_end():
    episode = run_replies(call("add", numbers=[1]), max_calls=1, on_end=lambda self, stop: -1.0)
    assert (episode.stop, episode.reward) == ("truncated", -1)


@pytest.mark.parametrize("value", ['"nan"', '"inf"', "1e999", "0"])
def test_numbers_must_be_finite_and_within_their_field(value):
    @gh.tool
    def guess(self, x: float = pydantic.Field(5, ge=1)) -> None:
        self.end(reward=x)

    bad = f'<tool_call>{{"name": "guess", "arguments": {{"x": {value}}}}}</tool_call>'
    episode = run_replies(bad, call("guess"), guess=guess)
    assert (episode.reward, episode.metrics["tool_errors"]) == (5, 1)


def test_a_subclass_may_use_any_private_name_but_no_public_one_for_a_tool():
    assert run_replies(RIGHT, _answer="3", _count=0, _step=1, _calls=None).reward == 1
    with pytest.raises(gh.UsageError, match="cannot be called 'close'"):
        run_replies(RIGHT, close=gh.tool(lambda self: None))
    with pytest.raises(gh.UsageError, match="ordinary method"):
        run_replies(RIGHT, double=staticmethod(gh.tool(lambda x: 2 * x)))
