"""`checkpoint.metric`."""

from pathlib import Path

import pytest

import grpohub as gh
from grpohub.runs import checkpoints
from letters import Letters

SMALL = {"batch.prompts": 1, "batch.group_size": 2, "rollout.max_turns": 1}
SMALL |= {"eval.every": 1, "eval.tasks": 1}


def scripted(label, values):
    """A reward that gives held-out episodes these values, one for each evaluation."""
    remaining = iter(values)

    def reward(episode):
        return next(remaining) if episode.task.id.startswith("eval") else 0.0

    reward.__name__ = label
    return gh.reward(reward)


def test_a_reward_of_weight_0_picks_the_best_and_ends_the_run_until_the_metric_changes(train):
    hacked = scripted("hacked", range(9))
    rewards = {hacked: 1, scripted("honest", [0.1, 0.5, 0.2, 0.0, 0.0, 0.0]): 0}
    settings = {**SMALL, "eval.patience": 2, "checkpoint.keep": 1}
    metric = {"checkpoint.metric": "eval/rewards/honest"}
    result = train(settings=settings | metric, rewards=rewards, steps=9, out="run")
    assert (result.best.name, result.metrics[-1]["step"]) == ("step-000001", 3)
    best = checkpoints.read_state(result.checkpoint).training.best
    assert (best.value, best.reward) == (0.5, result.metrics[1]["eval/reward"])

    metric = {"checkpoint.metric": "eval/rewards/hacked"}
    again = train(settings=settings | metric, rewards=rewards, steps=4, out="run", resume=True)
    assert (again.scored_since, again.best_step, result.best.exists()) == (3, 4, True)


@pytest.mark.parametrize(
    ("env", "name", "meant"),
    [
        ("reverse-text", "eval/rewards/exact-mach", "eval/rewards/exact-match"),
        ("reverse-text", "exact-match", "eval/rewards/exact-match"),
        ("reverse-text", "eval/rewad", "eval/reward"),
        (
            ["reverse-text", Letters],
            "eval/rewards/exact-match",
            "env/reverse-text/eval/rewards/exact-match",
        ),
    ],
)
def test_a_wrong_name_is_refused_before_a_model_loads(env, name, meant, train):
    with pytest.raises(gh.UsageError, match=f"did you mean '{meant}'"):
        train(env, {"checkpoint.metric": name}, model="owner/never-loaded", out="run")
    assert not Path("run").exists()


@pytest.mark.long
def test_an_environments_metric_is_checked_before_the_first_step_also_in_a_mix(train):
    mix = [Letters, "reverse-text"]
    settings = {**SMALL, "sampling.max_tokens": 4, "checkpoint.metric": "env/Letters/eval/shore"}
    with pytest.raises(gh.UsageError, match="did you mean 'env/Letters/eval/share'"):
        train(mix, settings, steps=3, out="run")
    assert not Path("run/episodes").exists()
    settings["checkpoint.metric"] = "env/Letters/eval/share"
    result = train(mix, settings, steps=3, out="run", resume=True)
    values = [row["env/Letters/eval/share"] for row in result.metrics]
    assert checkpoints.read_state(result.checkpoint).training.best.value == max(values)
