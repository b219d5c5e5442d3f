"""The remaining runs of a study get the defaults that its first runs had."""

import shutil
import tomllib
from pathlib import Path

from grpohub.settings.mix import make_mix
from grpohub.settings.plan import gather
from grpohub.studies.arms import Arms
from grpohub.studies.design import read_design
from grpohub.studies.old_defaults import old_defaults, with_defaults

FIXTURE = Path(__file__).parents[1] / "fixtures/dataset-2ffd439"
STUDY = """
question = "Does the schedule matter?"
seeds = [0, 1]
[settings]
model = "tiny"
steps = 1
envs.quiz = { name = "dataset", env = { path = "quiz.jsonl", held_out = 0.4 } }
[arms.begun]
optimizer.lr = 1e-4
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
    arms = Arms(design, gather())

    def next_run(arm):
        defaults = old_defaults(design, arms, Path("out")).get(arm, {})
        settings = make_mix((), with_defaults(arms.given(arm, 1), defaults)).settings
        return settings.optimizer.schedule, settings.optimizer.lr, settings.env["version"]

    assert next_run("begun") == ("linear", 1e-4, 2)
    shutil.copytree(FIXTURE / "run", "out/begun/seed-0")
    assert next_run("begun") == ("constant", 1e-4, 1)
    assert next_run("waiting") == ("constant", 1e-3, 1)
    assert next_run("cosine") == ("cosine", 1e-4, 1)


def test_a_study_that_began_before_a_model_was_tuned_keeps_its_adapter_and_optimizer():
    Path("study.toml").write_text(
        'question = "Which loss?"\nseeds = [0, 1]\nsettings.environment = "reverse-text"\n'
        'arms.a.algorithm.loss = "ppo"\narms.b.algorithm.loss = "cispo"\n'
        'measures.reward.metric = "eval/reward"\n'
    )
    design = read_design(Path("study.toml"))
    arms = Arms(design, gather())
    run = FIXTURE.with_name("format-1")
    shutil.copytree(run, "out/a/seed-0")
    defaults = old_defaults(design, arms, Path("out"))["b"]
    settings = make_mix((), with_defaults(arms.given("b", 1), defaults)).settings
    saved = tomllib.loads((run / "config.toml").read_text())
    assert settings.lora.targets == saved["lora"]["targets"]
    assert tuple(settings.optimizer.betas) == (0.9, 0.999)
