"""Thinking, end tokens and prefills in each family's format, written here as the models write."""

import pytest

import grpohub as gh
import tiny
from calculator import Calculator
from grpohub.chat.template_chat import TemplateChat
from grpohub.chat.token_history import TokenHistory
from grpohub.types.messages import Message, to_dicts
from grpohub.types.sampling import Completion
from grpohub.types.tool_calls import Call, as_message, read_calls
from templates import chat_of

TOOLS = Calculator().tool_schemas
USER = Message.of("user", "Add.")
RESULT = Message.from_dict(
    {"role": "tool", "tool_call_id": "c0001n000", "name": "add", "content": "3"}
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def sample(chat, tokens, text):
    ids = chat.codec.encode(text, continues=True)
    cut_off = ids[-1] not in chat.stop_ids
    assert chat.stop_ids.isdisjoint(ids[:-1])
    return tokens.add_completion(Completion(ids, [-1.0] * len(ids), cut_off))


@pytest.mark.parametrize(
    ("name", "written", "text", "reasoning"),
    [
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>4<|return|>", "4", "Hm."),
        ("gptoss", "<|channel|>final<|message|>4<|return|>", "4", ""),
        ("gptoss", "<|channel|>analysis<|message|>It is 4", "", "It is 4"),
        ("gptoss", f"{ANALYSIS}<|channel|>fin", "", "Hm."),
        ("gemma4_v5", "<|channel>thought\nHm.\n<channel|>4<turn|>", "4", "Hm."),
        ("gemma4_v5", "<|channel>thought\nIt is 4", "", "It is 4"),
        ("gemma4_v5", "<think>Hm.</think>4<turn|>", "4", "Hm."),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]4</s>", "4", "Hm."),
        ("glm4_7", "Hm.</think>4<|user|>", "4", "Hm."),
    ],
)
def test_thinking_does_not_reach_the_environment(name, written, text, reasoning):
    chat = chat_of(name, extra=["</s>"], ends=["</s>"])
    tokens = TokenHistory(chat, ())
    tokens.prompt([USER])
    reply = sample(chat, tokens, written)
    assert (reply.text, reply.reasoning) == (text, reasoning)
    assert "<|" not in reply.raw and "[THINK]" not in reply.raw


def test_a_format_reward_takes_a_familys_own_thinking_for_a_think_block():
    chat = chat_of("gptoss")
    tokens = TokenHistory(chat, ())
    tokens.prompt([USER])
    reply = sample(chat, tokens, f"{ANALYSIS}<|channel|>final<|message|>4<|return|>")
    assert reply.raw == "<think>\nHm.\n</think>\n\n4"


@pytest.mark.parametrize(
    ("name", "written", "then"),
    [
        (
            "gptoss",
            f"{ANALYSIS}<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
            '{"numbers":[1,2]}<|call|>',
            '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"3"<|end|>'
            "<|start|>assistant",
        ),
        (
            "gemma4_v10",
            "<|channel>thought\nHm.<channel|><|tool_call>call:add{numbers: [1, 2]}<tool_call|>"
            "<|tool_response>",
            'response:add{value:<|"|>3<|"|>}<tool_response|><|channel>thought\n',
        ),
        (
            "llama3_1",
            '<|python_tag|>{"name": "add", "parameters": {"numbers": [1, 2]}}<|eom_id|>',
            '<|start_header_id|>ipython<|end_header_id|>\n\n"3"<|eot_id|>'
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "glm4_7",
            "Hm.</think><tool_call>add<arg_key>numbers</arg_key><arg_value>[1, 2]</arg_value>"
            "</tool_call><|observation|>",
            "<tool_response>3</tool_response><|assistant|><think>",
        ),
    ],
)
def test_a_sampled_call_keeps_its_ids_and_has_one_end_token(name, written, then):
    chat = chat_of(name, extra=["<|constrain|>"], enable_thinking=True)
    tokens = TokenHistory(chat, TOOLS)
    prompt = chat.codec.decode(tokens.prompt([USER]).ids)
    reply = sample(chat, tokens, written)
    assert read_calls(reply.text) == [Call("add", {"numbers": [1, 2]})]
    second = tokens.prompt([USER, as_message(reply.text, 1), RESULT]).ids
    assert chat.codec.decode(second) == prompt + written + then


def test_gpt_oss_loses_its_analysis_and_its_return_token_in_the_history():
    chat = chat_of("gptoss")
    tokens = TokenHistory(chat, ())
    messages = [USER]
    for written in (f"{ANALYSIS}<|channel|>final<|message|>4", "<|channel|>final<|message|>5"):
        tokens.prompt(messages)
        reply = sample(chat, tokens, f"{written}<|return|>")
        messages += [Message.of("assistant", reply.text), USER]
    assert chat.codec.decode(tokens.prompt(messages).ids) == chat.render(to_dicts(messages))


@pytest.mark.parametrize("note", ["a}<tool_call|>b", "x:1,y:None", '"\n\\', "{a:1}"])
def test_any_text_survives_as_an_argument_in_gemmas_format(note):
    chat = chat_of("gemma4_v10")
    written = f'<|tool_call>call:add{{note:<|"|>{note}<|"|>,deep:{{k:[null,true]}}}}<tool_call|>'
    calls = read_calls(chat.tool_format.dialect(written, TOOLS))
    assert calls == [Call("add", {"note": note, "deep": {"k": [None, True]}})]


@pytest.mark.parametrize(
    ("text", "end"), [("4", "<|user|>"), (Calculator.write_call("add"), "<|observation|>")]
)
def test_sft_ends_a_glm_turn_with_the_token_that_opens_the_next(text, end):
    chat = chat_of("glm4moe")
    tokens = TokenHistory(chat, TOOLS)
    tokens.prompt([USER])
    assert chat.codec.decode(tokens.tokenize_reply(as_message(text, 1)).ids[-1:]) == end


def test_a_template_that_reads_only_content_parts_gets_them():
    chat = chat_of("smolvlm")
    assert "User: Add." in chat.codec.decode(TokenHistory(chat, ()).prompt([USER]).ids)


def test_markup_that_is_not_read_is_warned_of(caplog):
    chat_of("qwen3")
    chat_of("gptoss")
    assert not caplog.text
    chat_of("inkling")
    assert "markup that grpohub does not read" in caplog.text


@pytest.mark.parametrize(
    ("name", "renderer"),
    [("qwen2_5", None), ("qwen3", None), ("qwen3", "qwen3"), ("qwen3_6", None), ("gptoss", None)],
)
def test_a_prefill_is_continued_as_transformers_continues_it(name, renderer):
    chat = chat_of(name, renderer)
    tokens = TokenHistory(chat, ())
    messages = [USER, Message.of("assistant", "Step one:")]
    prompt = tokens.prompt(messages).ids
    expected = chat.codec.tokenizer.apply_chat_template(
        to_dicts(messages), tokenize=False, continue_final_message=True
    )
    assert chat.codec.decode(prompt) == expected
    reply = sample(chat, tokens, " add." + chat.codec.decode([chat.end_of_turn_id]))
    assert reply.text == "Step one: add."
    assert tokens.branches[0].trained[0] == len(prompt)
    assert len(reply.ids) == len(tokens.branches[0].trained)
    later = tokens.prompt([USER, Message.of("assistant", reply.text), USER]).ids
    assert chat.codec.decode(later).count("Step one: add.") == 1


@pytest.mark.parametrize(
    ("name", "end", "opening"),
    [
        ("qwen3", "</think>", "assistant\n<think>\nFirst"),
        ("qwen3_6", "</think>", "assistant\n<think>\nFirst"),
        ("mistral_medium_3_5", "[/THINK]", "[/INST][THINK]\nFirst"),
    ],
)
def test_a_prefill_may_start_the_thinking(name, end, opening):
    chat = chat_of(name)
    tokens = TokenHistory(chat, ())
    prompt = tokens.prompt([USER, Message.of("assistant", "<think>\nFirst")]).ids
    assert chat.codec.decode(prompt).endswith(opening)
    assert chat.codec.controls[chat.thinking.start] in prompt
    reply = sample(chat, tokens, f" add.{end}4<|im_end|>")
    assert (reply.reasoning, reply.text) == ("First add.", "4")


class Prefilled(gh.SingleTurnEnv):
    rewards = {"exact-match": 1.0}

    def tasks(self, split):
        start = {"role": "assistant", "content": "It is"}
        return [gh.Task(split, [{"role": "user", "content": split}, start], "It is four")]


@pytest.mark.parametrize("reply", [" four", "It is four"])
def test_the_reply_takes_the_prefills_place_in_the_episode(reply):
    episode = gh.play(Prefilled, Prefilled().tasks("eval")[0], [reply])
    assert episode.messages[1:] == [{"role": "assistant", "content": "It is four"}]
    assert episode.reward == 1


def test_sft_teaches_only_what_follows_the_prefill(llama, trained_on):
    gh.sft(Prefilled, model=llama, steps=1, settings={"eval.every": 0}, quiet=True)
    (branch,) = trained_on[0].branches
    decode = tiny.tokenizer().decode
    assert decode([branch.ids[n] for n in branch.trained]) == " four<|im_end|>"
    assert decode(branch.ids).endswith("assistant\nIt is four<|im_end|>")


def test_a_borrowed_template_whose_end_is_no_token_ends_turns_with_its_text():
    chat = TemplateChat(tiny.tokenizer(tiny.CHATML.replace("<|im_end|>", "<|eot|>")), {0}, {})
    tokens = TokenHistory(chat, ())
    tokens.prompt([USER])
    reply = Message.of("assistant", "4")
    completion = tokens.tokenize_reply(reply)
    assert chat.codec.decode(completion.ids) == "4<|eot|>" == "4" + chat.end_text
    assert tokens.add_completion(completion).text == "4"
    second = tokens.prompt([USER, reply, USER]).ids
    assert chat.codec.decode(second) == chat.render(to_dicts([USER, reply, USER]))
