import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tiny
from grpohub.backends.local.learning import head
from grpohub.backends.local.learning.batches import sequences_of
from grpohub.backends.local.learning.logprobs import token_logprobs
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.model import matmul
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Request
from grpohub.types.tokens import Branch, Sample

needs_the_operator = pytest.mark.skipif(
    not matmul._works(matmul._from_float16), reason="this build of torch lacks it"
)


@needs_the_operator
@pytest.mark.parametrize("in_features", [40, 576, 900])
def test_only_a_weight_that_fits_16_bits_is_stored_in_float16_and_it_computes_in_float32(
    in_features,
):
    torch.manual_seed(0)
    weight = torch.randn(24, in_features) / 20
    bias = torch.randn(24)
    x = torch.randn(1, 5, in_features)
    assert matmul.from_float16(weight, bias) is None
    assert matmul.from_float16((weight * 1e7).bfloat16().float(), bias) is None
    weight = weight.bfloat16().float()
    assert tiny.relative_error(matmul.from_float16(weight, bias)(x), x @ weight.T + bias) < 1e-6


def test_a_large_weight_is_packed_in_parts(monkeypatch):
    monkeypatch.setattr(matmul, "MAX_PACKED_ELEMENTS", 1000)
    weight = torch.randn(200, 10)
    x = torch.randn(1, 5, 10)
    assert tiny.relative_error(matmul.packed(weight, None)(x), x @ weight.T) < 1e-6


@pytest.mark.parametrize("operators", [pytest.param(True, marks=needs_the_operator), False])
def test_the_sampler_follows_updates_with_the_private_operators_or_without(
    operators, folder_of, monkeypatch
):
    monkeypatch.setattr(matmul, "MIN_FLOAT16_ELEMENTS", 2000)
    if not operators:
        monkeypatch.setattr(matmul, "_works", matmul._works.__wrapped__)
        for name in ("mkldnn", "quantized"):
            monkeypatch.setattr(torch.ops, name, object())
    policy = tiny.load_policy("llama", folder_of)
    for parameter in (p for p in policy.model.parameters() if not p.requires_grad):
        parameter.data = parameter.data.bfloat16().float()
    sampler = LocalSampler(policy)
    assert len(sampler._snapshot._layers) == 15 - 6 * operators
    tiny.nudge(policy, 0.05)
    sampler.sync_weights(policy.weights())
    (reply,) = sampler.sample([Request(ModelInput([5, 6, 7]), 8, 1.0, 0, frozenset())])
    expected = tiny.plain_logprobs(policy, [5, 6, 7, *reply.ids])[range(2, 10), reply.ids]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("operators", [True, False])
def test_the_trainers_gradient_is_pefts_with_the_private_operators_or_without(
    operators, folder_of, monkeypatch
):
    if operators and not matmul._works(matmul._onednn):
        pytest.skip("this build of torch lacks it")
    monkeypatch.setattr(matmul, "MIN_ONEDNN_ELEMENTS", 0)
    monkeypatch.setattr(head, "TILE", (4, 64))
    if not operators:
        monkeypatch.setattr(matmul, "_works", matmul._works.__wrapped__)
        monkeypatch.setattr(torch.ops, "mkldnn", object())
    policy = tiny.load_policy("llama", folder_of)
    ids = list(range(5, 15))
    tiny.plain_logprobs(policy, ids)[range(9), ids[1:]].sum().backward()
    expected = tiny.take_gradient(policy)
    sample = Sample([Branch(ModelInput(ids), list(range(1, 10)), [0.0] * 9)], 1.0)
    with torch.profiler.profile() as profile:
        token_logprobs(policy.network, sequences_of(sample, 0), 1.0, tree=True)[0].sum().backward()
    assert tiny.relative_error(tiny.take_gradient(policy), expected) < 1e-5
    # 14 layers forward, all but the first three backward, and two for each of 3 x 5 tiles.
    calls = sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
    assert calls == operators * (14 + 11 + 30)


def test_recomputing_a_gated_layer_repeats_none_of_its_large_matmuls(folder_of):
    mlp = tiny.load_policy("llama", folder_of, rank=1).model.model.layers[0].mlp
    x = torch.randn(10, 32, requires_grad=True)
    counts = []
    for forward in (mlp.forward, lambda x: type(mlp).forward(mlp, x)):
        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _flops}) as mode:
            forward(x).sum().backward()
        counts.append(mode.get_total_flops())
    assert 2 * 10 * 6 * 32 * 64 < counts[1] < counts[0] < 1.02 * counts[1]


def _flops(total, left, right, **others):
    return 2 * left[0] * left[1] * right[1]
