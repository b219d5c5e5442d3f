"""The best actions of an environment that publishes its transitions, by value iteration."""

from collections.abc import Mapping, Sequence

import numpy as np

Transitions = Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]]
"""State and action to (probability, next state, reward, terminated): the toy-text attribute `P`."""

DISCOUNT = 0.95
SWEEPS = 300


def best_actions(transitions: Transitions) -> list[int]:
    """The action to take in each state."""
    rows = [
        (state, action, *outcome)
        for state, actions in transitions.items()
        for action, outcomes in actions.items()
        for outcome in outcomes
    ]
    state, action, probability, next_state, reward, ended = map(np.array, zip(*rows, strict=True))
    q_values = np.zeros((len(transitions), action.max() + 1))
    for _ in range(SWEEPS):
        returns = probability * (
            reward + DISCOUNT * np.where(ended, 0, q_values.max(1)[next_state])
        )
        q_values = np.zeros_like(q_values)
        np.add.at(q_values, (state, action), returns)
    return q_values.argmax(1).tolist()


def worst_reward(transitions: Transitions) -> float:
    """The lowest reward of any move, or 0 if that is lower."""
    moves = (outcomes for actions in transitions.values() for outcomes in actions.values())
    return float(min([0, *(outcome[2] for outcomes in moves for outcome in outcomes)]))
