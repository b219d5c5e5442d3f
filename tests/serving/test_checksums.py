"""The checksum check, on the layouts that vLLM's CPU build cannot show."""

import hashlib

import pytest
import torch

from grpohub.backends.vllm.checksum_verifier import ChecksumVerifier
from grpohub.backends.vllm.checksums import WeightLayout, expected_checksums

VOCABULARY = 100
BLOCK = "model.language_model.layers.0"
SERVED_BLOCK = "language_model.model.layers.0"
EMBEDDINGS = "model.language_model.embed_tokens.weight"
QKV = f"{BLOCK}.linear_attn.in_proj_qkv.weight"
Z = f"{BLOCK}.linear_attn.in_proj_z.weight"
EXPERTS = f"{BLOCK}.mlp.experts.gate_up_proj"
BIAS = f"{BLOCK}.mlp.bias"


@pytest.fixture
def tensors():
    """Some tensors of a multimodal hybrid mixture of experts, under the trainer's names."""
    torch.manual_seed(0)
    shapes = {EMBEDDINGS: (VOCABULARY, 8), QKV: (24, 8), Z: (8, 8), EXPERTS: (4, 16, 8)}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {BIAS: torch.zeros(32)}


def as_served(tensors):
    """The parameters of a server whose kernels reorder the experts' rows and a bias."""
    return {
        "language_model.model.embed_tokens.weight": torch.cat(
            [tensors[EMBEDDINGS], torch.zeros(28, 8)]
        ),
        f"{SERVED_BLOCK}.linear_attn.in_proj_qkvz.weight": torch.cat([tensors[QKV], tensors[Z]]),
        f"{SERVED_BLOCK}.mlp.experts.routed_experts.w13_weight": tensors[EXPERTS].flip(1),
        f"{SERVED_BLOCK}.mlp.bias": tensors[BIAS].flip(0),
        "visual.blocks.0.attn.qkv.weight": torch.eye(8),
    }


def start_check(is_quantized=False):
    """A function that checks one sync, from the server's parameters and the trainer's tensors."""
    layout = WeightLayout(torch.bfloat16, 1, is_quantized)
    verifier = ChecksumVerifier(layout)

    def check(parameters, tensors, second_replica=None):
        found = {}
        for replica, served in enumerate([parameters, second_replica or {}]):
            for name, parameter in served.items():
                data = parameter.bfloat16().view(torch.int16).numpy().tobytes()
                found[f"dp{replica}:pp0:pcp0:tp0:{name}"] = hashlib.sha256(data).hexdigest()
        return verifier.mismatch(found, expected_checksums(tensors, VOCABULARY, layout))

    return check


def test_healthy_syncs_pass_although_tensors_are_repacked_and_updates_round_away(tensors):
    check = start_check()
    for size in [0, 1e-12, 1e-2, 0, 1e-5, 1e-9, 1]:
        tensors = {name: t + size * torch.randn_like(t) for name, t in tensors.items()}
        assert check(as_served(tensors), tensors) is None


@pytest.mark.parametrize(
    ("name", "served_name"),
    [(EMBEDDINGS, "embed_tokens"), (Z, "in_proj_qkvz"), (EXPERTS, "w13_weight")],
)
def test_one_stale_tensor_is_named_while_the_others_are_updated(name, served_name, tensors):
    check = start_check()
    assert check(as_served(tensors), tensors) is None
    updated = {name: tensor + 0.1 for name, tensor in tensors.items()}
    assert served_name in check(as_served(updated | {name: tensors[name]}), updated)
    assert check(as_served(updated), updated) is None


def test_one_replica_that_misses_the_first_sync_of_a_resumed_run_is_caught(tensors):
    resumed = {name: tensor + 0.1 for name, tensor in tensors.items()}
    assert "dp1:" in start_check()(as_served(resumed), resumed, as_served(tensors))
    assert start_check()(as_served(resumed), resumed, as_served(resumed)) is None


def test_a_fused_tensor_with_one_stale_part_is_caught(tensors):
    check = start_check()
    assert check(as_served(tensors), tensors) is None
    updated = {name: tensor + 0.1 for name, tensor in tensors.items()}
    assert "in_proj_qkvz" in check(as_served(updated | {QKV: tensors[QKV]}), updated)


def test_an_update_may_round_away_in_a_quantised_matrix_but_not_in_the_others(tensors):
    check = start_check(is_quantized=True)
    quantized = {EXPERTS: tensors[EXPERTS].round()}
    assert check(as_served(tensors | quantized), tensors) is None
    updated = {name: tensor * 1.01 for name, tensor in tensors.items()}
    assert "embed_tokens" in check(as_served(tensors | quantized), updated)
    assert check(as_served(updated | quantized), updated) is None
