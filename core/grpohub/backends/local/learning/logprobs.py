"""The log-probs and entropies of a micro-batch's sampled tokens, with gradients."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpohub.backends.local.learning import head
from grpohub.backends.local.learning.batches import MicroBatch
from grpohub.model.device import upload
from grpohub.model.network import Network
from grpohub.model.token_masks import LogitMasks
from grpohub.model.tree import Ints, PrefixTree, first_occurrences
from grpohub.types.model_input import ModelInput


def token_logprobs(
    network: Network, batch: MicroBatch, temperature: float, *, tree: bool
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropies, each [sampled tokens], one sequence after another."""
    inputs = [sequence.inputs for sequence in batch]
    states, paths = (_tree_states if tree else _plain_states)(network, inputs)
    # A token is predicted by the state before it. Sequences that agree so far share the pair.
    rows = np.concatenate([path[s.trained - 1] for s, path in zip(batch, paths, strict=True)])
    targets = np.concatenate([sequence.targets for sequence in batch])
    distinct, places = first_occurrences(rows << 32 | targets)
    masks = list(itertools.chain.from_iterable(sequence.masks for sequence in batch))
    logit_masks = None
    if any(masks):
        # One prompt may have been answered under several grammars.
        _, mask_numbers = first_occurrences(np.fromiter(map(id, masks), dtype=np.int64))
        distinct, places = first_occurrences(places << 32 | mask_numbers)
        logit_masks = LogitMasks.of([masks[n] for n in distinct.tolist()], states.device)
    row_index, target_ids, order = (
        upload(array, states.device) for array in (rows[distinct], targets[distinct], places)
    )
    states = states.index_select(0, row_index)
    scores = head.score(network, states, target_ids, temperature, logit_masks)
    logprobs, entropy = (score.index_select(0, order) for score in scores)
    return logprobs, entropy


def _tree_states(network: Network, inputs: list[ModelInput]) -> tuple[Tensor, list[Ints]]:
    tree = PrefixTree()
    chains = [tree.add(sequence) for sequence in inputs]
    states = network.chain_states([chain for chain in chains if len(chain.tokens)])
    return states, [chain.path for chain in chains]


def _plain_states(network: Network, inputs: list[ModelInput]) -> tuple[Tensor, list[Ints]]:
    # No real token of a causal model sees padding on its right, so no mask is needed.
    rows = [torch.from_numpy(np.array(sequence.ids, dtype=np.int64)) for sequence in inputs]
    ids = pad_sequence(rows, batch_first=True)
    states = network.states(ids.to(network.placement.device), [row.images for row in inputs])
    return states.flatten(0, 1), list(np.arange(ids.numel()).reshape(ids.shape))
