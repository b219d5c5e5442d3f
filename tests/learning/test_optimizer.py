import math

import pytest
import torch

from grpohub.learning.optimizer import Optimizer


def test_updates_equal_adamw_with_warm_up_on_clipped_gradients():
    ours, theirs = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    subject = Optimizer([ours], lr=0.1, warmup=2, weight_decay=0.5, clip=1.0)
    adamw = torch.optim.AdamW([theirs], weight_decay=0.5)
    steps = [
        ([3.0, 4.0], [0.6, 0.8], 0.05),
        ([0.3, 0.0], [0.3, 0.0], 0.1),
        ([0, -9.0], [0, -1.0], 0.1),
    ]
    for gradient, clipped, rate in steps:
        ours.grad, theirs.grad = torch.tensor(gradient), torch.tensor(clipped)
        adamw.param_groups[0]["lr"] = rate
        adamw.step()
        assert subject.step() == pytest.approx(math.hypot(*gradient))
        assert ours.tolist() == pytest.approx(theirs.tolist())


def test_a_gradient_that_is_not_finite_changes_nothing():
    weight = torch.nn.Parameter(torch.ones(2))
    subject = Optimizer([weight], lr=0.1, warmup=0, weight_decay=0.0, clip=1.0)
    weight.grad = torch.tensor([1.0, math.nan])
    assert math.isnan(subject.step())
    assert (weight.tolist(), weight.grad, subject.updates) == ([1.0, 1.0], None, 0)
