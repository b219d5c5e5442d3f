"""The probes of the kernels that mix a sequence's tokens: attention and recurrent layers."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpohub.model.attention.interface import AttentionSpec
from grpohub.model.attention.kv_cache import KVCache
from grpohub.model.attention.paged import PagedBatch, row_addresses
from grpohub.model.attention.tiled import TiledAttention
from grpohub.model.attention.varlen import VarlenAttention
from grpohub.model.device import Placement, upload
from grpohub.model.kernels import comparing
from grpohub.model.kernels.comparing import (
    TOLERANCE,
    branching_chains,
    compare_with_gradients,
    random_tensors,
    require_close,
)
from grpohub.model.network import Network
from grpohub.model.recurrent.chains import CachedStates, ChainRecurrence
from grpohub.model.recurrent.delta_rule import plain_delta_rule
from grpohub.model.recurrent.interface import (
    ConvSpec,
    DeltaRuleInputs,
    DeltaRuleSpec,
    Recurrence,
    StateSpec,
    state_size,
)
from grpohub.model.tree import Chain, new_nodes

PROBE_WINDOW = 37
"""Stands in for a model's sliding window, which is longer than the probes' sequences."""


def varlen_attention(network: Network, kernel: Any) -> None:
    placement = network.placement
    chains = branching_chains()
    nodes = len(new_nodes(chains))
    fast = VarlenAttention(chains, placement.device, kernel)
    plain = TiledAttention(chains, placement.device)
    for spec in _distinct_specs(network):
        inputs = _attention_inputs(placement, spec, nodes, nodes)
        compare_with_gradients(
            placement, functools.partial(fast, spec), functools.partial(plain, spec), inputs
        )


@torch.inference_mode()
def decode_attention(network: Network, kernel: Any) -> None:
    placement = network.placement
    device = placement.device
    tree = branching_chains()
    nodes = len(new_nodes(tree))
    for spec in _distinct_specs(network):
        for rows in comparing.DECODE_BATCH_SIZES:
            # Each row continues a path of the tree in a slot of its own.
            paths = [np.append(tree[row % len(tree)].path, nodes + row) for row in range(rows)]
            query, keys, values, *sinks = _attention_inputs(placement, spec, rows, nodes + rows)
            chains = [Chain(path, path[-1:]) for path in paths]
            expected = TiledAttention(chains, device)(spec, query, keys, values, *sinks)

            cache = KVCache([spec], device)
            cache.grow(nodes + rows)
            cache.write(0, torch.arange(nodes, device=device), keys[:nodes], values[:nodes])
            table = np.zeros((rows, 256), dtype=np.int32)
            for row, path in enumerate(paths):
                table[row, : len(path) - 1] = path[:-1]
            page_table = upload(table, device)
            positions = np.array([len(path) - 1 for path in paths])
            fields = (positions, new_nodes(chains), row_addresses(page_table, np.arange(rows)))
            batch = PagedBatch(cache, *(upload(field, device) for field in fields))
            found = kernel(batch, 0, spec, query, keys[nodes:], values[nodes:], *sinks)
            pairs = zip((found, *cache.layers[0]), (expected, keys, values), strict=True)
            for result, reference in pairs:
                require_close(result, reference, TOLERANCE[placement.dtype])


def _distinct_specs(network: Network) -> list[AttentionSpec]:
    specs = (
        spec._replace(window=PROBE_WINDOW) if spec.window else spec
        for spec in network.attention_specs
    )
    return list(dict.fromkeys(specs))


def _attention_inputs(
    placement: Placement, spec: AttentionSpec, queries: int, nodes: int
) -> list[Tensor]:
    """Queries, keys and values, and sinks if the layer has them."""
    *inputs, sinks = random_tensors(
        placement,
        (queries, spec.heads, spec.key_size),
        (nodes, spec.kv_heads, spec.key_size),
        (nodes, spec.kv_heads, spec.value_size),
        (spec.heads,),
    )
    return [*inputs, sinks + 3] if spec.has_sinks else inputs


def delta_rule(network: Network, kernel: Any) -> None:
    """On a tree, so that gradients pass through the states between its chains too."""
    placement = network.placement
    chains = branching_chains()
    fast = ChainRecurrence(chains, placement.device, kernel)
    plain = ChainRecurrence(chains, placement.device, plain_delta_rule)
    for spec in set(network.state_specs):
        if isinstance(spec, DeltaRuleSpec):
            compare_with_gradients(
                placement,
                functools.partial(_recur, fast, spec),
                functools.partial(_recur, plain, spec),
                _recurrent_inputs(placement, spec, len(new_nodes(chains))),
            )


@torch.inference_mode()
def decode_recurrence(network: Network, kernel: Any) -> None:
    """The kernel treats each row alike at any batch size, and a row's state is large."""
    placement = network.placement
    rows = min(comparing.DECODE_BATCH_SIZES)
    chains = [Chain(np.array([row]), np.array([0])) for row in range(rows)]
    for spec in set(network.state_specs):
        inputs = _recurrent_inputs(placement, spec, rows)
        states = random_tensors(placement, (rows, state_size([spec])))[0].float()
        expected_states = states.clone()
        by_row = expected_states.unbind()
        cached = CachedStates(by_row, list(enumerate(by_row)))
        plain = ChainRecurrence(chains, placement.device, plain_delta_rule, cached)
        fast = kernel(upload(row_addresses(states, np.arange(rows)), placement.device))
        tolerance = TOLERANCE[placement.dtype]
        require_close(_recur(fast, spec, *inputs), _recur(plain, spec, *inputs), tolerance)
        require_close(states, expected_states, tolerance)


def _recurrent_inputs(placement: Placement, spec: StateSpec, tokens: int) -> list[Tensor]:
    if isinstance(spec, ConvSpec):
        channels = spec.channels
        inputs = random_tensors(placement, (tokens, channels), (channels, spec.width), (channels,))
        return inputs if spec.has_bias else inputs[:2]
    keys = (tokens, spec.key_heads, spec.key_size)
    values = (tokens, spec.value_heads, spec.value_size)
    gates = (tokens, spec.value_heads)
    query, key, value, decay, beta = random_tensors(placement, keys, keys, values, gates, gates)
    # The decay is slow, so that a state which is lost between chains shows.
    return [query, key, value, -decay.float().abs() / 50, beta.sigmoid()]


def _recur(recurrence: Recurrence, spec: StateSpec, *inputs: Tensor) -> Tensor:
    if isinstance(spec, ConvSpec):
        x, weight = inputs[:2]
        return recurrence.convolve(0, spec, x, weight, inputs[2] if spec.has_bias else None)
    return recurrence.delta_rule(0, spec, DeltaRuleInputs(*inputs))
