"""`sft.data` is read as a dataset is, and only the replies that it marks get loss."""

import gzip
import json
from pathlib import Path

import polars as pl
import pytest

import grpohub as gh
import tiny
from grpohub.app.conversations import read_conversations
from grpohub.chat.template_chat import TemplateChat
from letters import Letters
from templates import chat_of

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Ho"}
WRONG = {"role": "assistant", "content": "Wrong"}
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]


def learned(row, name="talk.jsonl", chat=None, version=3):
    """The whole text of each of the row's branches, and the part of it that gets loss."""
    if name.endswith(".parquet"):
        pl.DataFrame([row]).write_parquet(name)
    elif name.endswith(".csv"):
        pl.DataFrame([row]).write_csv(name)
    else:
        text = json.dumps([row] if name.endswith(".json") else row).encode()
        Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    chat = chat or TemplateChat(tiny.tokenizer(), {tiny.END}, {})
    branches = read_conversations(Path(name), version).branches(0, chat, 4096, None, ())
    decode = chat.codec.decode
    return [(decode(b.ids), decode([b.ids[n] for n in b.trained])) for b in branches]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("a.json", {"messages": [SYSTEM, USER, REPLY]}),
        ("a.txt", {"messages": [SYSTEM, USER, REPLY]}),
        ("a.jsonl.gz", {"messages": [{**SYSTEM, "role": "developer"}, USER, REPLY]}),
        ("a.parquet", {"conversations": SHAREGPT, "system": "Be brief."}),
        ("a.csv", {"messages": json.dumps([SYSTEM, USER, REPLY])}),
        ("a.csv", {"system": "Be brief.", "question": "Hi", "answer": "Ho"}),
        ("a.jsonl", {"prompt": [SYSTEM, USER], "completion": [REPLY]}),
        ("a.jsonl", {"prompt": "Hi", "messages": [SYSTEM, USER, REPLY]}),
        ("a.jsonl", {"messages": [SYSTEM, USER], "answer": "Ho"}),
        ("a.jsonl", {"messages": [SYSTEM, USER, {**REPLY, "content": [{"text": "Ho"}]}]}),
    ],
)
def test_every_layout_gives_the_same_tokens(name, row):
    whole = tiny.tokenizer().apply_chat_template([SYSTEM, USER, REPLY], tokenize=False)
    assert learned(row, name) == [(whole.strip(), f"Ho{END}")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, {**WRONG, "weight": 0}, USER, {**REPLY, "weight": 1}]},
        {"messages": [USER, {**WRONG, "masked": True}, USER, REPLY, USER, {**WRONG, "train": 0}]},
        {"conversations": [SHAREGPT[0], {"from": "gpt", "value": "Wrong", "weight": 0}, *SHAREGPT]},
        {"prompt": [USER, WRONG, USER], "completion": [REPLY]},
    ],
)
def test_a_reply_that_is_not_to_be_learned_is_only_context(row):
    whole = tiny.tokenizer().apply_chat_template([USER, WRONG, USER, REPLY], tokenize=False)
    assert learned(row) == [(whole.strip(), f"Ho{END}")]


def test_a_stored_run_keeps_its_prompts_and_honours_weights():
    row = {"system": "Be brief.", "messages": [USER, {**WRONG, "weight": 0}, USER, REPLY]}
    ((whole, trained),) = learned(row, version=1)
    assert ("brief" in whole, trained) == (False, f"Ho{END}")


def test_thinking_calls_and_tools_are_kept_under_their_other_names():
    call = {"name": "wave", "arguments": '{"hand": "left"}'}
    reply = {"role": "assistant", "content": None, "thinking": "Greet.", "function_call": call}
    row = {"messages": [USER, reply], "functions": json.dumps([{"name": "nod"}, {"name": "wave"}])}
    ((whole, trained),) = learned(row, chat=chat_of("qwen3"))
    assert '"name": "nod"' in whole
    assert "Greet." in trained and '{"name": "wave", "arguments": {"hand": "left"}}' in trained


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [USER, {**REPLY, "weight": 0.5}]}, "`weight` must be 0 or 1"),
        ({"messages": [USER, {**REPLY, "weight": 0}]}, "every reply is marked"),
        ({"messages": [USER, {**REPLY, "content": "\ud800"}]}, ""),
        ({"messages": [USER, REPLY], "image": "a.png"}, "'a.png' is missing"),
        ({"prompt": "Hi", "completion": "Go away.", "label": False}, "has the label false"),
        ({"prompt": "Hi"}, "no answer to learn"),
        ({"text": "Hi"}, "grpohub sft dataset --set env.path=FILE"),
    ],
)
def test_a_row_that_cannot_be_learned_as_meant_is_refused(row, message):
    with pytest.raises(gh.UsageError, match=f"talk.jsonl, line 1: .*{message}"):
        learned(row)


def test_a_conversation_over_the_context_is_refused_before_the_first_step(llama):
    rows = [{"prompt": "Hi", "answer": "Ho" * length} for length in (1, 1, 1, 200, 1, 1)]
    Path("talk.json").write_text(json.dumps(rows))
    settings = {"device": "cpu", "rollout.max_context": 100, "batch.prompts": 1, "eval.every": 0}
    with pytest.raises(gh.UsageError, match=r"item 4: .*max_context = 100"):
        gh.sft(Letters, data="talk.json", model=llama, steps=6, settings=settings, out="run")
    assert not Path("run").exists()
