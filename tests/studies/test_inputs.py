"""A study compares only runs that had the same inputs."""

import json
from pathlib import Path

import pytest

import grpohub as gh
from grpohub.runs.changes import Change, ChangedInput
from grpohub.tools.study.inputs import check_same_inputs


def finished(name, base="w", tasks="t", code="c", release="r"):
    run = Path(name)
    run.mkdir()
    inputs = {
        "tasks": {"quiz": {"train": {"count": 3, "digest": tasks}}},
        "code": {"environment": {"files": {"quiz.py": code}, "bundled": release}},
    }
    (run / "run.json").write_text(json.dumps({"inputs": inputs, "base_weights": {"digest": base}}))
    (run / "config.toml").write_text("steps = 1\n")
    (run / "metrics.jsonl").write_text('{"step": 1}\n')
    return run


@pytest.mark.parametrize(
    ("key", "name"),
    [("base", "their base weights"), ("tasks", "the train tasks"), ("code", "their code in quiz")],
)
def test_seeds_of_an_arm_with_other_inputs_are_refused(key, name):
    with pytest.raises(gh.UsageError, match=f"one and two differ in {name}"):
        check_same_inputs([[finished("one"), finished("two", **{key: "other"})]])


def test_arms_may_word_their_tasks_differently_but_share_their_weights():
    first = finished("one")
    check_same_inputs([[first], [finished("two", tasks="reworded")]])
    with pytest.raises(gh.UsageError, match="base weights"):
        check_same_inputs([[first], [finished("three", base="other")]])


def test_an_upgrade_and_a_run_without_records_pass_but_an_edit_in_mid_run_does_not():
    runs = [finished("one"), finished("two", tasks="reworded", release="next"), finished("old")]
    Path("old/run.json").write_text("{}")

    def resumed(is_upgrade):
        inputs = {"environment": ChangedInput(changed=[], alters_score=True, is_upgrade=is_upgrade)}
        change = Change(step=1, settings={}, inputs=inputs, alters_score=True)
        Path("one/changes.jsonl").write_text(change.model_dump_json() + "\n")

    resumed(is_upgrade=True)
    check_same_inputs([runs])
    resumed(is_upgrade=False)
    with pytest.raises(gh.UsageError, match="after step 1 its environment has changed"):
        check_same_inputs([runs])
