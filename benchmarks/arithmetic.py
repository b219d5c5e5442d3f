"""The arithmetic that a step needs, and the rate at which this machine can do any."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers

from grpohub.model.tree import PrefixTree
from grpohub.types.tokens import Sample
from measuring import seconds_of

SIDE = 2048
TRIES = 8


class Sizes(NamedTuple):
    """The numbers of a model that decide its arithmetic, summed over its layers."""

    linear_weights: int
    adapted_features: int
    """The input and output features of the linear layers, which an adapter's size grows with."""
    expert_weights: int
    active_share: float
    """The share of the experts that one token uses."""
    head_weights: int
    query_features: int
    recurrent_state: int


@functools.cache
def sizes_of(model: str) -> Sizes:
    config = transformers.AutoConfig.from_pretrained(model).get_text_config()
    with torch.device("meta"):
        body = transformers.AutoModelForCausalLM.from_config(config).base_model
    linear = {n: m.weight.shape for n, m in body.named_modules() if isinstance(m, torch.nn.Linear)}
    experts = [p for name, p in body.named_parameters() if p.ndim == 3 and "experts" in name]
    delta_rules = [module for module in body.modules() if hasattr(module, "head_k_dim")]
    return Sizes(
        linear_weights=sum(map(math.prod, linear.values())),
        adapted_features=sum(map(sum, linear.values())),
        expert_weights=sum(weight.numel() for weight in experts),
        active_share=config.num_experts_per_tok / len(experts[0]) if experts else 0.0,
        head_weights=config.hidden_size * config.vocab_size,
        query_features=sum(shape[1] for name, shape in linear.items() if name.endswith("o_proj")),
        recurrent_state=sum(layer.head_k_dim * layer.value_dim for layer in delta_rules),
    )


def needed(model: str, rank: int, samples: Sequence[Sample], forward_passes: int = 2) -> float:
    """Floating-point operations to sample these episodes and to learn from them once, with LoRA.

    Each distinct token goes forward twice and backward once; learning alone is one forward pass.
    Frozen weights get no gradient, and the head runs only where a token was sampled. Only matmuls
    count.
    """
    tree = PrefixTree()
    keys_attended = 0
    predicting_nodes = []
    for branch in (branch for sample in samples for branch in sample.branches):
        path, tokens, _ = tree.add(branch.input.without_last_token())
        keys_attended += int(np.arange(len(path) - len(tokens), len(path)).sum()) + len(tokens)
        predicting_nodes.append(path[np.array(branch.trained) - 1])
    passes = forward_passes + 1
    sizes = sizes_of(model)
    weights = sizes.linear_weights + sizes.active_share * sizes.expert_weights
    per_token = passes * (weights + rank * sizes.adapted_features)
    # Attention is two matmuls and the delta rule three. Their backward passes cost double.
    mixing = 2 * sizes.query_features * keys_attended + 3 * sizes.recurrent_state * len(tree)
    head_rows = len(np.unique(np.concatenate(predicting_nodes)))
    head = passes * head_rows * sizes.head_weights
    return 2 * (len(tree) * per_token + (passes + 1) * mixing + head)


def tower_pass(model: str) -> float:
    """Floating-point operations of a ViT's layers on one tile of a picture."""
    config = transformers.AutoConfig.from_pretrained(model).vision_config
    patches = (config.image_size // config.patch_size) ** 2
    per_patch = 4 * config.hidden_size + 2 * config.intermediate_size + 2 * patches
    return 2 * config.num_hidden_layers * patches * config.hidden_size * per_patch


def weights_read(model: str, rows: int) -> float:
    """The weights that a decode step reads, if its rows choose their experts at random."""
    sizes = sizes_of(model)
    experts_hit = 1 - (1 - sizes.active_share) ** rows
    return sizes.linear_weights + experts_hit * sizes.expert_weights + sizes.head_weights


def peak_flops() -> float:
    """Operations a second of the fastest large float32 matmul, by either of torch's libraries."""
    x, weight = torch.randn(2, SIDE, SIDE)
    matmuls: list[Callable[[], object]] = [lambda: x @ weight, lambda: x @ weight.T]
    with contextlib.suppress(AttributeError, RuntimeError):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, SIDE)
        matmuls.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    return 2 * SIDE**3 / min(seconds_of(matmul) for matmul in matmuls for _ in range(TRIES))
