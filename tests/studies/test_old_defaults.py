"""The remaining runs of a study get the defaults that its first runs had."""

import shutil
from pathlib import Path

from grpohub.config.request import RunRequest
from grpohub.config.resolve import resolve
from grpohub.tools.study.arms import Arms
from grpohub.tools.study.design import read_design
from grpohub.tools.study.old_defaults import old_defaults, with_defaults

FIXTURE = Path(__file__).parents[1] / "fixtures/dataset-2ffd439"
STUDY = """
question = "Does the schedule matter?"
seeds = [0, 1]
[settings]
model = "tiny"
steps = 1
envs.quiz = { name = "dataset", env = { path = "quiz.jsonl", held_out = 0.4 } }
[arms.begun]
optimizer.clip = 1.0
[arms.waiting]
optimizer.lr = 1e-3
[arms.cosine]
optimizer.schedule = "cosine"
[measures.reward]
metric = "eval/reward"
"""


def test_runs_that_follow_a_released_one_get_its_schedule_and_its_prompts():
    shutil.copy(FIXTURE / "quiz.jsonl", ".")
    Path("study.toml").write_text(STUDY)
    design = read_design(Path("study.toml"))
    arms = Arms(design, RunRequest())

    def next_run(arm):
        defaults = old_defaults(design, arms, Path("out")).get(arm, {})
        settings = resolve(with_defaults(arms.request(arm, 1), defaults)).settings
        return settings.optimizer.schedule, settings.optimizer.lr, settings.env["version"]

    assert next_run("begun") == ("linear", 2e-4, 3)
    shutil.copytree(FIXTURE / "run", "out/begun/seed-0")
    assert next_run("begun") == ("constant", 1e-4, 1)
    assert next_run("waiting") == ("constant", 1e-3, 1)
    assert next_run("cosine") == ("cosine", 1e-4, 1)
