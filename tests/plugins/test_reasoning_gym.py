"""Against the real reasoning-gym."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import grpohub as gh

FOLDER = Path(__file__).parents[2] / "plugins/reasoning-gym"


@pytest.fixture
def bridge(install, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    install("bridge", "[grpohub.envs]\nreasoning-gym: = grpohub_reasoning_gym:family\n")
    return __import__("grpohub_reasoning_gym")


def test_a_task_passes_the_check_and_partial_credit_is_opt_in(bridge):
    assert gh.check("reasoning-gym:gcd").findings == []
    for partial, wordy in ((False, 0), (True, 0.5)):
        env = gh.make("reasoning-gym:word_sequence_reversal", partial=partial)
        task = env.tasks("eval")[0]
        replies = [f"So: <answer>{task.answer}</answer>", task.answer, task.answer * 2]
        replies.append(f"<answer>x</answer><answer>{task.answer}</answer>")
        assert [gh.play(env, task, [reply]).reward for reply in replies] == [1, 1, wordy, 0]


@pytest.mark.parametrize("name", ["complex_arithmetic", "game_of_life_halting"])
def test_scorers_that_would_pay_for_nonsense_do_not(name, bridge):
    env = gh.make(f"reasoning-gym:{name}")
    for task in env.tasks("eval")[:4]:
        assert [gh.play(env, task, [x]).reward for x in (task.answer, "nan", "qzx")] == [1, 0, 0]


def test_the_splits_share_no_question_even_where_there_are_few(bridge):
    options = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
    env = gh.make("reasoning-gym:chain_sum", options=options)
    train, held_out = ({t.prompt for t in env.tasks(split)[:256]} for split in ("train", "eval"))
    assert len(held_out) < 60 and not train & held_out


def test_a_scorer_that_runs_the_reply_needs_consent_and_is_contained(bridge, cli):
    done = cli("eval", "reasoning-gym:spiral_matrix", "--solve")
    assert done.code == 2 and "no sandbox" in done.err
    env = gh.make("reasoning-gym:spiral_matrix", allow_code=True)
    task = env.tasks("eval")[0]
    replies = ["__import__('os')._exit(3)", task.answer]
    assert [gh.play(env, task, [reply]).reward for reply in replies] == [0, 1]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gdc", "try gcd"), ("composite", "name several"), ("gcd --set env.options.x=1", "min_value")],
)
def test_mistakes_name_the_fix(bridge, cli, name, message):
    done = cli("info", *f"reasoning-gym:{name}".split())
    assert done.code == 2 and message in done.err


@pytest.mark.long
def test_tasks_do_not_depend_on_the_hash_seed():
    code = "import grpohub_reasoning_gym as g; print(g.family('ransom_note')().tasks('eval')[:4])"
    variables = ({**os.environ, "PYTHONHASHSEED": n, "PYTHONPATH": str(FOLDER)} for n in "12")
    one, two = (subprocess.check_output([sys.executable, "-c", code], env=v) for v in variables)
    assert one == two and b"ransom" in one


@pytest.mark.slow
def test_every_task_that_the_readme_does_not_list_loads_runs_and_scores(bridge):
    listed, working = (FOLDER / "README.md").read_text().partition("## Other tasks")[2], 0
    for name in (name for name in bridge.DATASETS if f"`{name}`" not in listed):
        env = gh.make(f"reasoning-gym:{name}", allow_code=True)
        for task in (env.tasks("train")[0], env.tasks("eval")[0]):
            scores = [gh.play(env, task, [reply]).reward for reply in (str(task.answer), "qzx")]
            assert scores == [1, 0], name
        working += 1
    assert working >= 90
