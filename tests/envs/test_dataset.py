import json
from pathlib import Path

import polars as pl
import pytest

import grpohub as gh

ROWS = [
    {"prompt": "Bond's number?", "answer": "007"},
    {"prompt": 'Sodium, in "capitals"; please', "answer": "NA"},
    {"prompt": "One and a half\n\nin two decimals, größer?", "answer": "1.50"},
]
EXPECTED = sorted((row["prompt"], row["answer"]) for row in ROWS)
CSV = (
    "prompt,answer\nBond's number?,007\n"
    '"Sodium, in ""capitals""; please",NA\n"One and a half\n\nin two decimals, größer?",1.50\n'
)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def delimited(mark):
    return (
        CSV.replace("prompt,", f"prompt{mark}").replace("?,", f"?{mark}").replace('",', f'"{mark}')
    )


def load(name, text=None, **options):
    if text is not None:
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    env = gh.make("dataset", path=name, **options)
    return list(env.tasks("train")), list(env.tasks("eval"))


def pairs(splits):
    return sorted((task.prompt, task.answer) for tasks in splits for task in tasks)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mark.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("semicolons.csv", "sep=;\n" + delimited(";") + ";\n\n"),
        (
            "title.csv",
            "Prompt\nMy tasks, of May\n,\n" + CSV.replace("prompt,answer", "Prompt , ANSWER,"),
        ),
        ("joined.csv", CSV.replace("007\n", "007\n\ufeffPrompt,answer,\n")),
        ("wrapped.csv", CSV.replace("answer\n", 'answer,"Level\n(easy, hard)"\n')),
        ("tabs.tsv", delimited("\t")),
        ("lines.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace('"1.50"', "1.50")),
        ("list.json", json.dumps(ROWS, indent=2).replace('"answer"', '"Answer"')),
    ],
)
def test_a_file_as_people_save_it_gives_the_tasks_of_a_clean_one(name, text):
    clean, found = load("clean.csv", CSV), load(name, text)
    assert pairs(found) == EXPECTED
    assert [[t.id for t in tasks] for tasks in found] == [[t.id for t in tasks] for tasks in clean]


def test_parquet_and_a_dataset_as_the_hub_lays_it_out():
    Path("hub").mkdir()
    pl.DataFrame(ROWS[:2]).write_parquet("hub/train.parquet")
    pl.DataFrame(ROWS[1:]).write_parquet("hub/test.parquet")
    assert pairs(load("hub/train.parquet")) == sorted(tuple(row.values()) for row in ROWS[:2])
    train, held_out = load("hub", eval_split="test")
    assert [[t.answer for t in own] for own in (train, held_out)] == [["007"], ["NA", "1.50"]]


def test_columns_by_option_chat_messages_ids_and_the_rest_as_data():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    rows = [{"Q": chat, "gold": 7, "id": 5, "level": 2}, {"Q": json.dumps(chat[1:]), "gold": True}]
    splits = load("a.json", json.dumps(rows), prompt="q", answer="gold")
    by_answer = {task.answer: task for tasks in splits for task in tasks}
    assert by_answer["7"] == gh.Task("5", chat, "7", {"gold": 7, "id": 5, "level": 2})
    assert by_answer["true"].prompt == chat[1:]
    said = {"prompt": ["x"], "answer": [[{"role": "assistant", "content": "4"}]], "f": [0.1]}
    pl.DataFrame(said, schema_overrides={"f": pl.Float32}).write_parquet("a.parquet")
    assert [pairs(load("a.parquet", answer=n))[0][1] for n in ("answer", "f")] == ["4", "0.1"]
    assert pairs(load("b.csv", "prompt\nx\ny\n")) == [("x", None), ("y", None)]


def test_a_prompt_keeps_its_side_when_rows_move_repeat_or_are_added():
    def held_out(name, numbers):
        train, held = load(name, "prompt,answer\n" + "".join(f"p{n},{n}\n" for n in numbers))
        assert len({task.id for task in train + held}) == len(numbers)
        assert not {task.prompt for task in train} & {task.prompt for task in held}
        return {int(task.answer) for task in held}

    first = held_out("a.csv", range(1000))
    assert 70 < len(first) < 130
    assert held_out("b.csv", [*range(2000)[::-1], *range(50)]) & set(range(1000)) == first


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "query,answer\nx,1\n", "no column 'prompt', only 'query', 'answer'"),
        ("a.csv", "prompt,gold\nx,1\n", "env.answer=NAME"),
        ("a.csv", "prompt,answer,Answer\nx,1,2\n", "2 columns are called 'answer'"),
        ("a.csv", "prompt,answer\nx,1\nx, y,2\n", "line 3: more cells"),
        ("a.csv", 'prompt,answer\n"x,1\ny,2\n', "line 2: unexpected end"),
        ("a.csv", "prompt,answer\nx,1\n\ny,\n", "line 4: the answer is empty"),
        ("a.csv", "prompt,answer\n", "holds no tasks"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", None, "cannot read a.csv"),
        ("a.tsv", 'prompt\tanswer\na\t"\nb\t1\nc\t12"\n', "line 2: a quoted cell takes in"),
        ("a.csv", "prompt\n\"[{'role': 'user'}]\"\n", "looks like chat messages"),
        ("a.jsonl", LINES + '{"prompt": "x"}', "line 4: some rows have an answer"),
        ("a.json", LINES + "{", "line 4: not valid JSON"),
        ("a.jsonl", "[" * 100_000, "line 1: the JSON nests too deeply"),
        ("a.jsonl", '{"prompt": "\\ud800", "answer": 1}', "line 1: .*surrogates"),
        (
            "a.jsonl",
            '{"prompt": [{"role": "assistant", "content": "x"}]}',
            "ends with the assistant",
        ),
        ("a.parquet", "text", "cannot read .*a.parquet"),
        ("a.xlsx", "PK", "cannot read .*a.xlsx as a workbook"),
        ("a.xls", "x", "save it as .csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_refused_with_its_place_and_cause(name, text, message):
    with pytest.raises(gh.UsageError, match=message):
        load(name, text)


def test_it_passes_the_check_and_trains_with_no_code(cli, llama, read_lines):
    Path("tasks.csv").write_text(
        "prompt,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in range(50))
    )
    flags = ["dataset", "--set", "env.path=tasks.csv", "--reward", "exact-match"]
    assert cli("check", *flags).code == 0
    more = ["--model", llama, "--steps=1", "--set=sampling.max_tokens=2", "--out=run"]
    assert cli("train", *flags, *more).code == 0
    assert read_lines(Path("run/metrics.jsonl"))[-1]["rewards/exact-match"] is not None
    assert str(Path("tasks.csv").absolute()) in Path("run/config.toml").read_text()


def test_one_huge_prompt_is_refused_when_the_file_is_read():
    huge = json.dumps({"prompt": "word " * 1_700_000, "answer": "1"})
    with pytest.raises(gh.UsageError, match=r"line 4: the prompt has 8,499,999 bytes, over the"):
        load("tasks.jsonl", f"{LINES}{huge}\n")
