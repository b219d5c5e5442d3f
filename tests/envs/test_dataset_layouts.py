"""The columns of datasets as they are published."""

import json
from pathlib import Path

import polars as pl
import pytest

import grpohub as gh

USER = {"role": "user", "content": "2+2?"}
REPLY = {"role": "assistant", "content": "4"}
SYSTEM = {"role": "system", "content": "Be brief."}
SHAREGPT = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]
ALPACA = {"instruction": "Add.", "input": "2+2", "output": "4"}


def load(rows, suffix=".jsonl", **options):
    path = Path(f"{len(list(Path().iterdir()))}{suffix}")
    if suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif suffix == ".parquet":
        pl.DataFrame(rows).write_parquet(path)
    else:
        cells = [
            {name: value if isinstance(value, str) else json.dumps(value) for name, value in items}
            for items in map(dict.items, rows)
        ]
        pl.DataFrame(cells).write_csv(path)
    return list(gh.make("dataset", eval_path=str(path), **options).tasks("eval"))


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"question": "2+2?", "answer": "4"}, {}, "2+2?"),
        ({"problem": "2+2?", "solution": "So 4.", "answer": "4"}, {}, "2+2?"),
        ({"prompt": "2+2?", "question": "other", "answer": "4"}, {}, "2+2?"),
        (
            {
                "prompt": [USER],
                "reward_model": {"style": "rule", "ground_truth": "4"},
                "images": [],
            },
            {"answer": "reward_model.ground_truth"},
            [USER],
        ),
        ({"a": {"q": "2+2?", "b": [3, 4]}}, {"prompt": "a.q", "answer": "a.b.1"}, "2+2?"),
        (
            {"{x}": "2+2?", "x": "no", "a.b": "4", "a": {"b": 5}},
            {"prompt": "{x}", "answer": "a.b"},
            "2+2?",
        ),
        (ALPACA, {"prompt": "{instruction}\n\n{input}", "answer": "output"}, "Add.\n\n2+2"),
        (
            ALPACA,
            {"prompt": r"{instruction}\n{input} \neq {{1}} \boxed{}", "answer": "output"},
            "Add.\n2+2 \\neq {1} \\boxed{}",
        ),
        (ALPACA, {}, "Add.\n\n2+2"),
        ({"prompt": "2+2?", "completion": "4"}, {}, "2+2?"),
        ({"prompt": [USER], "completion": [REPLY]}, {}, [USER]),
        ({"messages": [SYSTEM, USER, REPLY], "source": "web"}, {}, [SYSTEM, USER]),
        ({"messages": [USER, REPLY, USER, REPLY]}, {}, [USER, REPLY, USER]),
        ({"messages": [{**USER, "role": " User "}, REPLY]}, {}, [USER]),
        ({"messages": [USER], "answer": "4"}, {}, [USER]),
        ({"conversations": SHAREGPT, "system": "Be brief."}, {}, [SYSTEM, USER]),
        ({"prompt": [USER, REPLY]}, {"answer": "prompt"}, [USER]),
        ({"prompt": "2+2?", "chosen": [USER, REPLY]}, {"answer": "chosen"}, "2+2?"),
        (
            {
                "messages": [
                    {**USER, "content": parts("Add.", "2+2?")},
                    {**REPLY, "content": parts("4")},
                ]
            },
            {},
            [{"role": "user", "content": "Add.\n2+2?"}],
        ),
        ({"prompt": "2+2?", "answer": "4", "image": "python:3.11"}, {}, "2+2?"),
    ],
)
def test_a_layout_gives_the_same_task_in_every_format(row, options, prompt, suffix, caplog):
    (task,) = load([row], suffix, **options)
    assert (task.prompt, task.answer) == (prompt, "4")
    assert "WARNING" not in caplog.text


def test_a_template_field_may_be_empty_or_absent_in_some_rows():
    rows = [{"instruction": "a"}, {"instruction": "b", "input": None}, ALPACA]
    tasks = load(rows, prompt="{instruction}\n\n{input}", answer="")
    assert [task.prompt for task in tasks] == ["a", "b", "Add.\n\n2+2"]


@pytest.mark.parametrize(
    ("row", "options", "advice"),
    [
        ({"prompt": "x", "answer": {"gold": 4}}, {}, "env.answer=answer.FIELD"),
        ({"prompt": "x", "answer": ["a", "b"]}, {}, "env.any_of=true"),
        ({"messages": [USER, REPLY], "answer": "5"}, {}, "env.answer=messages"),
    ],
)
def test_a_doubtful_reading_is_warned_of_once(row, options, advice, caplog):
    load([row, row], **options)
    assert len(caplog.records) == 1
    assert advice in caplog.text


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
def test_any_of_says_whether_a_list_is_one_answer(suffix, caplog):
    rows = [{"prompt": "x", "answer": ["NYC", "New York"]}]
    assert load(rows, suffix, any_of=True)[0].answer == ("NYC", "New York")
    assert load(rows, suffix, any_of=False)[0].answer == '["NYC", "New York"]'
    assert not caplog.text
    assert load(rows, suffix)[0].answer == '["NYC", "New York"]'
    assert "env.any_of" in caplog.text


def test_with_any_of_a_single_answer_is_a_tuple_too_and_solve_gives_one():
    rows = [{"prompt": "x", "answer": "[0, 1)"}, {"prompt": "y", "answer": [1.5, 2]}]
    tasks = load(rows, any_of=True)
    assert [task.answer for task in tasks] == [("[0, 1)",), ("1.5", "2")]
    env = gh.make("dataset", path="0.jsonl", any_of=True)
    env.reset(options={"task": tasks[1]})
    assert env.solve() == "1.5"


def test_a_whole_number_in_a_column_of_floats_has_no_decimals():
    tasks = load({"prompt": ["x", "y"], "answer": [27.0, 0.5]}, ".parquet")
    assert [task.answer for task in tasks] == ["27", "0.5"]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "x", "problem": "y", "answer": 1}, {}, "env.prompt=NAME"),
        (ALPACA, {"prompt": "{instruction} {inptu}", "answer": ""}, "has {inptu}, but"),
        ({"prompt": "x", "reward_model": {}}, {}, "env.answer=reward_model.ground_truth"),
        ({"prompt": "x", "a": {"b": 1}}, {"answer": "a.c"}, "no field 'a.c', only 'b'"),
        ({"prompt": "x", "a": "text"}, {"answer": "a.c"}, "'text' is not a JSON object"),
        ({"prompt": {"text": "x"}}, {}, "env.prompt=prompt.FIELD"),
        ({"messages": [{**USER, "content": ""}, REPLY]}, {}, "the prompt is empty"),
        ({"messages": [{**USER, "content": None}, REPLY]}, {}, "content must be text"),
        ({"messages": [REPLY]}, {}, "does not follow a user's message"),
        ({"messages": [USER], "source": "web"}, {}, "does not end with the assistant's reply"),
        ({"conversations": [{"from": "narrator", "value": "x"}]}, {}, "the role 'narrator'"),
        ({"prompt": "x", "answer": []}, {"any_of": True}, "an empty list"),
        ({"prompt": "x", "answer": "['a' 'b']"}, {"any_of": True}, "is not JSON"),
        ({"prompt": "x", "a": json.loads("[" * 101 + "]" * 101)}, {"answer": ""}, "100 levels"),
    ],
)
def test_a_row_that_does_not_fit_the_settings_is_refused_with_advice(row, options, message):
    with pytest.raises(gh.UsageError, match=message):
        load([row], **options)


def test_a_prompt_that_ends_with_an_assistant_message_beside_an_answer_is_a_prefill(caplog):
    prompt = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "<think>"}]
    rows = (
        {"id": n, "prompt": [{**prompt[0], "content": f"Add {n}."}, prompt[1]], "answer": n}
        for n in range(9)
    )
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    episode = gh.evaluate("dataset", solve=True, settings={"env.path": "a.jsonl"}).episodes[0]
    assert episode.task.prompt[-1] == prompt[1]
    assert "which the model will continue" in caplog.text
