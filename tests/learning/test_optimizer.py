import math

import pytest
import torch

import tiny
from grpohub.backends.local.learning.optimizer import Optimizer
from grpohub.config import schema


def optimizer_for(parameters, matrices=(), **settings):
    """Without warm-up, decay or clipping, unless the settings ask for them."""
    plain = {"warmup": 0, "schedule": "constant", "clip": 0}
    return Optimizer(schema.Optimizer(**(plain | settings)), parameters, matrices)


def test_updates_equal_adamw_with_warm_up_on_clipped_gradients():
    parameter, reference = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    subject = optimizer_for([parameter], lr=0.1, warmup=2, weight_decay=0.5, clip=1.0)
    adamw = torch.optim.AdamW([reference], weight_decay=0.5)
    steps = [
        ([3.0, 4.0], [0.6, 0.8], 0.05),
        ([0.3, 0.0], [0.3, 0.0], 0.1),
        ([0, -9.0], [0, -1.0], 0.1),
    ]
    for gradient, clipped, rate in steps:
        parameter.grad = torch.tensor(gradient)
        reference.grad = torch.tensor(clipped)
        adamw.param_groups[0]["lr"] = rate
        adamw.step()
        assert subject.step() == pytest.approx(math.hypot(*gradient))
        assert parameter.tolist() == pytest.approx(reference.tolist())


def test_a_gradient_that_is_not_finite_changes_nothing():
    weight = torch.nn.Parameter(torch.ones(2))
    subject = optimizer_for([weight], lr=0.1, clip=1.0)
    weight.grad = torch.tensor([1.0, math.nan])
    assert math.isnan(subject.step())
    assert (weight.tolist(), weight.grad, subject.updates) == ([1.0, 1.0], None, 0)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 0.5]), ("cosine", [1, 0.75, 0.5])],
)
def test_a_schedule_multiplies_the_warm_up(schedule, rates):
    subject = optimizer_for([torch.nn.Parameter(torch.ones(1))], lr=4, warmup=4, schedule=schedule)
    assert [subject.lr(done) for done in (0, 1 / 3, 0.5)] == pytest.approx(rates)


@pytest.mark.parametrize("scale", [1, 1e-9])
@pytest.mark.parametrize(
    ("clip_by", "expected"), [("whole", [0.6, 0.8, 0]), ("parameter", [0.75, 1, 0])]
)
def test_clipping_is_exact_down_to_extreme_values(clip_by, expected, scale):
    weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(3)]
    gradients = [torch.tensor([size * scale]) for size in (0.75, 1.0, 0.0)]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    gradients[1] *= 1 if clip_by == "whole" else 50
    optimizer_for(weights, lr=0.1, clip=scale, clip_by=clip_by).step()
    assert [float(gradient / scale) for gradient in gradients] == pytest.approx(expected)


@pytest.mark.parametrize("clip", [0, 1e-9])
def test_muon_takes_the_matrices_and_adamw_the_rest(clip):
    gradient = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    matrix, reference, table = (torch.nn.Parameter(torch.ones(4, 6)) for _ in range(3))
    for weight in (matrix, reference, table):
        weight.grad = gradient.clone()
    optimizer_for([matrix, table], [matrix], lr=0.1, eps=1e-20, clip=clip).step()
    torch.optim.Muon([reference], 0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    # Muon works in bfloat16, whose rounding changes with the gradient's size.
    assert tiny.relative_error(matrix.detach() - 1, reference.detach() - 1) <= 0.1 * bool(clip)
    assert torch.allclose(table, 1 - 0.1 * gradient.sign())


@pytest.mark.parametrize("name", ["qwen3", "no-cache"])
@pytest.mark.parametrize("rank", [0, 4])
def test_embeddings_and_the_head_are_no_matrices_for_muon(name, rank, folder_of):
    policy = tiny.load_policy(name, folder_of, rank)
    chosen = set(map(id, policy.matrices))
    for key, weight in policy.trainable.items():
        inner = "_proj." in key or key.startswith("mix.")
        assert (id(weight) in chosen) == (inner and weight.ndim == 2), key
