"""Recurrent layers along a prefix tree: each chain starts from the state that its parent left."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d
from transformers.activations import ACT2FN

from grpohub.model.device import upload
from grpohub.model.recurrent.delta_rule import DeltaRuleKernel, Lengths
from grpohub.model.recurrent.interface import (
    ConvSpec,
    DeltaRuleInputs,
    DeltaRuleSpec,
    State,
    StateSpec,
    layer_state,
)
from grpohub.model.recurrent.segments import segment_levels
from grpohub.model.tree import Chain, Ints, new_nodes


class CachedStates(NamedTuple):
    """The states that a pass of the sampler reads and writes. A state may be in both fields."""

    initial: Sequence[State]
    """For each chain, the state before it. It is unused if the pass computes the chain's parent."""
    final: Sequence[tuple[int, State]]
    """Nodes of the pass, each with a state that is to hold the sequence up to and including it."""


class _ConvIndex(NamedTuple):
    """Rows of the pass's tokens, followed by those of each chain's initial state."""

    padded: Tensor
    """Each chain's tokens, behind the inputs that precede them."""
    outputs: Tensor
    final: Tensor


class _Level(NamedTuple):
    lengths: Lengths
    sources: Ints
    device_sources: Tensor
    final: list[tuple[int, State]]
    """The segments whose final state is wanted, and where."""


class _DeltaRuleIndex(NamedTuple):
    levels: list[_Level]
    tokens: Tensor
    outputs: Tensor


class ChainRecurrence:
    """The `Recurrence` of one pass over these chains. Without `states`, roots start empty."""

    def __init__(
        self,
        chains: Sequence[Chain],
        device: torch.device,
        kernel: DeltaRuleKernel,
        states: CachedStates | None = None,
    ) -> None:
        self._device = device
        self._kernel = kernel
        self._states = states
        self._lengths = np.array([len(chain.tokens) for chain in chains])
        self._firsts = self._lengths.cumsum() - self._lengths
        nodes = new_nodes(chains)
        parents = _places(nodes, [chain.parent for chain in chains])
        self._parents = np.where(parents < self._firsts, parents, -1)
        self._final = states.final if states else ()
        self._final_places = _places(nodes, [node for node, _ in self._final])
        self._conv_indexes: dict[int, _ConvIndex] = {}

    def convolve(
        self, offset: int, spec: ConvSpec, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        if spec.width not in self._conv_indexes:
            self._conv_indexes[spec.width] = self._conv_index(spec.width - 1)
        index = self._conv_indexes[spec.width]
        initial = self._initial(offset, spec, range(len(self._lengths)))
        rows = torch.cat([x, initial.flatten(0, 1).to(x.dtype)])
        if self._final:
            last_inputs = rows.index_select(0, index.final).float().view(-1, *spec.shape)
            _store(offset, spec, [state for _, state in self._final], last_inputs.unbind())
        padded = rows.index_select(0, index.padded).to(weight.dtype)
        output = conv1d(padded.T, weight[:, None], bias, groups=spec.channels)
        output = output.T.index_select(0, index.outputs)
        return (ACT2FN[spec.activation](output) if spec.activation else output).to(x.dtype)

    def delta_rule(self, offset: int, spec: DeltaRuleSpec, inputs: DeltaRuleInputs) -> Tensor:
        levels, tokens, places = self._delta_rule_index
        sizes = [int(level.lengths.lengths.sum()) for level in levels]
        by_level = zip(*(x.index_select(0, tokens).split(sizes) for x in inputs), strict=True)
        states = self._initial(offset, spec, levels[0].sources.tolist())
        outputs: list[Tensor] = []
        for level, tensors in zip(levels, by_level, strict=True):
            if outputs:
                states = states.index_select(0, level.device_sources)
            output, states = self._kernel(DeltaRuleInputs(*tensors), states, level.lengths)
            outputs.append(output)
            if level.final:
                values = [states[segment] for segment, _ in level.final]
                _store(offset, spec, [state for _, state in level.final], values)
        return torch.cat(outputs).index_select(0, places)

    def _initial(self, offset: int, spec: StateSpec, chains: Sequence[int]) -> Tensor:
        if self._states is None:
            return torch.zeros(len(chains), *spec.shape, device=self._device)
        return torch.stack([layer_state(self._states.initial[i], offset, spec) for i in chains])

    def _conv_index(self, history: int) -> _ConvIndex:
        tokens = int(self._lengths.sum())
        chains = np.arange(len(self._lengths))
        previous = np.arange(tokens + history * len(chains)) - 1
        last_initial_rows = tokens + history * (chains + 1) - 1
        previous[self._firsts] = np.where(self._parents < 0, last_initial_rows, self._parents)

        def windows_ending_at(rows: Ints) -> Ints:
            columns = [rows]
            while len(columns) < history:
                columns.insert(0, previous[columns[0]])
            return np.stack(columns, 1).ravel()

        preceding = windows_ending_at(previous[self._firsts])
        padded = np.insert(np.arange(tokens), self._firsts.repeat(history), preceding)
        outputs = np.arange(tokens) + history * chains.repeat(self._lengths)
        arrays = (padded, outputs, windows_ending_at(self._final_places))
        return _ConvIndex(*(upload(array, self._device) for array in arrays))

    @cached_property
    def _delta_rule_index(self) -> _DeltaRuleIndex:
        final_places = self._final_places.tolist()
        by_level = segment_levels(self._lengths.tolist(), self._parents.tolist(), final_places)
        levels = []
        for segments in by_level:
            lengths = np.array([len(segment.tokens) for segment in segments])
            sources = np.array([segment.source for segment in segments])
            ending_at = {int(segment.tokens[-1]): i for i, segment in enumerate(segments)}
            wanted = zip(final_places, self._final, strict=True)
            final = [(ending_at[end], state) for end, (_, state) in wanted if end in ending_at]
            device_sources = upload(sources, self._device)
            levels.append(_Level(Lengths(lengths, self._device), sources, device_sources, final))
        ordered = [segment for segments in by_level for segment in segments]
        tokens = np.concatenate([segment.tokens for segment in ordered])
        is_own = np.concatenate([np.arange(len(s.tokens)) >= s.repeated for s in ordered])
        outputs = np.flatnonzero(is_own)[np.argsort(tokens[is_own])]
        return _DeltaRuleIndex(levels, upload(tokens, self._device), upload(outputs, self._device))


def _places(nodes: Ints, wanted: Sequence[int]) -> Ints:
    """Where each of the wanted nodes lies in `nodes`, or -1."""
    order = np.argsort(nodes)
    found = order[np.searchsorted(nodes, wanted, sorter=order).clip(max=len(nodes) - 1)]
    return np.where(nodes[found] == wanted, found, -1)


def _store(offset: int, spec: StateSpec, states: list[State], values: Sequence[Tensor]) -> None:
    torch._foreach_copy_([layer_state(state, offset, spec) for state in states], list(values))
