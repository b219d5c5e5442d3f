import pytest

import grpohub as gh
from configs import spec_of
from grpohub.training.advice import Advice
from grpohub.types.trajectory import Trajectory, TrajectoryGroup
from letters import Letters

HEALTHY = {
    "rewards": [[0, 1]] * 4,
    "entropy": 2.0,
    "episodes/cut_off": 0.1,
    "rewards/legibility": 1,
}


def warnings_for(steps, caplog):
    settings = {"steps": 100, "rewards.legibility.weight": 0}
    advice = Advice(spec_of(Letters, settings=settings), named=True)
    for step in ({**HEALTHY, **changes} for changes in steps):
        episodes = [
            [gh.Episode(gh.Task("t", "?"), [], reward=r) for r in g] for g in step["rewards"]
        ]
        groups = [TrajectoryGroup("Letters", list(map(Trajectory, group))) for group in episodes]
        advice.observe(groups, {**step, "groups/played": 4})
    return [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize(
    ("problem", "start", "advice"),
    [
        ({"rewards": [[0, 0]] * 4}, "No rollout earns reward", "grpohub sft"),
        ({"rewards": [[1, 1]] * 4}, "Every rollout earns the same reward, 1", "harder level"),
        (
            {"rewards": [[0, 0], [1, 1]] * 2},
            "100% of groups have zero reward variance, so nothing is learned",
            "batch.refill",
        ),
        ({"rewards": [[0, 0]] * 99 + [[0, 1]]}, "9", "zero reward variance, so little is learned"),
        ({"episodes/cut_off": 0.8}, "Most replies are cut off", "sampling.max_tokens = 4"),
        ({"entropy": 0.001}, "Entropy has collapsed, from 2.00 to 0.00", "entropy_bonus"),
        ({"rewards/legibility": 0.2}, "The reward 'legibility' has collapsed", "weight = 0.1"),
    ],
)
def test_a_lasting_problem_is_reported_once_with_advice(problem, start, advice, caplog):
    (message,) = warnings_for([{}] * 12 + [problem] * 30, caplog)
    assert message.startswith(f"Letters: {start}") and advice in message


@pytest.mark.parametrize(
    ("before", "after", "is_reported"),
    [
        ([[0, 0, 0, 1]] * 4, [[1, 1, 1, 1], [1, 1, 1, 0]] * 2, False),
        ([[0, 0, 0, 1]] * 4, [[0.5, 0.5, 0.5, 0.4]] * 4, True),
        ([[0.1, 0.1, 0.1]] * 4, [[0.1, 0.1, 0.1]] * 4, True),
    ],
    ids=["learned", "stuck-below-the-best-episode", "never-varied"],
)
def test_low_entropy_is_a_problem_only_below_the_top_reward(before, after, is_reported, caplog):
    steps = [{"rewards": before}] * 12 + [{"rewards": after, "entropy": 0.001}] * 30
    assert ("Entropy has collapsed" in "".join(warnings_for(steps, caplog))) == is_reported


def test_a_passing_problem_is_not_reported(caplog):
    bad = {"rewards": [[0, 0]], "entropy": 0, "episodes/cut_off": 1, "rewards/legibility": 0}
    assert warnings_for([{}, {}, bad] * 10, caplog) == []
