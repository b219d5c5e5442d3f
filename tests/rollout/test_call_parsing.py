"""Tool calls as models emit them, in every dialect."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calculator import Calculator
from grpohub.chat.families import dialects
from grpohub.types import tool_calls
from grpohub.types.tool_calls import Call, as_message, read_calls

TOOLS = Calculator().tool_schemas
ARGUMENTS = {"note": "milk"}
XML_CALL = (
    "<tool_call><function=add><parameter=note>a</parameter><parameter=base>2</parameter>"
    "</function></tool_call>"
)
KEYED_CALL = "<tool_call>add<arg_key>note</arg_key><arg_value>a</arg_value></tool_call>"
TEXTS = [
    *("</tool_call>", "<tool_call>", "</tool_call><tool_call>", "[TOOL_CALLS]", "[ARGS]"),
    *("[TOOL_CALLS]add[ARGS]{}", "a\n\tb", 'say "hi" \\', "a</parameter>b", "</parameter>"),
    *("</function></tool_call>", "a</arg_value>b", "<parameter=base>", XML_CALL * 2, KEYED_CALL),
    "a</parameter></function></tool_call>b",
    "<tool_call><function=add><parameter=note>",
    Calculator.write_call("submit", answer=3),
]
JSON_FORMS = {
    dialects.tagged_json: "<tool_call>\n{}\n</tool_call>",
    dialects.bare_json: "{}",
    dialects.bracketed: "[TOOL_CALLS][{}]",
}


def read(dialect, text):
    return read_calls(dialect(text, TOOLS))


@pytest.mark.parametrize("dialect", JSON_FORMS)
@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ({"name": "add", "arguments": json.dumps(ARGUMENTS)}, ARGUMENTS),
        ({"name": "add", "parameters": json.dumps(ARGUMENTS)}, ARGUMENTS),
        ({"id": "1", "type": "function", "name": "add", "arguments": ARGUMENTS}, ARGUMENTS),
        ({"id": "1", "function": {"name": "add", "arguments": json.dumps(ARGUMENTS)}}, ARGUMENTS),
        ({"name": "add", "arguments": None}, {}),
        ({"name": "add", "arguments": "null"}, {}),
        ({"name": "add", "arguments": ""}, {}),
        ({"name": "add"}, {}),
    ],
)
def test_every_shape_of_a_json_call_is_read(dialect, call, arguments):
    assert read(dialect, JSON_FORMS[dialect].format(json.dumps(call))) == [Call("add", arguments)]


@pytest.mark.parametrize("written", ["null", "", '"{}"', "{}"])
def test_mistrals_arguments_may_be_empty_in_any_way(written):
    assert read(dialects.bracketed, f"[TOOL_CALLS]add[ARGS]{written}") == [Call("add")]


def written_calls(text):
    """A call with this text and one more argument, in each dialect."""
    arguments = json.dumps({"note": text, "base": 10}).replace("\\n", "\n").replace("\\t", "\t")
    body = f'{{"name": "add", "arguments": {arguments}}}'
    yield from ((dialect, form.format(body)) for dialect, form in JSON_FORMS.items())
    yield dialects.bracketed, f"[TOOL_CALLS]add[CALL_ID]a1[ARGS]{arguments}"
    yield (
        dialects.tagged_xml,
        f"<tool_call>\n<function=add>\n<parameter=note>\n{text}\n</parameter>\n"
        "<parameter=base>\n10\n</parameter>\n</function>\n</tool_call>",
    )
    yield (
        dialects.tagged_keys,
        f"<tool_call>add\n<arg_key>note</arg_key>\n<arg_value>{text}</arg_value>\n"
        "<arg_key>base</arg_key>\n<arg_value>10</arg_value>\n</tool_call>",
    )


@pytest.mark.parametrize("text", TEXTS)
def test_any_text_may_stand_in_a_string_argument(text):
    for dialect, written in written_calls(text):
        count = 1 if dialect is dialects.bare_json else 2
        expected = [Call("add", {"note": text, "base": 10})] * count
        assert read(dialect, written * count) == expected, written
        assert as_message(dialect(written, TOOLS), 1).text == ""


@pytest.mark.parametrize(
    ("dialect", "broken", "sound"),
    [
        (
            dialects.tagged_json,
            '<tool_call>{"a</tool_call>',
            '<tool_call>{"name": "a"}</tool_call>',
        ),
        (dialects.bracketed, '[TOOL_CALLS]add[ARGS]{"note": "a}', '[TOOL_CALLS]a[ARGS]{"b": 1}'),
        (dialects.tagged_xml, XML_CALL.replace("</parameter></f", "</f"), XML_CALL),
        (dialects.tagged_xml, XML_CALL.removesuffix("</tool_call>"), XML_CALL),
        (dialects.tagged_keys, KEYED_CALL.replace("</arg_value>", ""), KEYED_CALL),
        (dialects.tagged_keys, KEYED_CALL.replace("</arg_value>", ""), "<tool_call>a</tool_call>"),
    ],
)
def test_a_broken_call_does_not_swallow_the_next(dialect, broken, sound):
    calls = read(dialect, broken + sound + broken + sound)
    assert [bool(call.problem) for call in calls] == [True, False, True, False]


@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Bob", "age": 3}',
        '{"name": "Bob"}',
        '{"type": "cat", "name": "Tom"}',
        '{"name": "Bob", "age": 3} is the record.',
        '{"name": "GPT-2", "parameters": 124000000}',
    ],
)
def test_a_bare_json_answer_is_not_a_call(answer):
    assert dialects.bare_json(answer, TOOLS) == answer


def test_a_bare_call_of_an_unknown_tool_or_the_wrong_shape_is_still_a_call():
    assert read(dialects.bare_json, '{"name": "ad", "parameters": {}}') == [Call("ad")]
    assert read(dialects.bare_json, '{"name": "add", "numbers": [1]}')[0].problem


@pytest.mark.parametrize("dialect", [dialects.tagged_json, dialects.bracketed])
@pytest.mark.parametrize("piece", ['"', '\\"', '{"a": "', '"\\"', '"</tool_call>'])
def test_each_character_is_parsed_only_a_few_times(dialect, piece, monkeypatch):
    parsed = []
    read_json = tool_calls.read_json
    for module in (tool_calls, dialects):
        monkeypatch.setattr(
            module, "read_json", lambda text: parsed.append(len(text)) or read_json(text)
        )
    marker = "[TOOL_CALLS]" if dialect is dialects.bracketed else "<tool_call>"
    text = (marker + piece) * 500
    read(dialect, text)
    assert sum(parsed) <= 6 * len(text)


@given(st.lists(st.sampled_from([*TEXTS, *'{}[]":', "<tool_call>add</tool_call>"]), max_size=12))
def test_no_reply_breaks_a_dialect(pieces):
    for dialect in dialects.DIALECTS:
        as_message(dialect("".join(pieces), TOOLS), 1)
