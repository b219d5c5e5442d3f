"""The same tasks from each kind of file, and the limits on files."""

import bz2
import datetime
import gzip
import json
import lzma
import sys
from pathlib import Path

import openpyxl
import pytest

import grpohub as gh
from grpohub_dataset import limits

PAIRS = [("Bond's number, please?", "007"), ("Größer?", "1.50")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Bond\'s number, please?",007\nGrößer?,1.50\n'
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


def load(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    tasks = gh.make("dataset", path=name, held_out=1, **options).tasks("eval")
    return [(task.prompt, task.answer) for task in tasks]


def save_workbook(name, **sheets):
    """A cell is a value, or a value and its number format."""
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row_number, row in enumerate(rows, 1):
            for column, entry in enumerate(row, 1):
                value, number_format = entry if isinstance(entry, tuple) else (entry, None)
                cell = sheet.cell(row_number, column, value)
                cell.number_format = number_format or cell.number_format
    workbook.save(name)
    return name


FILES = {
    # gzip's header holds the time. It would reach a test's id, which all workers must agree on.
    "a.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "a.JSON.GZ": gzip.compress(json.dumps(ROWS).encode(), mtime=0),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "lines.json": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "list.jsonl": json.dumps(ROWS, indent=1),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "data.json": json.dumps({"version": 1, "authors": [{"name": "A"}], "data": ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "title.csv": "Question\n\n" + CSV,
}


@pytest.mark.parametrize("name", FILES)
def test_each_way_to_save_the_rows_gives_the_same_tasks(name):
    assert load(name, FILES[name]) == PAIRS


def test_a_json_file_of_one_line_is_one_task():
    chat = [{"role": "user", "content": "x"}]
    row = {"prompt": chat, "answer": "1", "tests": [{"input": 1}]}
    assert load("a.json", json.dumps(row)) == [(chat, "1")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", LINES), ("a.json", LINES)])
def test_another_encoding_is_read_only_when_it_is_named(name, text, encoding):
    with pytest.raises(gh.UsageError, match=r"line \d: not UTF-8 .* env.encoding="):
        load(name, text.encode(encoding))
    assert load(name, encoding=encoding) == PAIRS


def test_a_glob_reads_its_shards_in_order_and_an_error_names_the_shard():
    Path("part-1.jsonl").write_text(json.dumps(ROWS[1]))
    Path("part-0.jsonl").write_text(json.dumps(ROWS[0]))
    assert load("part-*.jsonl") == PAIRS
    assert load("part-[0].jsonl", LINES) == PAIRS
    Path("part-2.jsonl").write_text("{}")
    with pytest.raises(gh.UsageError, match=r"part-2\.jsonl, line 1"):
        load("part-?.jsonl")


def test_commas_in_a_file_of_one_column_are_text():
    text = 'prompt\nDear Sir,\nSay "a, b\n,\n"Quoted, on\ntwo lines"\n'
    prompts = [prompt for prompt, _ in load("a.csv", text)]
    assert prompts == ["Dear Sir,", 'Say "a, b', "Quoted, on\ntwo lines"]


def test_a_workbook_gives_its_cells_as_they_are_shown():
    shown = {
        "007": (7, "000"),
        "1.50": (1.5, "0.00"),
        "1.234": (1.234, "0.0"),
        "27": 27.0,
        "0.3": 0.1 + 0.2,
        "-12.5%": (-0.125, "0%"),
        "2024-03-01": datetime.date(2024, 3, 1),
        "TRUE": True,
        "NA": " NA ",
    }
    rows = [["My tasks"], [], [None, "Prompt", "Answer"]]
    rows += [[None, text, cell] for text, cell in shown.items()]
    name = save_workbook("a.xlsx", notes=[["Read me"]], tasks=rows)
    assert load(name) == [(text, text) for text in shown]


def test_a_split_names_a_sheet_or_a_list():
    header = ["prompt", "answer"]
    save_workbook("a.xlsx", easy=[header, ["x", "#DIV/0!"]], hard=[header, *PAIRS])
    Path("a.json").write_text(json.dumps({"easy": ROWS[:1], "hard": ROWS}))
    for name in ("a.xlsx", "a.json"):
        assert load(name, split="hard") == PAIRS
        with pytest.raises(gh.UsageError, match="only 'easy', 'hard'"):
            load(name)
    with pytest.raises(gh.UsageError, match="sheet 'easy', row 2: the answer is empty"):
        load("a.xlsx", split="easy")


def test_a_workbook_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(gh.UsageError, match=r"grpohub\[excel\]"):
        load("a.xlsx", "PK")


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl.gz", LINES, {}, "Not a gzipped file"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-12], {}, "ended before"),
        ("a.jsonl", LINES, {"encoding": "hex"}, "must be a text encoding"),
        ("a.jsonl", LINES, {"encoding": "utf-16"}, "not UTF-16 text"),
        ("a.jsonl", LINES, {"split": "test"}, "not other files"),
        ("a.json", LINES, {"split": "test"}, "has no splits"),
        ("a.json", '{"data": []}', {}, "holds no tasks"),
        ("a.json", "", {}, "holds no tasks"),
        ("a-*.json", None, {}, "no file matches"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, content, options, message):
    with pytest.raises(gh.UsageError, match=message):
        load(name, content, **options)


@pytest.mark.parametrize(
    ("limit", "name"),
    [
        ("MAX_EXPANDED_BYTES", "a.jsonl.gz"),
        ("MAX_ROWS", "a.csv.bz2"),
        ("MAX_LINE_CHARS", "a.jsonl.xz"),
        ("MAX_JSON_BYTES", "data.json"),
        ("MAX_WORKBOOK_BYTES", "a.xlsx"),
    ],
)
def test_a_file_past_a_limit_is_refused(limit, name, monkeypatch):
    save_workbook("a.xlsx", tasks=[["prompt", "answer"], *PAIRS])
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(gh.UsageError, match=r"over 1 |or 1 lines"):
        load(name, FILES.get(name))
