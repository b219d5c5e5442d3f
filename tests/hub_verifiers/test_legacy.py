"""Against verifiers 0.3.1."""

import asyncio
import base64
import signal

import pytest

import grpohub as gh
from vision import picture, png

pytestmark = pytest.mark.own_venv

NAME = "verifiers:legacy-sums"
ADD = ("add", {"a": 1, "b": 1})


@pytest.fixture(autouse=True)
def signal_handlers():
    """An environment that verifiers loads directly takes these."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield handlers
    for number, handler in handlers.items():
        signal.signal(number, handler)


def output_from_verifiers(url):
    """The evaluation task's result, when verifiers runs it with no part of grpohub."""
    import verifiers as vf

    env = vf.load_environment("legacy-sums")
    client = vf.ClientConfig(api_base_url=url, api_key_var="NO_KEY", max_retries=0)
    return asyncio.run(env.run_rollout(env.get_eval_dataset()[0], client, "m", {}))


def test_a_picture_in_a_prompt_reaches_the_policy(play):
    data = png(picture(0))
    env = gh.make(NAME, options={"uri": f"data:image/png;base64,{base64.b64encode(data).decode()}"})
    assert play(env, ["2"]).messages[0]["content"] == [{"type": "image", "image": data}]


def test_it_evaluates_and_trains(evaluate_and_train):
    metrics = evaluate_and_train(NAME)
    assert metrics["rewards/variety"] > 0
    assert metrics["metrics/num_turns"] == 1


@pytest.mark.parametrize(
    ("replies", "correct"),
    [
        ([ADD, "2"], 1),
        (["3"], 0),
        (["not a number"], 0),
        ([""], 0),
        ([("add", {"c": 1})], 0),
        ([ADD] * 3, 0),
    ],
)
def test_rewards_equal_those_of_verifiers(replies, correct, play, serve):
    episode = play(gh.make(NAME), replies)
    expected = output_from_verifiers(serve(replies))
    assert episode.reward == pytest.approx(expected["reward"])
    variety = expected["metrics"]["variety"]
    assert episode.rewards == {"correct": correct, "variety": variety, "other": 0}
    assert episode.metrics["add_calls"] == expected["metrics"]["add_calls"]
    assert len(episode.conversations) == 1


def test_the_limit_on_turns_leaves_the_episode_scored(play):
    env = gh.make(NAME)
    env.max_turns = 2
    episode = play(env, [ADD] * 3)
    assert (episode.stop, episode.metrics["add_calls"]) == ("max_turns", 2)
    assert episode.reward is not None


def test_a_judge_that_is_down_leaves_the_episode_unscored(play, serve):
    env = gh.make(NAME, options={"judge_url": serve(["yes"])})
    assert play(env, ["2"]).rewards["judged"] == 1
    episode = play(env, ["2"])
    assert (episode.reward, episode.rewards["judged"], episode.rewards["correct"]) == (
        None,
        None,
        1,
    )
    assert "503" in episode.error


def test_the_splits_are_the_environments_own():
    env = gh.make(NAME)
    assert [task.answer for task in env.tasks("train")] == ["4", "6", "8", "10"]
    assert [task.prompt for task in env.tasks("eval")] == ["1 + 1?"]


def test_loading_leaves_the_signal_handlers_alone(signal_handlers):
    assert gh.make(NAME, options={"max_turns": 7}).max_turns == 7
    assert {number: signal.getsignal(number) for number in signal_handlers} == signal_handlers


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("no-such-env", {}, "Install the environment's package"),
        ("v1-spelling", {}, "install verifiers 0.4"),
        ("legacy-sums", {"turns": 1}, "unexpected keyword argument 'turns'"),
        ("legacy-sums", {"judge_url": "https://judge.invalid/v1"}, "env.allow_remote"),
        ("legacy-sums", {"by_group": True}, "scores a whole group"),
    ],
)
def test_a_mistake_or_an_upload_is_refused_before_any_episode(env_id, options, message, cli):
    flags = [f"--set=env.options.{key}={str(value).lower()}" for key, value in options.items()]
    done = cli("eval", f"verifiers:{env_id}", "--solve", *flags)
    assert done.code == 2
    assert message in " ".join(done.err.split())
