"""Evaluating a whole file or a named split, and saying so when rows are left out."""

import json
from pathlib import Path

import polars as pl
import pytest

import grpohub as gh

ROWS = [{"question": f"{n}+1?", "answer": str(n + 1)} for n in range(70)]


@pytest.fixture
def evaluate(cli):
    """The number of tasks that `grpohub eval` scored, and its log."""
    pl.DataFrame(ROWS).write_csv("test.csv")

    def run(*settings):
        flags = [f"--set={setting}" for setting in settings]
        result = cli("eval", "dataset", "--solve", "--json", *flags)
        assert result.code == 0, result.err
        return json.loads(result.out)["tasks"], result.err

    return run


@pytest.mark.parametrize(
    "settings", [["env.eval_path=test.csv"], ["env.path=test.csv", "env.held_out=1"]]
)
def test_a_file_is_evaluated_whole_and_leaves_nothing_to_train_on(settings, evaluate, cli):
    assert evaluate(*settings) == (70, "")
    flags = [f"--set={setting}" for setting in settings]
    assert "one of 70 to evaluate on" in cli("info", "dataset", *flags).out
    assert "nothing to train on" in cli("check", "dataset", *flags).err


def test_the_log_names_the_settings_that_leave_rows_out(evaluate):
    count, log = evaluate("env.path=test.csv")
    assert f"{count} of the 70 rows" in log
    assert "env.held_out=1" in log
    count, log = evaluate("env.eval_path=test.csv", "eval.tasks=5")
    assert count == 5
    assert "5 of 70 held-out tasks. To use them all: --set eval.tasks=70" in log


def test_a_whole_file_can_be_evaluated_in_a_mix(cli):
    pl.DataFrame(ROWS).write_csv("test.csv")
    flag = "--set=envs.dataset.env.eval_path=test.csv"
    shown = cli("eval", "dataset", "reverse-text", "--solve", flag).out
    assert "dataset, on 70 held-out tasks" in shown


def test_any_split_is_evaluated_without_reading_the_others():
    Path("hub").mkdir()
    pl.DataFrame(ROWS).write_parquet("hub/test.parquet")
    assert len(gh.make("dataset", path="hub", eval_split="test").tasks("eval")) == 70
    assert len(gh.make("dataset", eval_path="hub").tasks("eval")) == 70
    Path("hub/train.parquet").write_text("broken")
    assert len(gh.make("dataset", path="hub", split="test", held_out=1).tasks("eval")) == 70
    with pytest.raises(gh.UsageError, match="no split 'dev', only 'train', 'test'"):
        gh.make("dataset", path="hub", eval_split="dev").tasks("eval")


def test_a_folder_from_save_to_disk_is_read_unless_its_pictures_would_go_unseen():
    import datasets

    table = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(validation=table).save_to_disk("saved")
    assert len(gh.make("dataset", path="saved", eval_split="validation").tasks("eval")) == 70
    scans = [{"bytes": b"undecodable", "path": None}] * 70
    table.add_column("scan", scans).cast_column("scan", datasets.Image()).save_to_disk("scans")
    with pytest.raises(gh.UsageError, match="would not see the pictures in 'scan'"):
        gh.make("dataset", path="scans").tasks("train")
