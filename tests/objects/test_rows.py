"""`env.rows`: the environment `dataset` on rows in memory."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

import grpohub as gh

ROWS = [
    {
        "question": f"What is {n} and a half?",
        "answer": n + 0.5,
        "level": n,
        "tags": ["sums", str(n)],
        "note": None if n % 2 else "even",
    }
    for n in range(30)
]
KINDS = {
    "list": list,
    "columns": lambda rows: {key: [row[key] for row in rows] for key in rows[0]},
    "Dataset": datasets.Dataset.from_list,
    "formatted": lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
    "DatasetDict": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "pandas": pd.DataFrame,
    "pandas with arrays": lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
}


def tasks(**options):
    env = gh.make("dataset", **options)
    return [list(env.tasks(split)) for split in ("train", "eval")]


@pytest.mark.parametrize("kind", KINDS)
def test_rows_give_the_tasks_of_the_same_rows_in_a_file(kind):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    expected = tasks(path="rows.jsonl")
    assert repr(tasks(rows=KINDS[kind](ROWS))) == repr(expected)
    evaluation = gh.evaluate(KINDS[kind](ROWS), solve=True)
    assert [episode.task for episode in evaluation.episodes] == expected[1]


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame, datasets.Dataset.from_dict])
def test_a_float32_answer_keeps_its_spelling(kind):
    answers = np.array([0.1], np.float32)
    rows = kind({"prompt": ["A tenth?"], "answer": list(answers) if kind is dict else answers})
    assert gh.make("dataset", rows=rows, held_out=1).tasks("eval")[0].answer == "0.1"


def test_check_takes_rows_and_finds_an_answer_that_earns_nothing():
    rows = [{**ROWS[0], "answer": "half"}, *ROWS[1:]]
    with pytest.raises(AssertionError, match="gold-un"):
        gh.check(rows, rewards=["numeric"])


def test_a_dict_of_splits_or_another_file_gives_the_held_out_tasks():
    Path("test.jsonl").write_text(json.dumps(ROWS[0]))
    splits = {"train": ROWS[1:], "test": pd.DataFrame(ROWS[:1])}
    train, held_out = tasks(rows=splits, eval_split="test")
    assert (len(train), [task.answer for task in held_out]) == (29, ["0.5"])
    assert tasks(rows=ROWS[1:], eval_path="test.jsonl") == [train, held_out]


def test_the_users_rows_are_left_alone_and_read_again_once_changed():
    rows = [{"prompt": "Two?", "answer": "2"}]
    assert gh.make("dataset", rows=rows, held_out=1).tasks("eval")[0].answer == "2"
    assert rows == [{"prompt": "Two?", "answer": "2"}]
    rows[0]["answer"] = "two"
    assert gh.make("dataset", rows=rows, held_out=1).tasks("eval")[0].answer == "two"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"rows": []}, "env.rows holds no tasks"),
        ({"rows": ["A prompt"]}, "row 1 is a str, but each row must be a dict"),
        ({"rows": [ROWS[0], {**ROWS[1], "answer": np.nan}]}, "row 2: the answer is empty"),
        ({"rows": "rows.csv"}, "env.path"),
        ({"rows": iter(ROWS)}, "takes a list of dicts"),
        ({"rows": ROWS, "path": "rows.csv"}, "path or rows, not both"),
        ({"rows": ROWS, "eval_split": "test"}, "env.rows has no split 'test'"),
        ({"rows": {"prompt": ["a", "b"], "answer": ["a"]}}, "the same length"),
        ({"rows": [{"prompt": "a", "photo": Image.new("L", (1, 1))}]}, "env.images=photo"),
        ({"rows": [{"prompt": "a", "check": lambda: 1}]}, "row 1 cannot be pickled"),
        ({"rows": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}, r"dataset\.take"),
    ],
)
def test_bad_rows_are_refused_with_their_place(options, error):
    with pytest.raises(gh.UsageError, match=error):
        tasks(**options)
