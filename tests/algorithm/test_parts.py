import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import grpohub as gh
from grpohub.algorithm.diagnostics import k3


def test_grpo_equals_values_worked_by_hand():
    advantages = gh.get_advantage("grpo")([0, 0, 0, 1])
    assert advantages.dtype == np.float64
    assert advantages == pytest.approx([-0.25 / 0.5001] * 3 + [0.75 / 0.5001], abs=1e-12)


def test_std_floor_softens_only_groups_that_barely_vary():
    floored = gh.get_advantage("grpo", std_floor=0.1)
    assert floored([0.99, 0.99, 0.99, 1]) == pytest.approx([-0.025] * 3 + [0.075], abs=1e-12)
    assert floored([0, 0, 0, 1]).tolist() == gh.get_advantage("grpo")([0, 0, 0, 1]).tolist()


@given(st.floats(-1e6, 1e6), st.integers(1, 16))
def test_equal_rewards_give_exact_zeros(reward, size):
    assert gh.get_advantage("grpo")([reward] * size).tolist() == [0] * size


def test_ppo_equals_values_and_gradients_worked_by_hand():
    logprobs = torch.tensor([[1.5, 0.5, 1.5, 0.5, 1.25]]).log().requires_grad_()
    zeros, advantages = torch.zeros(1, 5), torch.tensor([[2.0, 2, -2, -2, 2]])
    batch = gh.LossBatch(logprobs, zeros, zeros, advantages, mask=zeros + 1, entropy=zeros)
    losses, metrics = gh.get_loss("ppo", high=0.3)(batch)
    losses.sum().backward()
    assert losses[0].tolist() == pytest.approx([-2.6, -1, 3, 1.6, -2.5])
    assert logprobs.grad[0].tolist() == pytest.approx([0, -1, 3, 0, -2.5])
    assert metrics["clipped"][0].tolist() == [1, 0, 0, 1, 0]


def test_k3_is_exact_near_zero_and_finite_far_from_it():
    values = k3(torch.tensor([0.0, 1.0, 1e4, -1e4]))
    assert values[:2].tolist() == pytest.approx([0, math.e - 2])
    assert values.isfinite().all()


def test_an_advantage_of_the_wrong_length_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text("def short(rewards):\n    return rewards[1:]\n")
    with pytest.raises(gh.RunError, match="one finite number for each reward"):
        gh.get_advantage("mine.py:short")([0, 1])
