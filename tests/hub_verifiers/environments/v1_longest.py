"""A verifiers 0.4 game for two agents, with endless tasks and a reward that the game records."""

import itertools

import verifiers.v1 as vf


class LongestConfig(vf.EnvConfig):
    black: vf.AgentConfig = vf.AgentConfig()
    white: vf.AgentConfig = vf.AgentConfig()


class LongestEnv(vf.Env[LongestConfig]):
    async def run(self, task, agents):
        black = await agents.black.run(task)
        white = await agents.white.run(task)
        black.record_reward("payoff", len(black.last_reply) - len(white.last_reply))
        white.record_reward("payoff", len(white.last_reply))


class LongestTaskset(vf.Taskset[vf.Task, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        for number in itertools.count():
            yield vf.Task(vf.TaskData(prompt=f"Say word {number}."))


__all__ = ["LongestEnv", "LongestTaskset"]
