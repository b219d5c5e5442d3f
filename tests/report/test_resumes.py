"""What a report says of a run's resumes."""

from pathlib import Path

from grpohub.runs.changes import Change, ChangedInput
from grpohub.tools.report.loading import load_families
from grpohub.tools.report.summary import summarise
from report.run_folders import new_run


def test_changed_code_is_listed_and_a_resume_that_only_brought_a_secret_is_not():
    edited = ChangedInput(changed=["its code in mine.py"], alters_score=True)
    changes = [
        Change(step=1, settings={}, alters_score=False, unsaved=["env.api_key"]),
        Change(step=2, settings={}, inputs={"rewards.mine": edited}, alters_score=True),
    ]
    with new_run() as folder:
        folder.set_changes(changes)
    (family,) = load_families([Path("run")])
    expected = "After step 2: rewards.mine has changed: its code in mine.py."
    assert summarise(family.runs[0]).resumes == [expected]


def test_the_best_counts_from_the_resume_that_chose_its_metric():
    chosen = {"checkpoint.metric": {"old": "eval/reward", "new": "eval/solved"}}
    with new_run(settings='checkpoint.metric = "eval/solved"\n') as folder:
        folder.set_changes([Change(step=1, settings=chosen, alters_score=False)])
        for step, solved in enumerate((0.9, 0.5, 0.7, 0.6)):
            folder.add_metrics({"step": step, "eval/reward": step, "eval/solved": solved})
    (family,) = load_families([Path("run")])
    assert summarise(family.runs[0]).best.step == 2
