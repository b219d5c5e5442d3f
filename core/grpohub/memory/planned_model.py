"""The policy's weights, activations and cache under any settings, without loading it."""

import copy
import functools
import logging
import re
from dataclasses import dataclass, replace

import torch

from grpohub.config.schema import Settings
from grpohub.memory.hardware import FLOAT32, Hardware
from grpohub.memory.meta_model import as_trainable, build_meta_model, drop_repeated_layers
from grpohub.memory.model_shape import read_shape
from grpohub.memory.tracing import Cached, Saved, trace_cached, trace_saved
from grpohub.memory.weights import WeightBytes, weight_bytes
from grpohub.memory.workload import MicroBatch
from grpohub.model.quantization import BITSANDBYTES
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)

MAX_SAVED_PER_FEATURE = 640
"""A bound on a layer's saved bytes for each token and hidden feature. Mamba's saves about 500."""
MAX_SAVED_PER_PAIR = 1 / 4
"""The same for each pair of tokens and hidden feature: 16 bytes for each head of size 64."""


@dataclass(frozen=True)
class PassSizes:
    saved: Saved
    cached: Cached
    why_untraced: str | None = None
    """The error that the model's code raised on fake tensors. The sizes are then upper bounds."""


class PlannedModel:
    """Sets a meta model up and traces it as various settings ask, each time only once."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._base = build_meta_model(source)
        self.shape = read_shape(self._base)
        self._trainable = functools.cache(self._make_trainable)
        self._gathered = functools.cache(_as_gathered)
        self._weight_bytes = functools.cache(weight_bytes)
        self._sizes = functools.cache(self._trace)
        self._cached: Cached | None = None

    def trainable(self, settings: Settings, hardware: Hardware) -> TrainableModel:
        """The model as the trainer would have it, but with two layers of each kind."""
        return self._trainable(hardware.dtype, _lora(settings))

    def weights(self, settings: Settings, hardware: Hardware) -> WeightBytes:
        trained = self.trainable(settings, hardware)
        uses_muon = settings.optimizer.name == "muon"
        return self._weight_bytes(trained, self._is_nf4(settings), uses_muon)

    def weight_bounds(self, settings: Settings, hardware: Hardware) -> WeightBytes:
        """Generous sizes that spare setting the model up, unless a saved adapter decides them."""
        if self.source.adapter:
            return self.weights(settings, hardware)
        # A tied head and two fused projections each get two adapters for one matrix.
        adapter = 2 * settings.lora.rank * self.shape.rows_and_columns
        whole = FLOAT32 * (self.shape.parameters + adapter)
        return WeightBytes(
            frozen=whole,
            towers=whole if self.shape.tower else 0,
            trainable=whole,
            optimizer=2 * whole,
            inference_copy=whole,
            autocast_copies=whole,
            untied_head=whole,
            packed=whole,
            dequantized=whole,
            head_trains=True,
        )

    def traced_sizes(self, settings: Settings, hardware: Hardware, batch: MicroBatch) -> PassSizes:
        trained = self.trainable(settings, hardware)
        # An adapter is too small for its dtype to matter.
        if hardware.shards_model(settings) and not settings.lora.rank:
            trained = self._gathered(trained)
        one_device = replace(hardware, ranks=None, machines=1)
        return self._sizes(trained, one_device, batch, self._is_nf4(settings))

    def upper_bounds(self, batch: MicroBatch) -> PassSizes:
        """Generous sizes that take no trace."""
        shape = self.shape
        layers = max(1, shape.layers)
        per_feature = MAX_SAVED_PER_FEATURE + MAX_SAVED_PER_PAIR * batch.episode
        layer = batch.tokens * shape.hidden_size * per_feature
        return PassSizes(Saved(layers * layer, layer, 0), Cached(2 * shape.hidden_size * layers, 0))

    def _trace(
        self, trained: TrainableModel, hardware: Hardware, batch: MicroBatch, is_nf4: bool
    ) -> PassSizes:
        # Third-party model code may depend on the values of its tensors in any way.
        try:
            saved = trace_saved(trained, hardware, batch, is_nf4)
            self._cached = self._cached or trace_cached(trained, self.shape.has_tree)
        except Exception as error:
            log.debug("The model does not run on fake tensors.", exc_info=True)
            bounds = self.upper_bounds(batch)
            return PassSizes(bounds.saved, bounds.cached, f"{type(error).__name__}: {error}")
        return PassSizes(saved, self._cached)

    def _is_nf4(self, settings: Settings) -> bool:
        return settings.quantization == "nf4" or self.shape.quantization == BITSANDBYTES

    def _make_trainable(self, dtype: torch.dtype, lora: Lora | None) -> TrainableModel:
        # Adapting all layers takes half a second, and is needed only if they may then differ.
        names_a_layer = lora and re.search(r"\b\d+\b", str(lora.targets))
        if not (self.source.adapter or names_a_layer):
            drop_repeated_layers(self._base)
        trained = as_trainable(self._base, self.source, dtype, lora)
        drop_repeated_layers(trained.model)
        return trained


def _as_gathered(trained: TrainableModel) -> TrainableModel:
    """The model as FSDP2 runs it: in the compute dtype, so that autocast copies no weight."""
    if trained.placement.dtype == torch.float32:
        return trained
    gathered = copy.copy(trained)
    gathered.model = copy.deepcopy(trained.model)
    for parameter in gathered.trainable.values():
        parameter.data = parameter.data.to(trained.placement.dtype)
    return gathered


def _lora(settings: Settings) -> Lora | None:
    rank = settings.lora.rank
    targets = settings.lora.targets
    hashable_targets = targets if isinstance(targets, str) else tuple(targets)
    return Lora(rank, alpha=rank, targets=hashable_targets, seed=0) if rank else None
