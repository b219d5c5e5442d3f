"""Upper limits on counts, so that a mistyped number is refused before it exhausts memory."""

import math

from grpohub.errors import UsageError

MAX_GROUP_SIZE = 100_000
MAX_CONCURRENCY = 100_000
MAX_EPISODES = 1_000_000
"""The limit on the episodes of one step or evaluation, all of which are held in memory."""
MAX_MEASURED_EPISODES = 10_000_000
MAX_REPEATS = 10_000
"""The limit on `algorithm.epochs` and on the refills of one step."""
MAX_EPOCHS = 1_000_000
MAX_LORA_RANK = 65_536
MAX_REWARD_WEIGHT = 1e6


def check_episode_count(factors: dict[str, int], limit: int = MAX_EPISODES) -> None:
    """Refuse counts, given by their settings' names, whose product is over the limit."""
    episodes = math.prod(factors.values())
    if episodes > limit:
        product = " times ".join(f"{name} = {count:,}" for name, count in factors.items())
        raise UsageError(
            f"{product} makes {episodes:,} episodes, over the limit of {limit:,}; lower one."
        )
