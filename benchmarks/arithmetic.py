"""The arithmetic that a step needs, and the rate at which this machine can do any."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grpohub.api.tokens import Sample
from grpohub.policy.tree import PrefixTree

SIDE = 2048
TRIES = 8


def needed(config: Any, rank: int, samples: Sequence[Sample], forward_passes: int = 2) -> float:
    """Floating-point operations to sample these episodes and to learn from them once, with LoRA.

    Each distinct token goes forward twice and backward once; learning alone is one forward pass.
    Frozen weights get no gradient, and the head runs only where a token was sampled. Only matmuls
    count.
    """
    tree = PrefixTree()
    keys_attended = 0
    predicting_nodes = []
    for branch in (branch for sample in samples for branch in sample.branches):
        path, tokens = tree.add(branch.ids[:-1])
        keys_attended += int(np.arange(len(path) - len(tokens), len(path)).sum()) + len(tokens)
        predicting_nodes.append(path[np.array(branch.trained) - 1])
    passes = forward_passes + 1
    shapes = _linear_shapes(config)
    layer = passes * sum(a * b + rank * (a + b) for a, b in shapes)
    # Attention is two matmuls, and its backward pass costs double.
    attention = (passes + 1) * 2 * shapes[0][1] * keys_attended
    body = config.num_hidden_layers * (len(tree) * layer + attention)
    head_rows = len(np.unique(np.concatenate(predicting_nodes)))
    return 2 * (body + passes * head_rows * config.hidden_size * config.vocab_size)


def matmul_weights(config: Any) -> int:
    """The weights of the layers and the head, which every decode step reads."""
    layer = sum(a * b for a, b in _linear_shapes(config))
    return config.num_hidden_layers * layer + config.hidden_size * config.vocab_size


def _linear_shapes(config: Any) -> list[tuple[int, int]]:
    """The matmul shapes of one layer, from the query projection on."""
    hidden = config.hidden_size
    head_size = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries = head_size * config.num_attention_heads
    keys = head_size * config.num_key_value_heads
    return [(hidden, queries), (hidden, keys)] * 2 + [(hidden, config.intermediate_size)] * 3


def peak_flops() -> float:
    """Operations a second of the fastest large float32 matmul, by either of torch's libraries."""
    import torch

    x, weight = torch.randn(2, SIDE, SIDE)
    matmuls: list[Callable[[], object]] = [lambda: x @ weight, lambda: x @ weight.T]
    with contextlib.suppress(AttributeError, RuntimeError):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, SIDE)
        matmuls.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    return 2 * SIDE**3 / min(_seconds(matmul) for matmul in matmuls for _ in range(TRIES))


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
