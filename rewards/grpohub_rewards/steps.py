"""The reward that an environment's own steps gave."""

import math

import grpohub as gh


@gh.reward
def step_total(episode: gh.Episode) -> float:
    """The sum of the environment's step rewards."""
    return math.fsum(episode.step_rewards)
