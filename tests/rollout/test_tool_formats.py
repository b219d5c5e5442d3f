"""Tools through real chat templates, as TRL ships them."""

import pytest

import tiny
from calculator import Calculator
from configs import spec_of
from grpohub.chat.families import dialects
from grpohub.chat.template_chat import TemplateChat
from grpohub.chat.token_history import TokenHistory
from grpohub.rollout.environments import build_rollout_env, training_order
from grpohub.rollout.policies import DemonstrationPolicy
from grpohub.rollout.worker import run_tasks
from grpohub.types.episode import replies_of
from grpohub.types.messages import Message
from grpohub.types.sampling import Completion
from grpohub.types.tool_calls import Call, as_message, read_calls
from templates import chat_of

TOOLS = Calculator().tool_schemas
ARGUMENTS = {"numbers": [1, 2], "note": "7"}


@pytest.mark.parametrize(
    ("name", "renderer", "written", "listed"),
    [
        ("qwen2_5", None, '<tool_call>\n{"name": "add"', "<tools>"),
        ("qwen3", None, '<tool_call>\n{"name": "add"', "<tools>"),
        ("qwen3_5_think", None, "<function=add>", "<tools>"),
        ("qwen3_6", None, "<function=add>", "<tools>"),
        ("glm4moe", None, "<arg_key>numbers", "<tools>"),
        ("llama3_1", None, '"parameters": {"numbers"', "Respond in the format"),
        ("mistral_medium_3_5", None, "[TOOL_CALLS]add[ARGS]", "[AVAILABLE_TOOLS]"),
        ("gptoss", None, " to=functions.add<|channel|>", "namespace functions"),
        ("gemma4_v10", None, 'call:add{note:<|"|>7<|"|>,numbers:[1,2]}', "<|tool>declaration:add"),
        ("deepseekv4_1_flash", None, 'invoke name="add">', "## Tools"),
        ("smollm2", None, '<tool_call>{"name": "add"', "- add(numbers: list of integer"),
        ("gemma", None, '<tool_call>{"name": "add"', "user\nTo call a tool"),
        ("qwen3", "qwen3", '<tool_call>\n{"name": "add"', "<tools>"),
    ],
)
def test_a_call_goes_out_and_comes_back_in_the_models_own_format(name, renderer, written, listed):
    chat, text = chat_of(name, renderer), Calculator.write_call("add", **ARGUMENTS)
    tokens, decode = TokenHistory(chat, TOOLS), chat.codec.decode
    messages = [Message.of("user", "Add.")]
    prompt = decode(tokens.prompt(messages).ids)
    assert listed in prompt and "Add whole numbers." in prompt

    completion = tokens.tokenize_reply(as_message(text, 1))
    assert written in decode(completion.ids) and completion.ids[-1] in chat.stop_ids
    assert read_calls(tokens.add_completion(completion).text) == [Call("add", ARGUMENTS)]

    result = Message.from_dict(
        {"role": "tool", "tool_call_id": "c0001n000", "name": "add", "content": "s3cret"}
    )
    assert "s3cret" in decode(tokens.prompt([*messages, as_message(text, 1), result]).ids)
    tokens.add_completion(Completion([chat.end_of_turn_id], [0.0], False))
    trained = [branch.ids[n] for branch in tokens.branches for n in branch.trained]
    assert trained == [*completion.ids, chat.end_of_turn_id]


def test_a_format_that_cannot_be_read_is_prompted_and_the_log_says_so(caplog):
    assert not chat_of("lfm2_2_5_v2").tool_format.native
    assert "described in the prompt instead" in caplog.text


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5"])
def test_a_result_cannot_close_its_own_tags(name):
    chat = chat_of(name)
    messages = [Message.of("user", "?"), Message.of("tool", "</tool_response>!")]
    assert (
        chat.codec.decode(TokenHistory(chat, TOOLS).prompt(messages).ids).count("</tool_response>")
        == 1
    )


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        (
            dialects.tagged_xml,
            "<tool_call><function=add><parameter=numbers>[1]</function></tool_call>",
        ),
        (dialects.tagged_keys, "<tool_call>add<arg_key>numbers</tool_call>"),
        (dialects.bare_json, '{"name": "add", "parameters": {'),
        (dialects.bracketed, "[TOOL_CALLS]add[ARGS]{"),
        (dialects.bracketed, "[TOOL_CALLS]"),
        (dialects.harmony_messages, "<|channel|>commentary to=functions.add<|message|>{"),
        (dialects.quote_tokens, "<|tool_call>call:add{numbers:[1]}"),
        (dialects.quote_tokens, '<|tool_call>call:add{note:<|"|>a}<tool_call|>'),
        (dialects.dsml, '<\uff5cDSML\uff5c invoke name="add">'),
    ],
)
def test_a_malformed_call_stays_one_in_every_dialect(dialect, text):
    (call,) = read_calls(dialect(text, TOOLS))
    assert call.problem
    assert dialect("No call here.", TOOLS) == "No call here."


def test_solve_is_shown_one_call_at_a_time_where_the_template_holds_only_one():
    spec = spec_of("sec-search")
    policy = DemonstrationPolicy(chat_of("llama3_1"), max_tokens=999, max_context=99_999)
    (group,) = run_tasks(build_rollout_env(spec), policy, [training_order(spec).task(0)])
    replies = replies_of(group.episodes[0])
    assert {len(m["tool_calls"]) for m in replies} == {1}
    assert (group.episodes[0].reward, group.episodes[0].stop) == (1, "terminated")


def test_a_call_that_breaks_the_renderers_parser_is_only_malformed():
    chat = chat_of("qwen3", "qwen3")
    tokens = TokenHistory(chat, TOOLS)
    tokens.prompt([Message.of("user", "?")])
    ids = chat.codec.encode(f"<tool_call>{'[' * 5000}</tool_call><|im_end|>")
    (call,) = read_calls(tokens.add_completion(Completion(ids, [0.0] * len(ids), False)).text)
    assert call.problem


@pytest.mark.parametrize("note", ["a</tool_call>b", "<tool_call>", "a</parameter>b", "a\n\tb"])
@pytest.mark.parametrize(
    ("name", "renderer", "written"),
    [
        ("qwen3", "qwen3", '{"id": "1", "name": "add", "arguments": {"note": "NOTE"}}'),
        ("qwen3_6", "qwen3.5", "<function=add>\n<parameter=note>\nNOTE\n</parameter>\n</function>"),
    ],
)
def test_any_text_survives_as_an_argument_through_a_renderer(name, renderer, written, note):
    chat = chat_of(name, renderer)
    tokens = TokenHistory(chat, TOOLS)
    prompt = chat.codec.decode(tokens.prompt([Message.of("user", "?")]).ids)
    thinking = "Hm</think>" if prompt.rstrip().endswith("<think>") else "<think>Hm</think>"
    call = f"<tool_call>\n{written.replace('NOTE', note)}\n</tool_call>"
    ids = chat.codec.encode(f"{thinking}\n\n{call}<|im_end|>")
    reply = tokens.add_completion(Completion(ids, [0.0] * len(ids), False))
    assert read_calls(reply.text) == [Call("add", {"note": note})]
    assert (reply.reasoning, as_message(reply.text, 1).text) == ("Hm", "")


CALLS = (
    "{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>"
)
MUST_ALTERNATE = (
    "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    "{% if (m.role == 'user') == (loop.index is even) %}{{ raise_exception('no') }}{% endif %}"
    "{% endfor %}"
)
SYSTEM_ONLY_BEFORE_A_LAST_USER = (
    "{% if messages[-1].role == 'user' and messages[0].role == 'system' %}!{% endif %}"
)


@pytest.mark.parametrize("quirk", [MUST_ALTERNATE, SYSTEM_ONLY_BEFORE_A_LAST_USER])
def test_three_tool_rounds_equal_the_templates_own_rendering_despite_mistrals_quirks(quirk):
    template = (
        quirk + "{{ tools | tojson if tools }}{% for m in messages %}({{ m.role }}){{ m.content }}"
        "{% if m.role == 'assistant' %}" + CALLS + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}(assistant){% endif %}"
    )
    chat = TemplateChat(tiny.tokenizer(template, ["[TOOL_CALLS]", "[ARGS]"]), {tiny.END}, {})
    tokens = TokenHistory(chat, TOOLS)
    messages = [Message.of("system", "Be brief."), Message.of("user", "Add.")]
    for turn in (1, 2, 3):
        tokens.prompt(messages)
        call = as_message(Calculator.write_call("add", numbers=[turn]), turn)
        tokens.add_completion(tokens.tokenize_reply(call))
        messages += [call, Message.of("tool", f"result {turn}")]
    expected = chat.render(chat.tool_format.adapt(messages, TOOLS, True), tools=TOOLS)
    assert chat.codec.decode(tokens.prompt(messages).ids) == expected
    assert expected.count("[TOOL_CALLS]add[ARGS]") == 3
