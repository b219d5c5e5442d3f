"""An environment whose reward is the number that the model says, for scripted endpoints."""

import grpohub as gh


@gh.reward
def said(episode):
    if episode.reply == "fail":
        raise RuntimeError("the grader is down")
    return float(episode.reply)


class Quiz(gh.SingleTurnEnv):
    class Config(gh.EnvConfig):
        size: int = 8

    rewards = {"said": 1.0}

    def tasks(self, split):
        return [gh.Task(f"q{number}", str(number), "1") for number in range(self.config.size)]
