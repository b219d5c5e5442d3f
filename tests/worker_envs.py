"""Environments and workers, in a module that a spawned process imports without torch."""

import threading

import grpohub as gh
from configs import spec_of
from grpohub.rollout.environments import build_rollout_env, training_order
from grpohub.rollout.policies import SolvePolicy
from grpohub.rollout.worker import RolloutWorker
from grpohub.types.trajectory import GroupSpec


class Refusal(Exception):
    """It can be pickled but not loaded again, as many libraries' errors."""

    def __init__(self, service, status):
        super().__init__(f"{service} refused")
        self.status = status


class Drawing(gh.Env):
    def tasks(self, split):
        return [gh.Task("dot", "Draw a dot.")]

    def step(self, action):
        self.attach("picture", b"\x89PNG", "image/png")
        return "", float(action == "."), True, False, {"noise": self.np_random.random()}

    def solve(self):
        return "."


class Outage(Drawing):
    def step(self, action):
        raise Refusal("the renderer", 503)


class LiveInfo(Drawing):
    def step(self, action):
        info = {"lock": threading.Lock(), "error": Refusal("the renderer", 400), "moves": [1, 2]}
        return "", 1.0, True, False, info


class Debate(gh.AgentEnv):
    rewards = {"exact-match": 1}

    def tasks(self, split):
        return [gh.Task("sky", "Is the sky blue?", "yes")]

    async def run(self, policy):
        for role in ("for", "against"):
            messages = [{"role": "user", "content": f"Argue {role}: {self.task.prompt}"}]
            await policy.as_role(role).chat(messages)
        self.role_rewards["for"] = 0.5


def first_group_of(env, size=2):
    env_spec = spec_of(env)
    return GroupSpec(env_spec.label, training_order(env_spec).task(0), size)


def worker_of(*envs, policy):
    built = [build_rollout_env(spec_of(env)) for env in envs]
    return RolloutWorker(built, {"train": {env.config.label: policy for env in built}})


def run_with_solve(envs, specs):
    return worker_of(*envs, policy=SolvePolicy()).run_batch(specs)
