import json
import shutil
from functools import partial
from pathlib import Path

import pytest

import corpora
import letters
import torchrun
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.config.request import RunRequest
from grpohub.tools.study.arms import Arms
from grpohub.tools.study.design import read_design

RECIPES = Path(__file__).parents[2] / "docs/recipes/studies"
OUT = Path("runs/study")
TWINS = "[arms.a]\n[arms.b]\n"
VERDICT = """
[verdict]
supported = "low(b.score - a.score) > 0"
refuted = "high(b.score - a.score) < 0.05"
"""


@pytest.fixture
def write(llama):
    def write(text, steps=2):
        base = {"environment": f"{letters.__file__}:Letters", "model": llama, "steps": steps}
        Path("base.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in base.items()))
        Path("study.toml").write_text(f'base = "base.toml"\n{text}', encoding="utf-8")

    return write


@pytest.fixture
def study(cli, write):
    def run(text, *flags, steps=2, code=0):
        write(text, steps)
        result = cli("study", "study.toml", *flags)
        assert result.code == code, result.err
        return result

    return run


def results():
    return json.loads((OUT / "results.json").read_text())


@pytest.mark.long
def test_identical_arms_show_no_difference(study):
    shown = study(f"{TWINS}{VERDICT}[measures.score]\nmetric = 'reward/mean'").out
    a, b = results()["measures"]["score"].values()
    assert a["seeds"] == b["seeds"] and len(set(a["seeds"])) == 3
    assert b["difference"] == {"mean": 0, "low": 0, "high": 0, "finding": "no difference"}
    assert "no difference" in shown and "Verdict: refuted" in shown
    assert "no difference" in (OUT / "report.html").read_text(encoding="utf-8")


@pytest.mark.long
def test_a_planted_effect_is_found_on_the_same_weights_and_tasks(study, read_lines):
    arms = "[arms.a]\noptimizer.lr = 1e-9\n[arms.b]\n[measures.score]\nmetric = 'reward/mean'"
    quick = "[settings]\nrollout.max_turns = 1\nsampling.max_tokens = 1\neval.every = 0\n"
    shown = study(quick + arms + VERDICT, "--json", steps=20).out
    assert json.loads(shown) == results() and results()["verdict"] == "supported"
    assert results()["measures"]["score"]["b"]["difference"]["finding"] == "higher"

    def episode_field(arm, step, key):
        return [e[key] for e in read_lines(OUT / arm / f"seed-1/episodes/step-{step:06}.jsonl")]

    assert episode_field("a", 1, "messages") == episode_field("b", 1, "messages")
    assert episode_field("a", 20, "task_id") == episode_field("b", 20, "task_id")


def test_a_failed_gate_gives_void_and_changed_rules_are_flagged(study):
    text = f"seeds = 1\n{TWINS}{VERDICT}[gates]\n"
    shown = study(text + "moved = 'b.score > a.score'").out
    assert "does not hold" in shown and results()["verdict"] == "void"
    assert results()["stated_beforehand"]
    shown = study(text + "moved = 'b.score >= a.score'", "--resume").out
    assert results()["verdict"] == "inconclusive"  # one seed gives no interval
    assert "changed after a run had ended" in shown and not results()["stated_beforehand"]


def test_a_run_that_eval_patience_ends_counts_with_its_last_score(study, read_lines):
    text = f"seeds = 1\n{TWINS}[settings]\noptimizer.lr = 0\neval.every = 1\neval.patience = 1\n"
    text += "rollout.max_turns = 1\nbatch.prompts = 1\n"
    study(text, steps=9)
    last = read_lines(OUT / "a/seed-0/metrics.jsonl")[-1]
    assert (last["step"], results()["measures"]["score"]["a"]["seeds"]) == (
        1,
        [last["eval/reward"]],
    )
    longer = study(text, "--resume", "--set=eval.patience=2", steps=9, code=2)
    assert "eval.patience was 1 and is now 2" in " ".join(longer.err.split())


@pytest.mark.long
def test_an_interrupted_study_resumes_to_the_same_result(study, monkeypatch):
    text = f"seeds = [4, 7]\n{TWINS}[measures.score]\nmetric = 'entropy'"
    study(text, "--out", "whole")
    backward, calls = GradientAccumulator.backward, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return backward(*arguments)

    monkeypatch.setattr(GradientAccumulator, "backward", interrupted)
    assert "--resume" in study(text, code=130).err
    assert "add --resume" in study(text, code=2).err
    assert "lr was 'not set' and is now 0.5" in " ".join(
        study(text, "--resume", "--set", "optimizer.lr=0.5", code=2).err.split()
    )
    study(text, "--resume")
    assert results() == json.loads(Path("whole/results.json").read_text())
    assert len(calls) <= 10  # the finished run was not repeated


@pytest.mark.long
def test_a_study_is_summed_up_without_checkpoints_but_not_with_a_changed_run(study, cli):
    text = f"seeds = 2\n{TWINS}learner.prefix_tree = true\n[warm_up]\nsteps = 1\n"
    text += "[settings]\nenvironment = 'reverse-text'\neval.tasks = 2\nsampling.max_tokens = 2"
    study(text, steps=1)
    first, shorter = results(), partial(study, steps=1)
    assert cli("train", "--resume", "--out", OUT / "a/seed-1", "--steps", 2).code == 0
    assert "cannot be compared" in " ".join(shorter(text, "--resume", code=2).err.split())
    shutil.rmtree(OUT / "a/seed-1")
    shorter(text, "--resume")
    assert cli("train", "--resume", "--out", OUT / "a/seed-1", "--set=optimizer.lr=1").code == 0
    assert "another optimizer.lr" in " ".join(shorter(text, "--resume", code=2).err.split())
    shutil.rmtree(OUT / "a/seed-1")
    shorter(text, "--resume")
    for saved in [*OUT.glob("*/*/checkpoints"), OUT / "warm-up"]:
        shutil.rmtree(saved)
    for old, new in ("steps = 1", "steps = 2"), ("true", "false"):
        assert "other settings" in shorter(text.replace(old, new), "--resume", code=2).err
    shorter(text, "--resume")
    assert results() == first


def test_a_run_that_stops_voids_the_study_and_the_others_go_on(study):
    arms = "[arms.a]\nsampling = { lag = 1, max_kl = 1e-12 }\n[arms.b]\n"
    study(f"seeds = 1\n{arms}", steps=3, code=1)
    a, b = results()["measures"]["score"].values()
    assert a["mean"] is None and b["mean"] is not None
    assert results()["verdict"] == "void" and "staleness/kl" in results()["stopped"]["a/seed-0"]
    study(f"seeds = 1\n{arms}".replace("[arms.a]", "[arms.c]"), "--resume", steps=3, code=1)
    assert not results()["stated_beforehand"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "two or more tables"),
        ("[arms.a]", "at least 2"),
        (f"seeds = [1, 1]\n{TWINS}", "a seed twice"),
        (f"seeds = 1000000000000\n{TWINS}", "at most 100 runs"),
        (f"sedes = 2\n{TWINS}", "seeds"),
        ('[arms.a]\n[arms."../b"]', "cannot stand in a condition"),
        ("[arms.a]\n[arms.A]", "only by case"),
        (TWINS + "optimiser.lr = 1", "arms.b: "),
        (TWINS + "algorithm.advantage = 'grop'", "grpo"),
        (TWINS + "model = 'other'", "cannot differ between arms"),
        (TWINS + "eval.tasks = 2", "other tasks"),
        (TWINS + "env.size = 5\n[settings]\nenvironment = 'gridworld'", "other tasks"),
        (TWINS + "[settings]\ndifficulty.tasks = 4", "difficulty.file"),
        (TWINS + "lora.rank = 2\n[warm_up]", "the warm-up's adapter"),
        (TWINS + "[settings]\nseed = 1", "give `seeds`"),
        (TWINS + "[gates]\ng = 'c.score > 0'", "gates.g: there is no arm 'c'"),
        (TWINS + "[measures.m]\nmetric = 'entropy'\ntake = 'falls'", "go together"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(study, text, cause):
    assert cause in " ".join(study(text, code=2).err.split())
    assert not OUT.exists()


@pytest.mark.long
def test_a_study_runs_on_two_ranks(write):
    write(f"seeds = 1\n{TWINS}[measures.score]\nmetric = 'grad_norm'")
    torchrun.finish(torchrun.start("-m", "grpohub", "study", "study.toml"))
    a, b = results()["measures"]["score"].values()
    assert a["mean"] == b["mean"] > 0


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_recipe_passes_the_checks_before_a_start(hrm, recipe):
    design = read_design(recipe)
    assert design.question
    if "sec" not in recipe.stem:  # which needs its corpus
        Arms(design, RunRequest()).check()


@pytest.mark.long
def test_the_full_size_recipe_runs_with_a_tiny_model_and_corpus(cli, llama):
    config = Path(shutil.copytree(llama, "model"), "config.json")
    longer = json.loads(config.read_text()) | {"max_position_embeddings": 16384}
    config.write_text(json.dumps(longer))
    smaller = [f"env.corpus={corpora.prepared()}", "batch.prompts=1", "batch.group_size=3"]
    # A random model never curates, so only noise gives it something to learn from.
    smaller += ["sampling.max_tokens=1", "rollout.max_turns=1", "rewards.noise.std=0.1"]
    flags = [part for setting in smaller for part in ("--set", setting)]
    result = cli("study", RECIPES / "staleness-sec.toml", "--model", "model", "--json", *flags)
    assert result.code == 0, result.err
    kl = (found := json.loads(result.out))["measures"]["kl"]
    assert found["gates"]["stale"]["holds"] and found["verdict"] == "inconclusive"
    assert kl["tail_8"]["mean"] > 1e-10 > kl["dr_0"]["mean"]
    assert all(cells["tail_8"]["mean"] is not None for cells in found["measures"].values())
