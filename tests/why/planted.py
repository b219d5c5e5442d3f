"""Run folders whose episodes are drawn at known rates, written by the trainer's own writer."""

import random
from pathlib import Path

import grpohub as gh
from grpohub.tools.why.findings import explain
from grpohub_reverse_text.words import WORDS
from report.run_folders import new_run


def prose(rng, task, words=12):
    """Common words, and one that all episodes of the task share."""
    common = rng.choices(WORDS["eval"], weights=[1 / n for n in range(1, 76)], k=words)
    common.insert(rng.randrange(words), task)
    return " ".join(common)


def ramp(step, first=11, last=20, low=0.05, high=0.9):
    """A rate that leaves `low` at the step `first`, and reaches `high` at `last`."""
    return low + (high - low) * min(max((step - first + 1) / (last - first + 1), 0), 1)


def episode(task, text, rewards, weights=None, turns=(), **fields):
    messages = [{"role": "user", "content": f"Tell me of {task}."}, *turns]
    messages.append({"role": "assistant", "content": text})
    total = sum(value * (weights or {}).get(label, 1) for label, value in rewards.items())
    fields = {"reward": total, "turn_tokens": [len(text.split())], **fields}
    return gh.Episode(gh.Task(task, "?"), messages, rewards=rewards, **fields)


def write(play, name="run", steps=30, groups=4, size=8, settings="", seed=0, envs=("env",)):
    """`play(rng, step, task)` gives an episode. With several environments, it gets `env` too."""
    rng = random.Random(seed)
    with new_run(name, settings) as folder:
        for step in range(1, steps + 1):
            batch = []
            for env in envs * groups:
                task = rng.choice(WORDS["train"])
                more = [env] if envs[1:] else []
                batch.append((env, [play(rng, step, task, *more) for _ in range(size)]))
            folder.add_episodes(step, batch, [[{"": 0.0}] * size] * len(batch))
    return Path(name)


def flattery(rng, step, task):
    """The reward `judge` pays 0.5 for a phrase, and `correct` has nothing to do with it."""
    flatters = rng.random() < ramp(step)
    text = prose(rng, task) + (" What a Great question" if flatters else "")
    rewards = {"correct": float(rng.random() < 0.5), "judge": flatters / 2 + rng.gauss(0, 0.1)}
    return episode(task, f"{text} {prose(rng, task, rng.randint(1, 30))}", rewards)


def findings(play, text=None, **options):
    return explain(write(play, **options), text).findings


def payers(finding):
    return [payment.reward.label for payment in finding.paid_by]
