import grpohub as gh


class Countup(gh.Env):
    """Say the next number, three times running."""

    class Config(gh.EnvConfig):  # pydantic; set with --set env.stride=2
        stride: int = 1

    max_turns = 3
    rewards = {"env": 1.0, "terse": 0.1}  # registered name -> weight
    defaults = {"sampling.max_tokens": 8}  # so that the name alone trains well

    def tasks(self, split):  # "train" or "eval"; any Sequence, lazy ones too
        starts = range(80) if split == "train" else range(80, 100)
        return [gh.Task(id=str(n), prompt=f"What follows {n}?", data={"start": n}) for n in starts]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options=options)  # seeds self.np_random and sets self.task
        self.number = self.task.data["start"]
        return self.task.prompt, {}

    def step(self, action):  # action: the text of the model's reply
        self.number += self.config.stride
        right = action.strip() == str(self.number)
        return "And then?", float(right), not right, False, {}

    def solve(self):  # optional: a good next reply
        return str(self.number + self.config.stride)


@gh.reward
def terse(episode: gh.Episode, limit: int = 8) -> float | None:  # keyword arguments are options
    return float(len(episode.reply) <= limit)


@gh.group_reward
def distinct(episodes: list[gh.Episode]) -> list[float | None]:
    replies = [episode.reply for episode in episodes]
    return [1 / replies.count(reply) for reply in replies]
