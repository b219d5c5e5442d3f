"""Comparing each fast kernel with the plain path, on the device, before a run relies on it.

The probes run single operations on random inputs. That allows a tight tolerance and long
sequences, and it needs none of the model's weights, which FSDP may have sharded.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpohub.api.errors import describe
from grpohub.policy.attention.interface import AttentionSpec
from grpohub.policy.attention.kv_cache import KVCache
from grpohub.policy.attention.paged import PagedBatch
from grpohub.policy.attention.tiled import TiledAttention
from grpohub.policy.attention.varlen import VarlenAttention
from grpohub.policy.kernels import patching
from grpohub.policy.kernels.catalog import NAMES, Kernels
from grpohub.policy.network import Network
from grpohub.policy.tree import Chain, PrefixTree

log = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03}
"""The largest relative error that rounding explains in one operation."""
PROBE_WINDOW = 37
"""Stands in for a model's sliding window, which is longer than the probes' sequences."""
DECODE_BATCH_SIZES = (3, 512)
"""The decode kernel splits the keys of a small batch, and not those of a large one."""


def probe_kernels(network: Network, offered: Kernels) -> Kernels:
    """The offered kernels that apply to this model and agree with the plain path."""
    passed = Kernels()
    for field, (applies, probe) in _PROBES.items():
        kernel = getattr(offered, field)
        if kernel is None or not applies(network):
            continue
        # A compiler or a driver can fail in any way.
        try:
            with torch.enable_grad():
                probe(network, kernel)
        except Exception as error:
            warn_of_fallback(NAMES[field], error)
        else:
            passed = replace(passed, **{field: kernel})
    return passed


def warn_of_fallback(fast_path: str, error: Exception) -> None:
    cause = str(error) if isinstance(error, NotImplementedError) else describe(error)
    first_lines = " ".join(cause.strip().splitlines()[:2])
    log.warning("Not using %s, so a slower path runs: %s", fast_path, first_lines)


def require_close(found: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise unless the relative error is within the tolerance."""
    difference = found.detach().float() - expected.detach().float()
    error = float(difference.norm() / expected.detach().float().norm())
    if not error <= tolerance:
        raise NotImplementedError(f"its result differs from the plain one by {error:.2g}")


def _probe_varlen_attention(network: Network, kernel: Any) -> None:
    device = network.placement.device
    chains = _branching_chains()
    nodes = sum(len(chain.tokens) for chain in chains)
    fast = VarlenAttention(chains, device, kernel)
    plain = TiledAttention(chains, device)
    for spec in _distinct_specs(network):
        inputs = _attention_inputs(network, spec, nodes, nodes)
        _compare(network, functools.partial(fast, spec), functools.partial(plain, spec), inputs)


@torch.inference_mode()
def _probe_decode_attention(network: Network, kernel: Any) -> None:
    device = network.placement.device
    tree = _branching_chains()
    nodes = sum(len(chain.tokens) for chain in tree)
    for spec in _distinct_specs(network):
        for rows in DECODE_BATCH_SIZES:
            # Each row continues a path of the tree in a slot of its own.
            paths = [np.append(tree[row % len(tree)].path, nodes + row) for row in range(rows)]
            query, keys, values = _attention_inputs(network, spec, rows, nodes + rows)
            chains = [Chain(path, path[-1:]) for path in paths]
            expected = TiledAttention(chains, device)(spec, query, keys, values)

            cache = KVCache([spec], device)
            cache.grow(nodes + rows)
            cache.write(0, torch.arange(nodes, device=device), keys[:nodes], values[:nodes])
            batch = _paged_batch(cache, paths, device)
            found = kernel(batch, 0, spec, query, keys[nodes:], values[nodes:])
            pairs = zip((found, *cache.layers[0]), (expected, keys, values), strict=True)
            for result, reference in pairs:
                require_close(result, reference, TOLERANCE[network.placement.dtype])


def _probe_rms_norm(network: Network, kernel: Any) -> None:
    norms = patching.rms_norms(network.model)
    for norm_class, size in dict.fromkeys((type(norm), len(norm.weight)) for norm in norms):
        inputs = _random(network, (2, 19, size), (size,))
        fast = functools.partial(kernel, eps=0.1)
        _compare(network, fast, functools.partial(_plain_norm, norm_class, eps=0.1), inputs)


def _plain_norm(norm_class: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norm_class.forward(SimpleNamespace(weight=weight, variance_epsilon=eps), x)


def _probe_rotary(network: Network, fuse: Any) -> None:
    layers = patching.rotary_layers(network.model)
    for layer_class, head_size in dict.fromkeys((type(x), x.head_dim) for x in layers):
        plain = patching.rotary_function(layer_class)
        query, key, cos, sin = _random(
            network, (1, 19, 6, head_size), (1, 19, 3, head_size), *[(1, 19, head_size)] * 2
        )
        fast_rotation = functools.partial(_rotate, fuse(plain), cos, sin)
        plain_rotation = functools.partial(_rotate, plain, cos, sin)
        _compare(network, fast_rotation, plain_rotation, [query, key])


def _rotate(rotary: Any, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.cat(rotary(query.transpose(1, 2), key.transpose(1, 2), cos, sin), dim=1)


def _probe_swiglu(network: Network, kernel: Any) -> None:
    mlp = patching.swiglu_mlps(network.model)[0]
    # The compiler tunes its kernel for the first size that it sees, so this one is realistic.
    inputs = _random(network, *[(1, 256, mlp.down_proj.in_features)] * 2)
    _compare(network, kernel, lambda gate, up: mlp.act_fn(gate) * up, inputs)


def _probe_log_softmax(network: Network, kernel: Any) -> None:
    device = network.placement.device
    vocabulary = network.model.get_output_embeddings().out_features
    (logits,) = _random(network, (256, vocabulary))
    targets = torch.arange(len(logits), device=device) * 7 % vocabulary
    temperature = torch.tensor(0.7, device=device)
    with torch.no_grad():
        found = kernel(logits, targets, temperature)
    scaled = (logits.float() / temperature).requires_grad_()
    distribution = torch.distributions.Categorical(logits=scaled)
    logprobs = distribution.log_prob(targets)
    expected = (logprobs, distribution.entropy(), *torch.autograd.grad(logprobs.sum(), scaled))
    tolerances = [TOLERANCE[dtype] for dtype in (torch.float32, torch.float32, logits.dtype)]
    for result, reference, tolerance in zip(found, expected, tolerances, strict=True):
        require_close(result, reference, tolerance)


def _compare(
    network: Network,
    fast: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor],
) -> None:
    """Compare the trainer's outputs and gradients, and the sampler's outputs."""
    tolerance = TOLERANCE[network.placement.dtype]
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    with network.placement.autocast():
        found = fast(*leaves)
        expected = plain(*leaves)
        with torch.inference_mode():
            require_close(fast(*(tensor.clone() for tensor in inputs)), expected, tolerance)
    require_close(found, expected, tolerance)
    output_gradient = expected.detach().flip(-1)
    found_gradients = torch.autograd.grad(found, leaves, output_gradient.to(found.dtype))
    expected_gradients = torch.autograd.grad(expected, leaves, output_gradient)
    for result, reference in zip(found_gradients, expected_gradients, strict=True):
        require_close(result, reference, tolerance)


def _branching_chains() -> list[Chain]:
    """A tree with a long shared prefix, a branch of a branch, a single token and a second root."""
    prefix = [0] * 150
    sequences = [prefix + [1] * 70, prefix + [2] * 9, [3] * 5, prefix + [2] * 4 + [4]]
    tree = PrefixTree()
    return [tree.add(ids) for ids in sequences]


def _distinct_specs(network: Network) -> list[AttentionSpec]:
    specs = network.attention_specs
    return list(dict.fromkeys(spec._replace(window=spec.window and PROBE_WINDOW) for spec in specs))


def _attention_inputs(
    network: Network, spec: AttentionSpec, queries: int, nodes: int
) -> list[Tensor]:
    return _random(
        network,
        (queries, spec.heads, spec.key_size),
        (nodes, spec.kv_heads, spec.key_size),
        (nodes, spec.kv_heads, spec.value_size),
    )


def _paged_batch(cache: KVCache, paths: list[np.ndarray], device: torch.device) -> PagedBatch:
    """The page table holds the paths in reverse order, so that its rows are not the batch's."""
    table = np.zeros((len(paths), 256), dtype=np.int32)
    for row, path in enumerate(reversed(paths)):
        table[row, : len(path)] = path
    return PagedBatch(
        cache=cache,
        page_table=torch.from_numpy(table).to(device),
        table_rows=torch.arange(len(paths), device=device).flip(0),
        positions=torch.tensor([len(path) - 1 for path in paths], device=device),
    )


def _random(network: Network, *shapes: tuple[int, ...]) -> list[Tensor]:
    placement = network.placement
    rng = torch.Generator(placement.device).manual_seed(0)
    return [
        torch.randn(shape, generator=rng, device=placement.device, dtype=placement.dtype)
        for shape in shapes
    ]


_PROBES: dict[str, tuple[Callable[[Network], object], Callable[[Network, Any], None]]] = {
    "varlen_attention": (lambda network: network.attention_specs, _probe_varlen_attention),
    "decode_attention": (lambda network: network.attention_specs, _probe_decode_attention),
    "rms_norm": (lambda network: patching.rms_norms(network.model), _probe_rms_norm),
    "fuse_rotary": (lambda network: patching.rotary_layers(network.model), _probe_rotary),
    "swiglu": (lambda network: patching.swiglu_mlps(network.model), _probe_swiglu),
    "log_softmax": (lambda network: network.plain_head, _probe_log_softmax),
}
"""For each field of `Kernels`: whether a model has a use for it, and its probe."""
