"""Attention along a prefix tree, against attention over each sequence by itself."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import references
import tiny
from grpohub.model.attention import varlen
from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.tree import PrefixIndex, PrefixTree
from grpohub.types.model_input import ModelInput

sequences = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=7)


@given(sequences)
def test_the_tree_has_one_node_for_each_distinct_prefix(rows):
    tree = PrefixTree()
    nodes = {}
    for row in rows:
        chain = tree.add(ModelInput(row))
        known = sum(tuple(row[: n + 1]) in nodes for n in range(len(row)))
        expected = [nodes.setdefault(tuple(row[: n + 1]), len(nodes)) for n in range(len(row))]
        assert (chain.path.tolist(), chain.tokens.tolist()) == (expected, row[known:])
    assert len(tree) == len(nodes)


@given(sequences, st.lists(st.integers(0, 1), max_size=14))
def test_the_index_finds_the_longest_stored_sequence_that_is_a_prefix(rows, query):
    index = PrefixIndex()
    for key in {ModelInput(row).key for row in rows}:
        index.add(key)
    longest = max((row for row in rows if query[: len(row)] == row), key=len, default=None)
    assert index.longest_prefix_of(ModelInput(query).key) == (longest and ModelInput(longest).key)


def error_against_float64(rows, spec, kernel, device):
    """The relative error of the output together with the gradients of queries, keys and values."""
    tree = PrefixTree()
    chains = [chain for row in rows if len((chain := tree.add(ModelInput(row))).tokens)]
    torch.manual_seed(0)
    shapes = [(len(tree), heads, spec.key_size) for heads in (spec.heads, *[spec.kv_heads] * 2)]
    inputs = [torch.randn(shape).to(device, spec.dtype).requires_grad_() for shape in shapes]
    sinks = (
        [torch.randn(spec.heads).to(device, spec.dtype).requires_grad_()] if spec.has_sinks else []
    )
    found = varlen.VarlenAttention(chains, torch.device(device), kernel)(spec, *inputs, *sinks)
    expected = torch.cat(
        [
            references.attention_in_float64(spec, *(x[path] for x in inputs), *sinks)[
                -len(tokens) :
            ]
            for path, tokens, _ in chains
        ]
    )
    weights = torch.randn_like(expected)
    results = [
        torch.cat([output.double().flatten(), *(gradient.flatten() for gradient in gradients)])
        for output in (found, expected)
        for gradients in [torch.autograd.grad((output * weights).sum(), inputs + sinks)]
    ]
    return tiny.relative_error(*(result.detach() for result in results))


@pytest.mark.parametrize("kernel", [varlen.flash_varlen, varlen.plain_varlen])
@pytest.mark.parametrize("has_sinks", [False, True])
@settings(max_examples=40)
@given(sequences, st.sampled_from([None, 1, 4]), st.sampled_from([9, 1000]), st.integers(0, 3))
def test_the_index_tensors_give_each_token_its_own_path(
    kernel, has_sinks, rows, window, max_keys, max_saved
):
    spec = AttentionSpec(4, 2, 8, 8, torch.float64, 0.4, window, has_sinks=has_sinks)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(varlen, "MAX_KEYS_PER_CALL", max_keys))
        stack.enter_context(mock.patch.object(varlen, "MAX_SAVED_KEYS_PER_QUERY", max_saved))
        stack.enter_context(mock.patch.object(varlen, "QUERY_BLOCK", 3))
        assert error_against_float64(rows, spec, kernel, "cpu") < 1e-12


def test_the_backward_pass_keeps_no_copies_of_a_long_shared_prefix():
    tree = PrefixTree()
    chains = [tree.add(ModelInput([0] * 100 + [n])) for n in range(32)]
    attention = varlen.VarlenAttention(chains, torch.device("cpu"), varlen.flash_varlen)
    inputs = [torch.randn(len(tree), 1, 8, requires_grad=True) for _ in range(3)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        attention(AttentionSpec(1, 1, 8, 8, torch.float32, 1.0), *inputs)
    assert sum(saved) == 3 * len(tree) * 8


def test_torchs_own_operator_accepts_the_call():
    spec = AttentionSpec(4, 2, 64, 64, torch.bfloat16, 0.1, window=5)
    tree = PrefixTree()
    chains = [tree.add(ModelInput([0, 0, 0, n])) for n in range(3)]
    attention = varlen.VarlenAttention(chains, torch.device("meta"), varlen.flash_varlen)
    inputs = [torch.empty(6, heads, 64, dtype=spec.dtype, device="meta") for heads in (4, 2, 2)]
    assert attention(spec, *inputs).shape == (6, 4, 64)


@pytest.mark.skipif("cuda" not in tiny.DEVICES, reason="needs a GPU")
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_flash_attention_on_cuda_equals_float64(has_sinks, window):
    rows = [[0] * 700 + [n] * (90 * n) for n in range(1, 6)]
    spec = AttentionSpec(8, 2, 128, 128, torch.bfloat16, 0.09, window, has_sinks=has_sinks)
    assert error_against_float64(rows, spec, varlen.flash_varlen, "cuda") < 0.02
