"""Values and gradients worked by hand. `tests/learning/test_against_trl.py` has TRL's."""

import functools
import math

import pytest
import torch

import grpohub as gh
from grpohub.algorithm.diagnostics import Staleness, k3
from grpohub.algorithm.objective import Objective, icepop, tis


def batch_of(ratios, advantages, **fields):
    """The sampler's log-probs are 0, so that the policy's are the logs of the ratios."""
    logprobs = torch.tensor(ratios, dtype=torch.float64).log().requires_grad_()
    zeros = torch.zeros_like(logprobs)
    given = {name: zeros + torch.tensor(value) for name, value in fields.items()}
    defaults = {"old_logprobs": zeros, "mask": zeros + 1, "entropy": zeros}
    advantages = zeros + torch.tensor(advantages)
    return gh.LossBatch(logprobs, sampler_logprobs=zeros, advantages=advantages, **defaults | given)


def results(loss, batch):
    losses, metrics = loss(batch)
    (losses * batch.mask).sum().backward()
    flat = {name: value.flatten().tolist() for name, value in metrics.items()}
    return (losses * batch.mask).flatten().tolist(), batch.logprobs.grad.flatten().tolist(), flat


def test_ppo_has_separate_clips():
    batch = batch_of([[1.5, 0.5, 1.5, 0.5, 1.25]], [[2.0, 2, -2, -2, 2]])
    losses, gradient, metrics = results(gh.get_loss("ppo", high=0.3), batch)
    assert losses == pytest.approx([-2.6, -1, 3, 1.6, -2.5])
    assert gradient == pytest.approx([0, -1, 3, 0, -2.5])
    assert metrics["clipped"] == [1, 0, 0, 1, 0]


def test_gspo_clips_whole_episodes_by_their_mean_ratio_without_padding():
    batch = batch_of([[4.84, 0.25, 99], [4, 1, 2]], [[2.0], [2.0]], mask=[[1, 1, 0], [1, 1, 1]])
    losses, gradient, _ = results(gh.get_loss("gspo", high=0.2), batch)
    assert losses == pytest.approx([-2.2, -2.2, 0, -2.4, -2.4, -2.4])
    assert gradient == pytest.approx([-2.2, -2.2, 0, 0, 0, 0])


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    losses, gradient, metrics = results(gh.get_loss("cispo"), batch_of([[0.5, 8]], [[2.0, -1]]))
    assert losses == pytest.approx([math.log(2), 5 * math.log(8)])
    assert (gradient, metrics["capped"]) == (pytest.approx([-1, 5]), [0, 1])


@pytest.mark.parametrize("name", ["ppo", "gspo", "cispo"])
def test_a_huge_ratio_leaves_the_gradient_finite(name):
    batch = batch_of([[1, 1]], [[1.0, -1]], old_logprobs=[[-1e4, -1e4]])
    assert all(map(math.isfinite, results(gh.get_loss(name), batch)[1]))


@pytest.mark.parametrize(
    ("weigh", "high", "weights"), [(tis, 2, [0.25, 1, 2, 2]), (icepop, 5, [0, 1, 4, 0])]
)
def test_a_correction_splits_the_ratio_so_that_nothing_counts_twice(weigh, high, weights):
    k = [0.25, 1, 4, 8]
    batch = batch_of([[1.1 * x for x in k]], [[1.0]], old_logprobs=[list(map(math.log, k))])
    objective = Objective(gh.get_loss("ppo"), functools.partial(weigh, low=0.5, high=high))
    losses, gradient, _ = results(objective, batch)
    assert losses == gradient == pytest.approx([-1.1 * weight for weight in weights])


def test_without_a_correction_the_ratio_is_over_the_sampler():
    batch = batch_of([[1.1]], [[1.0]], old_logprobs=[[5.0]])
    assert results(Objective(gh.get_loss("ppo")), batch)[0] == pytest.approx([-1.1])


def test_the_kl_penalty_and_the_entropy_bonus():
    batch = batch_of([[1, 1]], [[0.0]], ref_logprobs=[[1.0, 0]], entropy=[[0.0, 3]])
    objective = Objective(gh.get_loss("ppo"), kl_weight=0.5, entropy_bonus=0.1)
    losses, gradient, _ = results(objective, batch)
    assert losses == pytest.approx([0.5 * (math.e - 2), -0.3])
    assert gradient == pytest.approx([-0.5 * (math.e - 1), 0])


def test_k3_is_exact_near_zero_and_finite_far_from_it():
    values = k3(torch.tensor([0.0, 1.0, 1e4, -1e4]))
    assert values[:2].tolist() == pytest.approx([0, math.e - 2])
    assert values.isfinite().all()


def test_the_staleness_metrics():
    staleness = Staleness(0.2, 0.2)
    staleness.add(batch_of([[1.5, 0.5, 9]], [[3.0]], mask=[[1, 1, 0]]), torch.tensor([[1.0]]))
    staleness.add(
        batch_of([[0.5, 0.7, 1.5, 1], [1, 1, 1, 1]], [[-1.0], [0.0]]), torch.tensor([[3.0], [2.0]])
    )
    expected = {
        "ratio_p95": 1.5,
        "ratio_p99": 1.5,
        "clip_rate": 5 / 10,
        "clipped_mass": (3 + 2) / (6 + 4),
        "clipped_mass/positive": 3 / 6,
        "clipped_mass/negative": 2 / 4,
        "clipped_mass/rank_1": 3 / 6,
        "clipped_mass/rank_2": None,
        "clipped_mass/rank_3": 2 / 4,
    }
    assert staleness.metrics([staleness.take()]) == pytest.approx(
        {f"staleness/{k}": v for k, v in expected.items()}
    )
