"""A verifiers 0.3.1 environment with a tool and a rubric."""

import openai
import verifiers as vf
from datasets import Dataset


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def correct(completion, answer):
    # This raises on a reply that is not a number.
    return float(int(completion[-1]["content"]) == int(answer))


async def variety(completion, **unused):
    return sum(ord(letter) for m in completion for letter in m["content"] or "") % 97 / 97


def longest(completions) -> list[float]:
    return [float(len(completion)) for completion in completions]


async def judged(judge, prompt, completion, answer, state):
    return float("yes" in await judge(prompt, completion, answer, state))


def _sums(numbers):
    return Dataset.from_list([{"question": f"{n} + {n}?", "answer": str(2 * n)} for n in numbers])


def _shown(uri):
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": uri}}]}
    return Dataset.from_list([{"prompt": [message], "answer": "2"}])


def load_environment(max_turns=3, judge_url=None, by_group=False, uri=None):
    rubric = vf.Rubric([correct, variety, *[longest] * by_group], [2.0, 0.5, *[1.0] * by_group])
    if judge_url:
        client = openai.AsyncOpenAI(base_url=judge_url, api_key="unused", max_retries=0)
        judge = vf.JudgeRubric(judge_client=client)
        judge.add_reward_func(judged)
        rubric = vf.RubricGroup([rubric, judge])
    return vf.ToolEnv(
        tools=[add],
        stop_errors=[TypeError],
        dataset=_sums(range(2, 6)),
        eval_dataset=_shown(uri) if uri else _sums([1]),
        rubric=rubric,
        max_turns=max_turns,
    )
