"""Finding out, by trying them against plain batches, which shortcuts are exact for a model."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpohub.model import multimodal
from grpohub.model.attention.chains import chain_pass
from grpohub.model.attention.interface import TreePass
from grpohub.model.device import Placement
from grpohub.model.network import Network
from grpohub.model.recurrent.chains import ChainRecurrence
from grpohub.model.recurrent.delta_rule import plain_delta_rule
from grpohub.model.recurrent.interface import ConvSpec
from grpohub.model.recurrent_layers import patch_recurrent_layers, recurrent_layers
from grpohub.model.tree import PrefixTree
from grpohub.types.model_input import ModelInput

LOGITS_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}
"""The largest relative error that rounding explains in the logits of a whole model."""
LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv"}


@torch.no_grad()
def probe(model: Any, placement: Placement, vocabulary: int) -> Network:
    """The model as a `Network` that uses only the shortcuts that passed."""
    patch_recurrent_layers(model, plain_delta_rule)
    plain = Network(model, placement)
    ids = torch.randint(vocabulary, (2, 8), generator=torch.Generator().manual_seed(0))
    ids[1, :3] = ids[0, :3]
    ids = ids.to(placement.device)
    expected = plain.states(ids).flatten(0, 1).float()
    # Third-party model code may fail in any way when it is called in a way it does not expect.
    try:
        with placement.autocast():
            output = model.base_model(input_ids=ids, use_cache=False)
        split = replace(plain, body_output=type(output))
        _compare(split.logits(output.last_hidden_state.flatten(0, 1)), expected, placement)
    except Exception:
        return replace(plain, no_tree="its output head cannot run apart from its body")
    split = replace(split, plain_head=_has_plain_head(split, output.last_hidden_state[0]))
    try:
        tree_pass = _try_tree(split, ids.tolist(), expected)
    except NotImplementedError as error:
        return replace(split, no_tree=str(error))
    except Exception as error:
        return replace(split, no_tree=f"its code fails on one ({type(error).__name__}: {error})")
    return replace(
        split,
        no_tree=None,
        attention_specs=tuple(tree_pass.specs),
        state_specs=tuple(tree_pass.state_specs),
    )


def _has_plain_head(network: Network, states: Tensor) -> bool:
    head = network.model.get_output_embeddings()
    # Soft-capping shows only on large logits.
    large = 100 * states
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return False
    with network.placement.autocast():
        return torch.equal(head(large[None])[0].float(), network.logits(large))


def _try_tree(network: Network, rows: list[list[int]], expected: Tensor) -> TreePass:
    config = network.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if unusual := kinds - LAYER_TYPES:
        raise NotImplementedError(f"it has {' and '.join(sorted(unusual))} layers")
    tree = PrefixTree()
    chains = [tree.add(ModelInput(row)) for row in rows]
    device = network.placement.device
    tree_pass = chain_pass(chains, device, ChainRecurrence(chains, device, plain_delta_rule))
    states = network.tree_states(tree_pass)
    _check_all_layers_ran_on(tree_pass, network.model)
    # The probe is shorter than any real window, so a window that is not passed on would not show.
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if slides and not any(spec.window for spec in tree_pass.specs):
        raise NotImplementedError("its layers do not pass on their sliding window")
    nodes = [node for chain in chains for node in chain.path.tolist()]
    _compare(network.logits(states[nodes]), expected, network.placement)
    return tree_pass


def _check_all_layers_ran_on(tree_pass: TreePass, model: Any) -> None:
    """A recurrent layer that ignores the tree could stay within bfloat16's tolerance."""
    config = model.config.get_text_config()
    towers = multimodal.towers(model)
    convolutions = sum(
        isinstance(module, torch.nn.Conv1d) and not multimodal.is_within(name, towers)
        for name, module in model.named_modules()
    )
    if convolutions > sum(isinstance(spec, ConvSpec) for spec in tree_pass.state_specs):
        raise NotImplementedError("it has state-space or other recurrent layers of its own")
    mixers = len(tree_pass.specs) + len(recurrent_layers(model))
    if not tree_pass.specs or mixers < getattr(config, "num_hidden_layers", 1):
        raise NotImplementedError("not all of its layers use transformers' attention interface")


def _compare(found: Tensor, expected: Tensor, placement: Placement) -> None:
    difference = float((found - expected).norm() / expected.norm())
    if not difference <= LOGITS_TOLERANCE[placement.dtype]:
        raise NotImplementedError(
            f"its logits on a tree differ from plain ones by {difference:.2g}"
        )
