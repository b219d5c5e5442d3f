import pytest

import grpohub as gh
from grpohub.evaluation.metrics import evaluation_metrics, summarise
from grpohub.types.trajectory import Trajectory, TrajectoryGroup


def group(*rewards):
    task = gh.Task("1", "?")
    episodes = [
        gh.Episode(task, [], reward=r, rewards={"x": r}, metrics={"reward": 9}) for r in rewards
    ]
    return TrajectoryGroup("env", list(map(Trajectory, episodes)))


def test_mean_standard_error_and_best_of_k_equal_values_worked_by_hand():
    evaluation = summarise([group(0, 1), group(None, 2), group(3, 4), group(None, None)])
    assert (evaluation.reward, evaluation.rewards) == (2, {"x": 2})
    assert evaluation.stderr == pytest.approx(1.5 / 3**0.5)
    assert evaluation.best_of_k == pytest.approx(7 / 3)
    assert (evaluation.tasks, evaluation.draws, evaluation.unscored) == (4, 2, 3)
    assert evaluation_metrics(evaluation)["eval/reward"] == 2
