"""An answer that is an object of several columns."""

import csv
import difflib
import json
from pathlib import Path

import polars as pl
import pytest

import grpohub as gh
from grpohub.config.parsing import read_flags

RECIPES = Path(__file__).parents[2] / "docs/recipes"
ROW = {"prompt": "Hi.", "a": "x", "b": "y"}


def tasks(*rows, **options):
    return list(gh.make("dataset", rows=list(rows) or None, held_out=1, **options).tasks("eval"))


def test_a_csv_files_cells_stay_text_and_an_empty_one_is_null():
    Path("t.csv").write_text(
        'Tickets\nprompt,Team,zip,tags,note\nOne,"é ""b""",007,"[""a"", 1]",n\nTwo, b ,12, ,n\n',
        encoding="utf-8",
    )
    one, two = tasks(path="t.csv", answer=["zip", "team", "tags"])
    assert one.answer == '{"zip": "007", "team": "é \\"b\\"", "tags": ["a", 1]}'
    assert two.answer == '{"zip": "12", "team": "b", "tags": null}'
    assert (two.prompt, two.data["Team"]) == ("Two", "b")


def test_typed_values_and_nested_fields_keep_their_types():
    columns = {"prompt": ["One", "Two"], "n": [27.0, float("nan")], "meta": [{"ok": True}] * 2}
    pl.DataFrame(columns | {"day": pl.Series(["2024-03-01"] * 2).str.to_date()}).write_parquet(
        "t.parquet"
    )
    assert [task.answer for task in tasks(path="t.parquet", answer=["n", "meta.ok", "day"])] == [
        '{"n": 27, "meta.ok": true, "day": "2024-03-01"}',
        '{"n": null, "meta.ok": true, "day": "2024-03-01"}',
    ]


def test_no_column_of_the_answer_reaches_the_model(caplog):
    row = {"prompt": "Hi.", "context": "c", "system": "s", "tools": "t", "choices": "x"}
    env = gh.make("dataset", rows=[row], held_out=1, answer=list(row)[1:])
    prompt, _ = env.reset(options={"task": env.tasks("eval")[0]})
    assert (prompt, env.tool_schemas) == ("Hi.", [])
    assert {"prompt": "Hi.", **json.loads(env.solve())} == row
    with pytest.raises(gh.UsageError, match="'context' holds the answer"):
        tasks(ROW | {"context": "y"}, answer=["a", "b"])
    tasks(ROW | {"a": ""}, answer=["a", "b"])
    assert "empty" not in caplog.text
    tasks(ROW, ROW | {"a": "", "b": None}, answer=["a", "b"])
    assert "row 2: every column of the answer is empty" in caplog.text


def test_an_object_is_not_taken_for_a_message_and_wins_over_a_conversations_reply():
    turns = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Yes?"}]
    reply = {"role": "assistant", "content": "Ann"}
    (task,) = tasks({"messages": turns, **reply}, answer=list(reply))
    assert (task.prompt, json.loads(task.answer)) == (turns[:1], reply)


@pytest.mark.parametrize("typed", ['["a", "b"]', "['a','b']", "[a,b]", "[a, b]"])
def test_a_list_is_read_with_or_without_the_quotes_that_a_shell_removes(typed):
    values, _ = read_flags([f"names={typed}"])
    env = gh.make("dataset", rows=[ROW], answer=values["names"], ignore=values["names"])
    assert env.config.answer == env.config.ignore == ("a", "b")
    assert env.rewards == {"json-fields": 1.0}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"answer": "a,b"}, """--set 'env.answer=["a", "b"]'"""),
        ({"answer": "[a]"}, """--set 'env.answer=["a"]'"""),
        ({"answer": ["a", "c"]}, "row 1: env.answer has 'c', but the columns are 'prompt', 'a'"),
        ({"answer": ["a", "A"]}, "each only once"),
        ({"answer": []}, "at least one column"),
        ({"answer": ["a", "b"], "any_of": True}, "for one answer column"),
    ],
)
def test_a_mistake_in_the_list_is_named(options, error):
    with pytest.raises(gh.UsageError) as raised:
        tasks(ROW, **options)
    assert error in str(raised.value)


def test_one_column_keeps_its_name_its_text_and_its_reward():
    env = gh.make("dataset", rows=[ROW | {"a,b": '{"k":1}'}], held_out=1, answer="a,b")
    assert (env.tasks("eval")[0].answer, env.rewards) == ('{"k":1}', {"exact-match": 1.0})


def test_the_tutorials_tickets_pass_the_check_and_no_held_out_one_is_a_near_copy():
    settings = {"env.path": str(RECIPES / "tickets.csv")}
    gh.check("dataset", config=RECIPES / "dataset-tickets.toml", settings=settings)
    env = gh.make("dataset", path=settings["env.path"], prompt="ticket", answer="", held_out=0.25)
    trained = [task.prompt.lower().split() for task in env.tasks("train")]
    for task in env.tasks("eval"):
        assert not difflib.get_close_matches(task.prompt.lower().split(), trained, cutoff=0.5)
    with (RECIPES / "tickets.csv").open(encoding="utf-8") as file:
        assert all(row["order"] in row["ticket"] for row in csv.DictReader(file))
