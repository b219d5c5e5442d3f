"""A group's spec and its result are plain data, so a worker can be in another process."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from calculator import Calculator
from configs import spec_of
from grpohub.rollout.environments import build_rollout_env
from grpohub.rollout.policies import DemonstrationPolicy, ScriptedPolicy, SolvePolicy
from grpohub.rollout.worker import RolloutWorker
from grpohub.types.trajectory import Owner
from templates import chat_of
from worker_envs import (
    Debate,
    Drawing,
    LiveInfo,
    Outage,
    Refusal,
    first_group_of,
    run_with_solve,
    worker_of,
)


def copied(value):
    return pickle.loads(pickle.dumps(value))


def has_tool_calls(trajectory):
    return any(message.get("tool_calls") for message in trajectory.episode.messages)


@pytest.mark.parametrize(
    ("env", "holds_its_subject"),
    [
        (Calculator, lambda t: has_tool_calls(t) and len(t.calls) == 2),
        (Drawing, lambda t: t.episode.attachments["picture"].data == b"\x89PNG"),
        (Outage, lambda t: t.failure is Owner.WORLD and "renderer refused" in t.episode.error),
        (Debate, lambda t: t.roles == ["for", "against"] and len(t.branches) == 2),
    ],
    ids=["tool-calls", "attachments", "failures", "branches"],
)
def test_a_spec_and_its_group_survive_pickling(env, holds_its_subject):
    policy = DemonstrationPolicy(chat_of("qwen3"), sys.maxsize, sys.maxsize)
    worker = worker_of(env, policy=policy)
    spec = first_group_of(env)
    group = worker.run(spec)
    assert len(group.trajectories) == 2
    assert all(map(holds_its_subject, group.trajectories))
    assert copied(worker.run(copied(spec))) == group


def test_live_objects_in_info_stay_behind_and_only_their_types_are_named():
    group = worker_of(LiveInfo, policy=SolvePolicy()).run(first_group_of(LiveInfo, size=1))
    (episode,) = copied(group).episodes
    assert episode.info == {"lock": "<lock>", "error": "<Refusal>", "moves": [1, 2]}
    assert isinstance(group.episodes[0].info["error"], Refusal)
    assert episode == replace(group.episodes[0], info=episode.info)


def test_a_worker_in_a_spawned_process_gives_the_same_groups():
    envs = [Calculator, Drawing, Outage, Debate, "gridworld"]
    specs = list(map(first_group_of, envs))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        elsewhere = pool.submit(run_with_solve, envs, specs).result()
    assert elsewhere == run_with_solve(envs, specs)
    assert [group.is_lost for group in elsewhere] == [False, False, True, False, False]


def test_a_spec_chooses_its_policy_by_name():
    env = build_rollout_env(spec_of(Drawing))
    policies = {"train": {"Drawing": SolvePolicy()}, "eval": {"Drawing": ScriptedPolicy(["-"])}}
    spec = first_group_of(Drawing, size=1)
    groups = RolloutWorker([env], policies).run_batch([spec, replace(spec, policy="eval")])
    assert [group.episodes[0].reply for group in groups] == [".", "-"]
