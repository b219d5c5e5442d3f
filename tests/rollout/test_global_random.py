"""Environments that use Python's global `random`."""

import random
import threading
import time

import pytest

import grpohub as gh


class Dice(gh.Env):
    """It gives other threads the chance to draw between any two of its own draws."""

    max_turns = 3

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", "?", data={"seed": n}) for n in range(3)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options=options)
        random.seed(self.task.data["seed"])
        return self.roll(), {}

    def roll(self):
        time.sleep(0.002)
        return str(random.random())

    def step(self, action):
        return self.roll(), 0.0, False, False, {}

    def solve(self):
        return "Again."


@pytest.mark.parametrize("rollout", [{}, {"rollout.lockstep": False, "rollout.concurrency": 5}])
def test_episodes_that_seed_it_draw_as_if_each_ran_alone(rollout):
    result = gh.evaluate(Dice, solve=True, settings={"eval.draws": 6, **rollout})
    assert len(result.episodes) == 18
    for episode in result.episodes:
        alone = random.Random(episode.task.data["seed"])
        rolls = [message["content"] for message in episode.messages[::2]]
        assert rolls == [str(alone.random()) for _ in range(3)]


def test_episodes_that_only_draw_from_it_still_run_concurrently():
    together = threading.Barrier(6)

    class Jitter(Dice):
        def reset(self, *, seed=None, options=None):
            gh.Env.reset(self, seed=seed, options=options)
            return self.roll(), {}

        def roll(self):
            together.wait(timeout=20)
            return str(sum(random.random() for _ in range(100)))

    assert gh.evaluate(Jitter, solve=True, settings={"eval.draws": 2}).unscored == 0
