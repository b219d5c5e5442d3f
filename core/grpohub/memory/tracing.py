"""Measuring what a model saves and caches, by running the trainer's code on fake tensors."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from grpohub.memory.fake_tensors import FakeTensors, TooManyOperators, fake_kernels
from grpohub.memory.hardware import Hardware
from grpohub.memory.meta_model import silenced, stands_for
from grpohub.memory.model_shape import text_decoder
from grpohub.memory.workload import MicroBatch
from grpohub.model.adapters import GATED
from grpohub.model.attention.interface import running_pass
from grpohub.model.kernel_catalog import Kernels
from grpohub.model.kernels.patching import patch_layers
from grpohub.model.layers import repeated_layers
from grpohub.model.network import Network
from grpohub.model.recurrent.delta_rule import plain_delta_rule
from grpohub.model.recurrent.interface import ConvSpec
from grpohub.model.recurrent_layers import patch_recurrent_layers
from grpohub.model.trainable import TrainableModel
from grpohub.model.tree import Chain, PrefixTree
from grpohub.types.model_input import ModelInput

SHORT_EPISODES = (64, 128, 192)
"""The lengths from which longer episodes are extrapolated. They are whole delta rule chunks."""


@dataclass(frozen=True)
class Saved:
    """The bytes that a forward pass saves for its backward pass, besides the weights."""

    in_layers: float
    in_largest_layer: float
    outside_layers: float


@dataclass(frozen=True)
class Cached:
    """The elements that the sampler caches in all layers."""

    per_token: int
    """Keys and values."""
    per_sequence: int
    """Recurrent states."""


def trace_saved(
    trained: TrainableModel, hardware: Hardware, batch: MicroBatch, is_nf4: bool
) -> Saved:
    """What autograd saves as the model's body runs on the micro-batch."""
    with suppress(TooManyOperators):
        return _saved_on(trained, hardware, batch, is_nf4)
    # The model loops over its tokens or their blocks, so only short episodes can be traced.
    short = [replace(batch, tokens=n, prompt=1, episode=n) for n in SHORT_EPISODES]
    sizes = [astuple(_saved_on(trained, hardware, each, is_nf4)) for each in short]
    per_pair, per_token, fixed = np.polyfit(SHORT_EPISODES, sizes, deg=2).clip(min=0)
    extrapolated = fixed + batch.tokens * (per_token + per_pair * batch.episode)
    return Saved(*extrapolated.tolist())


def _saved_on(
    trained: TrainableModel, hardware: Hardware, batch: MicroBatch, is_nf4: bool
) -> Saved:
    kernels = fake_kernels(hardware)
    recomputes_mlps = hardware.is_cpu and not is_nf4
    if kernels.varlen_attention:
        # As in a run, attention that FlashAttention cannot compute takes the plain path.
        with suppress(NotImplementedError, RuntimeError):
            return _saved_with(trained, kernels, batch, recomputes_mlps)
    return _saved_with(trained, replace(kernels, varlen_attention=None), batch, recomputes_mlps)


def _saved_with(
    trained: TrainableModel, kernels: Kernels, batch: MicroBatch, recomputes_mlps: bool
) -> Saved:
    rows = batch.tokens // batch.episode
    with _fake_network(trained, kernels, recomputes_mlps) as network:
        model = network.model
        weights = {tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())}
        storages = set()

        def keep(tensor: Tensor) -> None:
            storages.add(tensor.untyped_storage())

        def saved() -> int:
            return sum(storage.nbytes() for storage in storages - weights)

        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda packed: packed),
            _measuring_layers(model, saved) as layers,
        ):
            if batch.on_tree:
                network.chain_states(_chains(batch))
            else:
                network.states(torch.zeros(rows, batch.episode, dtype=torch.long))
    sizes = [size for _, size in layers]
    in_layers = sum(count * size for count, size in layers)
    # Shorter episodes can fill a plain batch to its limit.
    scale = 1 if batch.on_tree else batch.tokens / (rows * batch.episode)
    return Saved(scale * in_layers, scale * max(sizes), scale * (saved() - sum(sizes)))


@torch.no_grad()
def trace_cached(trained: TrainableModel, has_tree: bool) -> Cached:
    """What the layers cache of one token: on the prefix tree, or else in transformers' cache."""
    with _fake_network(trained, Kernels(), recomputes_mlps=False) as network:
        layers = _cached_on_tree(network) if has_tree else _cached_by_transformers(network)
    return Cached(
        per_token=sum(count * int(sizes[0]) for count, sizes in layers),
        per_sequence=sum(count * int(sizes[1]) for count, sizes in layers),
    )


def _cached_on_tree(network: Network) -> list[tuple[int, Any]]:
    def cached() -> np.ndarray:
        tree_pass = running_pass.get()
        assert tree_pass is not None
        per_token = sum(spec.bytes_per_token // spec.dtype.itemsize for spec in tree_pass.specs)
        return np.array([per_token, tree_pass.state_size])

    with _measuring_layers(network.model, cached) as layers:
        network.chain_states([PrefixTree().add(ModelInput([0]))])
    return layers


def _cached_by_transformers(network: Network) -> list[tuple[int, Any]]:
    def elements(value: Any) -> int:
        return sum(leaf.numel() for leaf in tree_leaves(value) if isinstance(leaf, Tensor))

    with _measuring_layers(network.model, lambda: 0):
        output = network.call(torch.zeros(1, 1, dtype=torch.long), use_cache=True)
    cache = next((value for value in output.values() if isinstance(value, Cache)), None)
    layers = []
    for layer, cached in zip(_layers(network.model), getattr(cache, "layers", ()), strict=False):
        per_token = elements([getattr(cached, name, None) for name in ("keys", "values")])
        layers.append((stands_for(layer), (per_token, elements(vars(cached)) - per_token)))
    return layers


@contextmanager
def _fake_network(
    trained: TrainableModel, kernels: Kernels, recomputes_mlps: bool
) -> Iterator[Network]:
    """A copy of the model with fake weights, whose layers use these kernels."""
    model = copy.deepcopy(trained.model)
    if not recomputes_mlps:
        # `fuse_adapters` makes gated MLPs recompute on any CPU tensor, even one that fakes a GPU's.
        for module in model.modules():
            if type(module).__name__ in GATED:
                vars(module).pop("forward", None)
    patch_recurrent_layers(model, plain_delta_rule)
    patch_layers(model, kernels)
    has_body = getattr(model, "base_model", model) is not model
    # torch logs a traceback for each operator that fails, although the plan has a fallback.
    with silenced("torch._subclasses.fake_tensor"), FakeTensors(model):
        yield Network(
            model,
            trained.placement,
            body_output=BaseModelOutput if has_body else None,
            # Any spec makes the network prepare for recurrent layers.
            state_specs=(ConvSpec(0, 0, False, None),),
            kernels=kernels,
        )


@contextmanager
def _measuring_layers(model: Any, measure: Callable[[], Any]) -> Iterator[list[tuple[int, Any]]]:
    """Lists for each layer that runs how many it stands for, and what it adds to `measure()`."""
    measured = []
    output = None

    def run_layer(forward: Callable[..., Any], count: int, *args: Any, **kwargs: Any) -> Any:
        nonlocal output
        # A dropped layer passes on the output of the one before it.
        if count:
            before = measure()
            output = forward(*args, **kwargs)
            measured.append((count, measure() - before))
        return output

    for layer in _layers(model):
        layer.forward = functools.partial(run_layer, layer.forward, stands_for(layer))
    yield measured


def _layers(model: Any) -> list[Any]:
    """A model plugin without repeated layers counts as one layer."""
    return repeated_layers(text_decoder(model)) or [getattr(model, "base_model", model)]


def _chains(batch: MicroBatch) -> list[Chain]:
    """Groups of episodes that share their prompts, with as many tokens as the micro-batch has."""
    tree = PrefixTree()
    chains = []
    for episode in itertools.count():
        group, member = divmod(episode, batch.group_size)
        room = batch.tokens - len(tree) + (batch.prompt if member else 0)
        ids = [group] * batch.prompt + [member] * (batch.episode - batch.prompt)
        chains.append(tree.add(ModelInput(ids[:room])))
        if len(tree) >= batch.tokens:
            break
    return chains
