"""A report's table leaves out the evaluations that the trainer left out."""

from pathlib import Path

import pytest

from grpohub.tools.report.loading import load_families
from grpohub.tools.report.summary import summarise
from report.run_folders import new_run, reply


@pytest.mark.parametrize(
    ("last", "best_step"),
    [
        ({"sea": [1, None, None]}, 0),
        ({"sea": [1, 1, None, None]}, 1),
        ({"sea": [1, 1, 1], "sky": [1, None, None]}, 0),
    ],
)
def test_a_mostly_unscored_evaluation_is_not_the_best(last, best_step):
    with new_run() as folder:
        folder.add_metrics({"step": 0, "eval/reward": 0.5, "eval/unscored": 0})
        folder.add_metrics({"step": 1, "eval/reward": 1.0, "eval/unscored": 2})
        groups = [(env, [reply("a", r) for r in rewards]) for env, rewards in last.items()]
        folder.add_evaluation(1, groups)
    (family,) = load_families([Path("run")])
    summary = summarise(family.runs[0])
    assert (summary.best.step, summary.has_earlier_scores) == (best_step, False)
