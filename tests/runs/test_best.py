"""Whether a run's best evaluation is clearly better than a later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from grpohub.errors import UsageError
from grpohub.runs import checkpoints
from grpohub.runs.best import find_fall
from grpohub.runs.changes import Change
from grpohub.runs.checkpoints import Best, State, Training
from grpohub.runs.names import find_step
from grpohub.runs.score_gaps import Score, paired_p_value

RUN = Path("run")
HARD_AND_EASY = np.linspace(0.1, 0.8, 8)


def write_run(scores, saved=None, config="", **fields):
    """`scores` has each evaluated step's rewards by task, and `saved` the checkpoints' steps."""
    shutil.rmtree(RUN, ignore_errors=True)
    (RUN / "eval").mkdir(parents=True)
    (RUN / "run.json").write_text('{"format": 1}')
    (RUN / "config.toml").write_text(config)
    rows = []
    for step, rewards in scores.items():
        lines = [
            {"env": "ab"[n % 2], "group": n, "task_id": str(n), "reward": float(reward)}
            for n, reward in enumerate(rewards)
        ]
        write_lines(f"eval/step-{step:06d}.jsonl", lines)
        stderr = np.std(rewards, ddof=1) / len(rewards) ** 0.5
        rows.append({"step": step, "eval/reward": np.mean(rewards), "eval/stderr": stderr})
    write_lines("metrics.jsonl", rows)
    for step in [step for step in scores if step] if saved is None else saved:
        top = max((row for row in rows if row["step"] <= step), key=lambda row: row["eval/reward"])
        best = Best(step=top["step"], reward=top["eval/reward"])
        known = {"best": best, "evaluations": [{"tasks": len(rewards)}]}
        training = Training(evaluations_since_best=0, **known | fields)
        (folder := checkpoints.path_of(RUN, step)).mkdir(parents=True)
        state = State(step=step, base="model", training=training)
        (folder / "state.json").write_text(state.model_dump_json())


def write_lines(name, rows):
    (RUN / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def steps_of(fall):
    return fall and (fall.best.step, fall.later.step)


def test_the_paired_test_is_students():
    # Student's sleep data, for which R's t.test(paired = TRUE) gives a two-sided 0.002833.
    first = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    second = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    write_run({1: first, 2: second})
    scores = Score(1, 2.33, None), Score(2, 0.75, None)
    assert paired_p_value(RUN, "eval/reward", *scores) == pytest.approx(0.002833 / 2, rel=1e-3)


def test_a_mix_counts_each_environment_by_its_weight():
    # The tasks of `a` lose 1, 2 and 3, and those of `b` all lose 2, so t = 2 / (0.25 / sqrt(3)).
    write_run({1: [1, 2, 2, 2, 3, 2], 2: [0] * 6}, config="envs.a.weight = 1\nenvs.b.weight = 3")
    t = 8 * 3**0.5
    found = paired_p_value(RUN, "eval/reward", Score(1, 2, None), Score(2, 0, None))
    assert found == pytest.approx(0.5 - t / (2 * (2 + t * t) ** 0.5))


def test_pairing_finds_a_small_fall_and_a_large_one_needs_no_episodes():
    small = {0: HARD_AND_EASY, 1: HARD_AND_EASY + 0.1, 2: HARD_AND_EASY * 1.05}
    for scores, unpaired in ((small, None), (small | {2: HARD_AND_EASY / 10}, (1, 2))):
        write_run(scores)
        assert steps_of(find_fall(RUN)) == (1, 2)
        file = RUN / "eval/step-000001.jsonl"
        file.write_text(file.read_text()[:-100])
        assert steps_of(find_fall(RUN)) == unpaired
        shutil.rmtree(RUN / "eval")
        assert steps_of(find_fall(RUN)) == unpaired


@pytest.mark.long
def test_the_luckiest_of_many_equal_evaluations_is_no_fall():
    random = np.random.default_rng(0)
    alarms = 0
    for _ in range(100):
        write_run({step: random.random(32) < 0.5 for step in range(20)}, saved=[19])
        alarms += find_fall(RUN) is not None
    assert alarms <= 4


def test_two_tasks_that_flip_are_no_fall():
    write_run({0: [1, 1], 1: [0, 0]})
    assert find_fall(RUN) is None


@pytest.mark.parametrize(
    ("means", "saved", "said"),
    [
        ({0: 0.1, 2: 0.9, 4: 0.2}, [2, 5], "step 5, but its held-out reward fell from 0.900 at"),
        ({0: 0.9, 2: 0.2}, [2], "The best is the model that the run started from"),
        # These runs are running, and have not saved the weights that fell.
        ({0: 0.1, 2: 0.9, 4: 0.2}, [2], None),
        ({0: 0.1, 2: 0.9, 4: 0.9, 6: 0.2}, [2, 4], None),
    ],
)
def test_loading_the_newest_warns_only_if_those_weights_fell(means, saved, said, caplog):
    write_run({step: HARD_AND_EASY - 0.45 + mean for step, mean in means.items()}, saved)
    assert find_step(RUN).step == saved[-1]
    assert find_fall(RUN).later.step == max(means)
    assert (said in caplog.text and "run:best" in caplog.text) if said else not caplog.text


def test_a_run_can_fall_before_its_first_checkpoint():
    write_run({0: HARD_AND_EASY, 5: HARD_AND_EASY - 0.5}, saved=[])
    assert (steps_of(find_fall(RUN)), find_step("run:best").step) == ((0, 5), 0)


def test_a_constant_reward_does_not_make_the_starting_model_the_best():
    write_run({0: [1, 1], 5: [1, 1]}, evaluations=[{"tasks": 2}] * 2)
    with pytest.raises(UsageError, match="give every task the same eval/reward"):
        find_step("run:best")


def test_scores_from_before_and_after_a_change_are_not_compared():
    scores = {0: HARD_AND_EASY, 1: HARD_AND_EASY + 5, 2: HARD_AND_EASY / 10}
    change = Change(step=1, settings={}, alters_score=True).model_dump()

    def fall_after_change(saved, **fields):
        write_run(scores, saved, **fields)
        write_lines("changes.jsonl", [change])
        return find_fall(RUN)

    def rescored(reward):
        first = {"tasks": 8, "stderr": 0.01}
        best = None if reward is None else Best(step=1, reward=reward)
        return fall_after_change([1, 2], best=best, evaluations=[first], changes=1, scored_since=1)

    assert fall_after_change([1]) is None
    assert rescored(0.05) is None
    assert rescored(0.5).best == (1, 0.5, 0.01)
    assert rescored(None) is None
    with pytest.raises(UsageError, match="no scored evaluation since a resume altered its scores"):
        find_step("run:best")
