"""A large dataset's rows lie on disk, where the next start finds them."""

import datetime
import decimal
import hashlib
import json
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tracemalloc
from collections import Counter
from fractions import Fraction
from pathlib import Path

import datasets
import PIL.Image
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

import grpohub as gh
from grpohub.app.conversations import read_conversations
from grpohub_dataset import cache_folder, frames, hub, limits, task_table
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.readers import RowSource
from grpohub_dataset.row_parser import RowParser

FILLER = "Some words that give the prompt a realistic length. " * 6


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, tmp_path):
    """A few hundred rows count as a large dataset."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(limits, "BATCH_BYTES", 50_000)
    monkeypatch.setattr(limits, "RECORD_BATCH_BYTES", 5_000)
    monkeypatch.setattr(task_table, "BLOCK_ROWS", 64)


@pytest.fixture
def parsed(monkeypatch):
    """The names of the sources whose rows were parsed."""
    names, parse = [], RowParser.parse

    def spy(self, name, *others):
        names.append(name)
        return parse(self, name, *others)

    monkeypatch.setattr(RowParser, "parse", spy)
    return names


def rows(count, **columns):
    return [{"prompt": f"{FILLER}{n}", "answer": n % 2, **columns} for n in range(count)]


def write(table, name="rows.jsonl"):
    if name.endswith(".jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in table))
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(table, indent=1))
    elif name.endswith(".csv"):
        pl.DataFrame(table).write_csv(name)
    elif name.endswith(".parquet"):
        pl.DataFrame(table).write_parquet(name, compression="uncompressed")
    else:
        datasets.Dataset.from_list(table).save_to_disk(name)
    return name


def tasks(split="train", **options):
    return gh.make("dataset", **options).tasks(split)


def kept():
    return sorted(cache_folder.cache_folder().glob("*"))


def test_ids_splits_and_digests_are_those_that_released_runs_have():
    table = [{"prompt": f"{FILLER}{' ' * (n % 3)}\n{n % 300}", "answer": n} for n in range(500)]
    table += rows(100) + rows(50)
    copies = Counter()
    expected = {"train": [], "eval": []}
    for row in table:
        key = hashlib.blake2b(" ".join(row["prompt"].split()).encode(), digest_size=8).hexdigest()
        copies[key] += 1
        name = f"{key}-{copies[key]}" if copies[key] > 1 else key
        task = gh.Task(name, row["prompt"], str(row["answer"]), {"answer": row["answer"]})
        expected["eval" if int(key, 16) < 0.1 * 2**64 else "train"].append(task)
    for options in ({"path": write(table)}, {"path": "rows.jsonl"}, {"rows": table}):
        env = gh.make("dataset", **options)
        assert {split: list(env.tasks(split)) for split in expected} == expected
        assert env.tasks("train").fingerprint == "ec6cb7da125332f964103026ae6aaab3"
    assert repr(env.config.rows) == "650 rows c7e82e0bbc62ec75"
    others = write(table[::2], "test.jsonl")
    left = tasks(path="rows.jsonl", eval_path=others)
    evaluated = {tuple(row["prompt"].split()) for row in table[::2]}
    assert [task.prompt for task in left] == [
        row["prompt"] for row in table if tuple(row["prompt"].split()) not in evaluated
    ]


@pytest.mark.parametrize("source", [".json", ".csv", ".parquet", "hub", "choices", "object"])
def test_a_further_row_takes_almost_no_memory(source, monkeypatch):
    monkeypatch.setattr(hub, "BATCH_ROWS", 100)
    monkeypatch.setattr(task_table, "BLOCK_ROWS", 500)

    def peak(count):
        columns = {"choices": ["owl", "eel"]} if source == "choices" else {}
        # Rows with ids are not counted by their prompts, which has its own test.
        table = [row | {"id": n} for n, row in enumerate(rows(count, **columns))]
        if source == "object":
            options = {"rows": datasets.Dataset.from_list(table)}
        else:
            options = {"path": write(table, f"{count}{'.jsonl' if columns else source}")}
        tracemalloc.start()
        try:
            assert len(tasks("eval", held_out=1, **options)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(200)  # The imports are not counted.
    assert peak(1500) - peak(500) < 1000 * 40


def test_counting_repeated_prompts_takes_a_few_bytes_for_each():
    counter = task_table._CopyCounter()
    digests = [b"ab" + hashlib.sha256(str(n).encode()).digest()[:6] for n in range(2000)]
    tracemalloc.start()
    assert all(counter.add(digest) == 1 for digest in digests)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 16 * len(digests)
    assert [counter.add(digests[7]) for _ in range(300)] == list(range(2, 302))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_reading_a_mapped_table_leaves_few_of_its_pages_in_memory(monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BYTES", 1_000_000)
    table = datasets.Dataset.from_dict({"prompt": [f"{n:5000}" for n in range(4000)]})
    with monkeypatch.context() as patch:
        patch.setattr(datasets.config, "DEFAULT_MAX_BATCH_SIZE", 10)
        table.save_to_disk("saved")

    def resident_kb():
        lines = Path("/proc/self/smaps").read_text().partition(f"{Path.cwd()}/saved/data")[2]
        return int(lines.partition("Rss:")[2].split()[0])

    mapped = hub.load_hub("saved", None, "train", may_lack_subset=False)
    assert len(mapped.data.to_batches()) == 400 and resident_kb() < 2500
    shuffled = mapped.shuffle(seed=0)
    assert sorted(int(row["prompt"]) for row in hub.rows_of_dataset(shuffled)) == list(range(4000))
    assert resident_kb() < 2500
    # A table that is in memory has nothing to give back, and must stay as it is.
    assert [int(row["prompt"]) for row in hub.rows_of_dataset(table)] == list(range(4000))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[ROW,\r\n ROW , ROW]\n",
        "ROW\n\nROW ROW\n",
        '{"data": [ROW, ROW]}',
        "[ROW, ROW]\n[ROW]",
        "[ROW, 12345, ROW]",
        "[ROW, ROW,]",
        "[ROW, ROW",
        "ROW\nROW\n{",
    ],
)
def test_a_large_json_file_gives_the_rows_and_errors_of_a_small_one(text, monkeypatch):
    row = '{"prompt": "größer, \\"]\\"",\n"answer": 1.50}'
    Path("a.json").write_bytes(text.replace("ROW", row).encode())

    def read():
        source = RowSource(ColumnNames("prompt", "answer"), "utf-8", None).open("a.json", "train")
        try:
            return [(place, values, values["answer"].text) for place, values, _ in source.rows()]
        except gh.UsageError as error:
            return str(error)

    whole = read()
    monkeypatch.setattr(limits, "BATCH_BYTES", 50)
    assert read() == whole


def test_a_streamed_parquet_file_gives_the_values_of_a_small_one(monkeypatch):
    moment = datetime.datetime(2024, 3, 1, 12, 30, 1, 5000)
    columns = {
        "f32": pa.array([0.1, None], pa.float32()),
        "u64": pa.array([2**63, 1], pa.uint64()),
        "category": pa.array(["x", "y"]).dictionary_encode(),
        "decimal": [decimal.Decimal("1.50"), None],
        "date": [moment.date(), None],
        "time": [moment.time(), None],
        "seconds": pa.array([moment, None]).cast(pa.timestamp("s"), safe=False),
        "zoned": pa.array([moment, None], pa.timestamp("ns", "Europe/Oslo")),
        "duration": [datetime.timedelta(days=1), None],
        "bytes": pa.array([b"ab", b"cd"], pa.binary(2)),
        "nested": [[{"a": [1.5], "b": None}], []],
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
        "null": [None, None],
    }
    pyarrow.parquet.write_table(pa.table(columns), "arrow.parquet")
    pyarrow.parquet.write_table(pa.table(columns), "plain.parquet", store_schema=False)
    pl.read_parquet("arrow.parquet").write_parquet("polars.parquet")
    pl.DataFrame({"n": [1, 2]}, {"n": pl.Int128}).write_parquet("wide.parquet")
    pyarrow.parquet.write_table(pa.table({"": [1, 2]}), "unnamed.parquet")
    decimals = pa.array(columns["decimal"], pa.decimal256(9, 2))
    pyarrow.parquet.write_table(pa.table({"n": decimals}), "decimal.parquet")
    spark = pa.table({"end": [moment.replace(year=9999), None]})
    pyarrow.parquet.write_table(spark, "spark.parquet", flavor="spark", store_schema=False)
    for name in Path().glob("*.parquet"):
        monkeypatch.setattr(hub, "BATCH_ROWS", 2)
        whole = list(frames.read_parquet(name))
        monkeypatch.setattr(hub, "BATCH_ROWS", 1)
        assert repr(list(frames.read_parquet(name))) == repr(whole)
    text = pa.array([b"a", b"\xff"]).view(pa.string())
    pyarrow.parquet.write_table(pa.table({"text": text}), "latin.parquet")
    with pytest.raises(gh.UsageError, match=r"cannot read latin\.parquet.*UTF"):
        list(frames.read_parquet(Path("latin.parquet")))


@pytest.mark.parametrize("name", ["rows.jsonl", "hub"])
def test_the_next_start_parses_no_row_and_gives_the_same_warnings(name, parsed, caplog):
    write(rows(300, answer=[1, 2], context="Owls fly."), name)
    with caplog.at_level(logging.ERROR, "grpohub.dataset"):
        first = list(tasks(path=name))
    with caplog.at_level(logging.INFO, "grpohub.dataset"):
        assert list(tasks(path=name)) == first
    assert len(parsed) == 1
    assert "1: the answer is a list" in caplog.text and "include 'context'" in caplog.text
    (file,) = kept()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_other_content_other_options_or_a_damaged_copy_are_read_anew():
    file = Path(write(rows(300)))
    assert tasks("eval", path=file.name, held_out=1)[1].answer == "1"
    before = file.stat()
    file.write_text(file.read_text().replace('"answer": 1', '"answer": 7'))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tasks("eval", path=file.name, held_out=1)[1].answer == "7"
    assert tasks("eval", path=file.name, held_out=1, any_of=True)[1].answer == ("7",)
    for copy in kept():
        copy.write_bytes(copy.read_bytes()[:-100])
    assert tasks("eval", path=file.name, held_out=1)[1].answer == "7"


def test_a_file_that_changes_while_it_is_read_is_not_kept(monkeypatch):
    write(rows(300))
    parse = RowParser.parse

    def change_first(*arguments):
        write(rows(301))
        return parse(*arguments)

    monkeypatch.setattr(RowParser, "parse", change_first)
    assert len(tasks("eval", path="rows.jsonl", held_out=1)) == 301
    assert kept() == []


def test_a_picture_in_a_file_is_read_at_each_start_and_goes_with_its_task():
    PIL.Image.new("L", (2, 2)).save("a.png")
    before = tasks(path=write(rows(300, image="a.png"))).fingerprint
    PIL.Image.new("L", (3, 3)).save("a.png")
    found = tasks(path="rows.jsonl")
    assert found.fingerprint != before and kept() == []
    message = pickle.dumps(found[0])
    assert pickle.loads(message) == found[0]
    picture = Path("a.png").read_bytes()
    Path("a.png").unlink()  # Another machine does not have it.
    assert pickle.loads(message).prompt[0]["content"][0]["image"] == picture


def test_a_bad_row_leaves_no_file_and_a_small_dataset_writes_none():
    with pytest.raises(gh.UsageError, match="line 301: the answer is empty"):
        tasks(path=write([*rows(300), {"prompt": "a", "answer": ""}]))
    assert len(tasks("eval", path=write(rows(20)), held_out=1)) == 20
    assert kept() == []


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_killed_start_leaves_a_draft_that_a_later_one_deletes(has_cache, monkeypatch, tmp_path):
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    if not has_cache:
        Path("cache").write_text("This is no folder.")
    script = (
        "import os\nfrom grpohub_dataset.records import RecordFile\n"
        "with RecordFile() as file:\n"
        f"    file['rows'].append(bytes(20_000_000))\n    os.kill(os.getpid(), {signal.SIGKILL:d})"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    (draft,) = kept() if has_cache else Path("scratch").iterdir()
    monkeypatch.setattr(cache_folder, "DRAFT_SECONDS", 0)
    assert len(tasks("eval", path=write(rows(300)), held_out=1)) == 300
    assert not draft.exists()
    assert len(kept()) == has_cache and list(Path("scratch").iterdir()) == []


def test_a_file_that_a_run_has_open_is_not_replaced():
    """Over NFS, a run on another machine could not read it any more."""
    first = gh.make("dataset", rows=rows(300))
    (file,) = kept()
    inode = file.stat().st_ino
    second = gh.make("dataset", rows=rows(300))
    assert kept() == [file] and file.stat().st_ino == inode
    assert list(pickle.loads(pickle.dumps(second)).tasks("eval")) == list(first.tasks("eval"))


def test_rows_are_copied_at_once_and_a_few_never_reach_the_disk():
    table = rows(20)
    env = gh.make("dataset", rows=table, held_out=1)
    table.pop()["answer"] = table[0]["answer"] = "changed"
    copy = pickle.loads(pickle.dumps(env))
    assert [task.answer for task in copy.tasks("eval")] == ["0", "1"] * 10
    assert kept() == []


def test_a_value_whose_class_has_changed_is_read_anew(monkeypatch):
    table = rows(300, answer=Fraction(1, 2))
    assert tasks(rows=table)[0].answer == "1/2"
    monkeypatch.setattr(Fraction, "__str__", lambda self: "half")
    assert tasks(rows=table)[0].answer == "half"


def test_the_cache_drops_its_oldest_files_but_none_that_is_in_use(monkeypatch):
    in_use = tasks("eval", path=write(rows(300)), held_out=1)
    (held,) = kept()
    for name, age in (("old", 2), ("new", 1), (held.stem, 3)):
        file = cache_folder.kept_file(name)
        if file != held:
            file.write_bytes(bytes(1000))
        os.utime(file, (0, file.stat().st_mtime - age))
    monkeypatch.setattr(limits, "MAX_CACHE_BYTES", 1500)
    tasks(path=write(rows(301)))
    names = {file.stem for file in kept()}
    assert len(names) == 3 and {"new", held.stem} < names
    shutil.rmtree(cache_folder.cache_folder())
    assert [task.prompt for task in in_use] == [row["prompt"] for row in rows(300)]


def test_an_environment_is_pickled_without_its_rows(parsed):
    for options in ({"path": write(rows(300))}, {"rows": rows(300)}):
        env = gh.make("dataset", **options)
        expected = list(env.tasks("train"))
        message = pickle.dumps(env)
        assert len(message) < 3000
        parsed.clear()
        worker = pickle.loads(message)
        assert worker.reset(options={"task": expected[0]})[0] == expected[0].prompt
        assert parsed == []
        assert list(worker.tasks("train")) == expected
    shutil.rmtree(cache_folder.cache_folder())
    with pytest.raises(gh.UsageError, match="given to another process"):
        pickle.loads(message).tasks("train")


def test_sft_data_lies_on_disk_and_is_kept_too(parsed):
    table = rows(2000)
    table[700]["prompt"] += " This is the longest."
    read_conversations(Path(write(table)))
    tracemalloc.start()
    conversations = read_conversations(Path("rows.jsonl"))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(conversations) == 2000 and len(parsed) == 1
    assert conversations.longest()[0]["content"] == table[700]["prompt"]
    assert held < 2000 * 40
