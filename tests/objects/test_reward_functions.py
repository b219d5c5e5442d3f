"""`rewards=` takes functions, alone or among names."""

import asyncio
import functools

import pytest

import grpohub as gh


class Capital(gh.SingleTurnEnv):
    rewards = {"contains": gh.Reward("contains", text="nowhere")}

    def tasks(self, split):
        return [gh.Task("1", "The capital of France?", "Paris", {"country": "France"})]


def scores(rewards, settings=None):
    evaluation = gh.evaluate(Capital, solve=True, rewards=rewards, settings=settings)
    return evaluation.reward, evaluation.rewards


def correct(episode):
    return episode.reply == episode.task.answer


def length(episode, scale: float = 1.0):
    return scale * len(episode.reply)


def test_functions_are_labelled_by_name_and_replace_the_environments_rewards():
    assert scores([correct, length]) == (6, {"correct": 1, "length": 5})
    assert scores(correct) == (1, {"correct": 1})


def test_functions_and_names_mix_and_take_weights_labels_and_options():
    assert scores({length: 0.5, "exact-match": 2}) == (4.5, {"length": 5, "exact-match": 1})
    assert scores(["exact-match=3", gh.Reward(length, 2, scale=0.1)])[0] == 4
    assert scores({"size": length}, {"rewards.size.scale": 2}) == (10, {"size": 10})


def test_two_rewards_of_one_name_are_both_scored():
    found = scores([lambda episode: 1, lambda episode: 2, length, "length", length])[1]
    assert found == {"lambda": 1, "lambda-2": 2, "length-2": 5, "length": 0, "length-3": 5}


def test_a_function_named_like_the_environments_reward_does_not_get_its_options():
    def contains(episode):
        return 7

    assert scores([contains]) == (7, {"contains": 7})


def test_partials_objects_classes_and_async_functions_are_scored():
    async def slow(episode):
        await asyncio.sleep(0)
        return 2

    def weighted(episode, weight):
        return weight

    class Scorer:
        def __init__(self, value: int = 3):
            self.value = value

        async def __call__(self, episode):
            return self.value

    @gh.group_reward
    def group(episodes, value):
        return [value] * len(episodes)

    partials = [functools.partial(weighted, weight=4), functools.partial(group, value=5)]
    found = scores([slow, Scorer(6), Scorer, *partials, gh.get_reward("exact-match")])[1]
    assert list(found.values()) == [2, 6, 3, 4, 5, 1]
    assert list(found)[:5] == ["slow", "Scorer", "Scorer-2", "weighted", "group"]


def test_a_callable_objects_cause_of_failure_is_quoted():
    class Down:
        last_failure = "the grader is down"

        def __call__(self, episode):
            return None

    (episode,) = gh.evaluate(Capital, solve=True, rewards=[Down()]).episodes
    assert "the grader is down" in episode.error


def test_functions_written_for_trl_get_trls_lists():
    def by_column(completions, country, **kwargs):
        return [
            float((said, name) == ("Paris", "France"))
            for said, name in zip(completions, country, strict=True)
        ]

    class Callable:
        def __call__(self, prompts, completions, **kwargs):
            return [len(prompt) for prompt in prompts]

    def scaled(completions, scale, **kwargs):
        return [scale and scale * len(said) for said in completions]

    not_applicable = functools.partial(gh.from_trl(functools.partial(scaled, scale=None)))
    rewards = [by_column, Callable(), functools.partial(scaled, scale=2), not_applicable]
    assert scores(rewards) == (33, {"by_column": 1, "Callable": 22, "scaled": 10, "scaled-2": None})


@pytest.mark.parametrize(
    ("reward", "advice"),
    [
        (lambda completion: float(completion == "Paris"), r"episode\.reply.*gh\.from_trl"),
        (lambda prompt, completion, answer: 1, r"episode\.reply.*gh\.from_trl"),
        (lambda **kwargs: [1], r"gh\.from_trl"),
        (lambda: 1, "takes an `episode`"),
        (lambda episodes: [1], r"gh\.group_reward"),
        (3, "takes functions and names"),
    ],
)
def test_what_cannot_score_an_episode_is_refused(reward, advice):
    with pytest.raises(gh.UsageError, match=advice):
        scores([reward])
