import pytest
from gymnasium.utils.env_checker import check_env

import grpohub as gh
from countup import Countup


@pytest.mark.filterwarnings("ignore:.*(spec|space)")
@pytest.mark.parametrize("build", [Countup, lambda: gh.make("reverse-text")])
def test_an_environment_keeps_gymnasiums_contract(build):
    check_env(build())


def test_it_is_built_with_or_without_options():
    assert (Countup().config.stride, Countup(Countup.Config(stride=2)).config.stride) == (1, 2)


def test_reset_takes_the_given_task_or_samples_a_training_task_by_the_seed():
    env, task = Countup(), gh.Task("x", "What follows 500?", data={"start": 500})
    assert env.reset(options={"task": task}) == (task.prompt, {})
    assert env.reset(seed=1) == env.reset(seed=1) != env.reset(seed=2)
    assert env.task in env.tasks("train")


def test_load_runs_once_for_each_config():
    loads = []

    class Costly(Countup):
        @classmethod
        def load(cls, config):
            loads.append(config.stride)
            return object()

    assert Costly().shared is Costly().shared is not Costly(Costly.Config(stride=2)).shared
    assert loads == [1, 2]


def test_an_episode_built_by_hand_takes_its_reply_from_the_messages():
    assert gh.Episode(gh.Task("1", "?"), [{"role": "assistant", "content": "4"}]).reply == "4"
