import asyncio

import pytest

import grpohub as gh

TASK = gh.Task("1", "Say 4.", "4", {"solution": "four"})
SOURCE = """
import grpohub as gh

def matches(completions, answer, **others):
    return [1.0 if said == right else None for said, right in zip(completions, answer)]

adapted = gh.from_trl(matches)
"""


def episode(reply, task=TASK, **fields):
    prompt = (
        [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    )
    said = {"role": "assistant", "content": reply}
    return gh.Episode(task, [*prompt, said], **fields)


def test_it_gets_what_trl_would_pass_in_the_form_of_the_prompt():
    seen = []

    async def spy(prompts, completions, completion_ids, solution):
        seen.append((prompts, completions, completion_ids, solution))
        return [2]

    assert asyncio.run(gh.from_trl(spy)([episode("4", completion_ids=[7])])) == [2]
    assert seen.pop() == (["Say 4."], ["4"], [[7]], ["four"])
    shots = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    asyncio.run(gh.from_trl(spy)([episode("4", gh.Task("1", shots, data=TASK.data))]))
    prompts, ((completion,),), *_ = seen.pop()
    assert (prompts, completion["content"]) == ([shots], "4")


def test_one_of_trls_own_rewards_sees_the_thinking_block():
    from trl.rewards import think_format_reward

    reward = gh.from_trl(think_format_reward, conversational=True)

    class Thinks(gh.SingleTurnEnv):
        rewards = {"own": gh.Reward(reward)}

    replies = ["<think>a</think>4", "<think></think>4", "<think>never closed", "4"]
    assert [gh.play(Thinks, TASK, [reply]).reward for reply in replies] == [1, 1, 0, 0]


def test_an_entry_point_takes_it_and_none_adds_nothing(install):
    install(
        "theirs", "[grpohub.rewards]\nbare = theirs:matches\nfit = theirs:adapted\n", theirs=SOURCE
    )
    assert gh.evaluate("reverse-text", solve=True, rewards=["fit"]).reward == 1
    assert gh.get_reward("fit")([episode("5")]) == [None]
    with pytest.raises(gh.UsageError, match=r"written for TRL.*from_trl"):
        gh.evaluate("reverse-text", solve=True, rewards=["bare"])


@pytest.mark.parametrize(
    ("others", "expected"), [({}, None), ({"contains": 0}, None), ({"contains": 2}, 2)]
)
def test_none_does_not_apply_and_an_episode_that_no_reward_applies_to_is_unscored(others, expected):
    never = gh.Reward(gh.from_trl(lambda completions: [None] * len(completions)))
    env = type("Env", (gh.SingleTurnEnv,), {"rewards": {"never": never, **others}})
    episode = gh.play(env, TASK, ["4"])
    assert (episode.reward, episode.rewards["never"]) == (expected, None)
    assert ("no reward applies" in str(episode.error)) == (expected is None)
