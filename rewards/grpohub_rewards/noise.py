"""A reward that knows nothing, to see what a grader's noise does to training."""

import random

from pydantic import NonNegativeFloat

import grpohub as gh


@gh.group_reward
def noise(episodes: list[gh.Episode], std: NonNegativeFloat = 0.05) -> list[float]:
    """Gaussian noise, drawn for each episode, so that even equal replies differ.

    It is seeded by the group's task and replies, so a run repeats.
    """
    rng = random.Random(ascii([(str(episode.task.id), episode.reply) for episode in episodes]))
    return [rng.gauss(0, std) for _ in episodes]
