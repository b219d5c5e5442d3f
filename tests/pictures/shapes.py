"""Environments whose tasks all have the same text, and differ only by their pictures."""

import grpohub as gh
from vision import picture, png, user

FIRST_SEEDS = {"train": 0, "eval": 100}
LATER = picture(999, 24, 24)


def length(episode):
    return sum(episode.reply.encode()) % 7 / 7


class Look(gh.Env):
    """Two turns. The second shows one more picture, which is also attached."""

    max_turns = 2
    rewards = {"length": gh.Reward(length)}
    count = 4

    def source(self, seed):
        return picture(seed)

    def tasks(self, split):
        seeds = range(FIRST_SEEDS[split], FIRST_SEEDS[split] + self.count)
        return [
            gh.Task(f"t{n}", [user("Before", self.source(n), "after?")], "a", {"raw": picture(n)})
            for n in seeds
        ]

    def reset(self, *, seed=None, options=None):
        self.has_replied = False
        return super().reset(seed=seed, options=options)

    def step(self, action):
        is_over = self.has_replied
        self.has_replied = True
        self.attach("later", png(LATER), "image/png")
        return [user("Now", png(LATER))], float(action == "a"), is_over, False, {"raw": png(LATER)}

    def solve(self):
        return "a"
