"""Recorded episodes of random tokens, for the trainer."""

import random

import tiny
from grpohub.types.model_input import ModelInput
from grpohub.types.tokens import Branch, Sample


def groups_of_episodes(prompt_length=9):
    """Shared system and prompts, several turns, twins, a prefix of another, and two branches."""
    rng = random.Random(0)

    def ids(count):
        return [rng.randrange(tiny.vocabulary()) for _ in range(count)]

    def branch(*spans):
        """Spans alternate between given and sampled tokens."""
        tokens = []
        trained = []
        for number, span in enumerate(spans):
            if number % 2:
                trained += range(len(tokens), len(tokens) + len(span))
            tokens += span
        return Branch(ModelInput(tokens), trained, [rng.uniform(-7, -5) for _ in trained])

    system = ids(6)
    groups = []
    for _ in range(3):
        prompt = system + ids(prompt_length)
        first = ids(4)
        seen = ids(3)
        episodes = [
            [branch(prompt, first)],
            [branch(prompt, first)],
            [branch(prompt, first[:2] + ids(3))],
            [branch(prompt, first, seen, ids(5))],
            [branch(prompt, first, seen, ids(1), ids(2), ids(3))],
            [branch(prompt, ids(3)), branch(prompt[:-2] + ids(4), ids(2))],
        ]
        groups.append([Sample(branches, rng.uniform(-1, 1)) for branches in episodes])
    return groups
