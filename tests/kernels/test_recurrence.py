"""Recurrent layers along a prefix tree, against each sequence by itself."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import references
import tiny
from grpohub.model.recurrent import delta_rule, segments
from grpohub.model.recurrent.chains import ChainRecurrence
from grpohub.model.recurrent.interface import ConvSpec, DeltaRuleInputs, DeltaRuleSpec
from grpohub.model.tree import PrefixTree
from grpohub.types.model_input import ModelInput

sequences = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=7)


def chains_of(rows):
    tree = PrefixTree()
    return [chain for row in rows if len((chain := tree.add(ModelInput(row))).tokens)], len(tree)


def error_with_gradients(found, reference, chains, inputs):
    expected = torch.cat(
        [reference(*(x[path] for x in inputs))[-len(tokens) :] for path, tokens, _ in chains]
    )
    weights = torch.randn_like(expected)
    results = []
    for output in (found, expected):
        gradients = torch.autograd.grad((output * weights).sum(), inputs)
        results.append(torch.cat([x.detach().double().flatten() for x in (output, *gradients)]))
    return tiny.relative_error(*results)


def delta_rule_error(rows, spec, kernel, device="cpu", dtype=torch.float32):
    chains, nodes = chains_of(rows)
    torch.manual_seed(0)
    query, key = torch.randn(2, nodes, spec.key_heads, spec.key_size).to(device, dtype)
    value = torch.randn(nodes, spec.value_heads, spec.value_size).to(device, dtype)
    decay, beta = torch.rand(2, nodes, spec.value_heads, device=device)
    inputs = [x.requires_grad_() for x in (query, key, value, -decay / 20, beta.to(dtype))]
    recurrence = ChainRecurrence(chains, torch.device(device), kernel)
    found = recurrence.delta_rule(0, spec, DeltaRuleInputs(*inputs))
    return error_with_gradients(found, references.delta_rule_in_float64, chains, inputs)


@settings(max_examples=60)
@given(sequences, st.sampled_from([0, 2, 32]), st.sampled_from([3, 64]))
def test_the_delta_rule_gives_each_token_the_state_of_its_own_path(rows, repeated, chunk):
    with (
        mock.patch.object(segments, "MAX_REPEATED_TOKENS", repeated),
        mock.patch.object(delta_rule, "CHUNK", chunk),
    ):
        error = delta_rule_error(rows, DeltaRuleSpec(2, 4, 8, 6), delta_rule.plain_delta_rule)
    assert error < 1e-5


@settings(max_examples=40)
@given(sequences, st.integers(2, 4))
def test_the_convolution_gives_each_token_its_own_ancestors(rows, width):
    chains, nodes = chains_of(rows)
    torch.manual_seed(0)
    x = torch.randn(nodes, 3, requires_grad=True)
    weight = torch.randn(3, width)

    def reference(x):
        return torch.conv1d(x.T, weight[:, None], padding=width - 1, groups=3).T[: len(x)]

    recurrence = ChainRecurrence(chains, torch.device("cpu"), delta_rule.plain_delta_rule)
    found = recurrence.convolve(0, ConvSpec(3, width, False, None), x, weight, None)
    assert error_with_gradients(found, reference, chains, [x]) < 1e-5


def test_replies_that_part_within_their_first_tokens_run_together():
    chains, _ = chains_of([[0] * (1500 + n) + [1] * 100 for n in range(8)])
    lengths = [len(chain.tokens) for chain in chains]
    levels = segments.segment_levels(lengths, [chain.parent for chain in chains], ends=[])
    assert [len(level) for level in levels] == [1, 8]


def test_one_long_sequence_does_not_pad_the_short_ones_to_its_length():
    lengths = delta_rule.Lengths(np.array([4000, *[40] * 30]), torch.device("cpu"))
    assert sum(bucket.tokens.numel() for bucket in lengths.padding.buckets) < 1.1 * 5200


@pytest.mark.long
def test_flash_linear_attention_under_the_interpreter_equals_float64(with_extra_gpu):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("interpret_fla.py")
    environment = os.environ | with_extra_gpu | {"TRITON_INTERPRET": "1"}
    assert float(subprocess.check_output([sys.executable, script], env=environment)) < 1e-5


@pytest.mark.skipif("cuda" not in tiny.DEVICES, reason="needs a GPU")
def test_flash_linear_attention_on_cuda_equals_float64():
    rows = [[0] * 200 + [n] * (40 * n) for n in range(1, 4)]
    spec = DeltaRuleSpec(2, 4, 128, 128)
    assert delta_rule_error(rows, spec, delta_rule.fused_delta_rule, "cuda", torch.bfloat16) < 0.02
