"""The memory of one rank's trainer, which holds the whole model or a shard of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from grpohub.backends.local.learning import head
from grpohub.config.schema import Settings
from grpohub.memory.hardware import FLOAT32, Hardware
from grpohub.memory.model_shape import ModelShape
from grpohub.memory.tracing import Saved
from grpohub.memory.weights import WeightBytes

GATHERED_LAYERS = 3
"""FSDP2 holds the layer that runs, the buffer that it came in, and the buffer of the next."""
REDUCED_LAYERS = 2
"""It reduces one layer's float32 gradients while it fills the buffer of the next."""


@dataclass(frozen=True)
class TrainerMemory:
    model: ModelShape
    teachers: Sequence[ModelShape]
    weights: WeightBytes
    settings: Settings
    hardware: Hardware

    @property
    def is_sharded(self) -> bool:
        return self.hardware.shards_model(self.settings)

    @property
    def share(self) -> float:
        """The share of each sharded tensor that this rank holds."""
        return 1 / self.hardware.rank_count if self.is_sharded else 1

    def resident(self) -> dict[str, float]:
        """What stays on the device for the whole run. Towers and quantised teachers stay whole."""
        weights = self.weights
        teachers = sum(
            self._held(each.parameters, each.parameters if each.stays_quantized else each.in_towers)
            for each in self.teachers
        )
        return {
            "frozen_weights": self._held(weights.frozen, weights.towers),
            "trainable_weights": self.share * weights.trainable,
            "optimizer_state": self.share * weights.optimizer,
            "teacher": teachers * self.hardware.compute_bytes,
        }

    def working(self, saved: Saved, tokens: int) -> dict[str, float]:
        """What a micro-batch of this many tokens adds."""
        return {
            "gradients": self.share * self.weights.trainable,
            "gathered_layers": self._gathered() if self.is_sharded else 0,
            "activations": self._activations(saved, tokens),
            "logits": self._logits(tokens),
        }

    def loading(self) -> float:
        """What passes through main memory at once, on its way to the device.

        A rank reads one tensor at a time. Quantised weights and a single process's are read whole.
        """
        compute = self.hardware.compute_bytes
        is_alone = self.hardware.ranks is None
        sizes: list[float] = []
        if is_alone or self.settings.quantization != "none" or self.model.stays_quantized:
            sizes.append(self.weights.frozen + self.weights.trainable)
        sizes += [compute * t.parameters for t in self.teachers if is_alone or t.stays_quantized]
        sizes += [FLOAT32 * model.in_largest_tensor for model in self._models]
        return max(sizes)

    @property
    def _models(self) -> list[ModelShape]:
        return [self.model, *self.teachers]

    def _held(self, size: float, unsharded: float) -> float:
        return unsharded + self.share * (size - unsharded)

    def _gathered(self) -> float:
        """The whole layers of a pass and their gradients, with the embeddings and the head."""
        compute = self.hardware.compute_bytes
        model = self.model
        student, *teachers = (
            compute * (each.outside_layers + GATHERED_LAYERS * each.in_largest_layer)
            for each in self._models
        )
        if self.weights.head_trains:
            student += (compute + FLOAT32) * model.outside_layers
        if not self.settings.lora.rank:
            student += (compute + REDUCED_LAYERS * FLOAT32) * model.in_largest_layer
        return max([student, *teachers])

    def _activations(self, saved: Saved, tokens: int) -> float:
        """All that a micro-batch saves, and the gradients inside the layer that runs backward."""
        weights = self.weights
        features = tokens * self.model.hidden_size
        # The output head keeps its input and that input's gradient.
        total = saved.outside_layers + 2 * FLOAT32 * features + weights.dequantized
        if self.settings.learner.activation_checkpointing is not True:
            return total + saved.in_layers + saved.in_largest_layer
        # Only each layer's input is saved, which is float32 if the embeddings are.
        is_rounded = self.settings.lora.rank or self.is_sharded
        itemsize = self.hardware.compute_bytes if is_rounded else FLOAT32
        copies = 0 if self.is_sharded else weights.autocast_copies
        return total + self.model.layers * features * itemsize + 2 * saved.in_largest_layer + copies

    def _logits(self, tokens: int) -> float:
        """One chunk of the output head."""
        model = self.model
        hardware = self.hardware
        compute = hardware.compute_bytes
        rounded = 0 if compute == FLOAT32 else compute
        elements = min(head.ROWS.get(hardware.device, head.ROWS_ON_GPU), tokens) * model.vocabulary
        # The logits, their log-softmax and the probabilities are float32.
        whole_rows = elements * (3 * FLOAT32 + rounded)
        if self.weights.head_trains:
            # Each chunk makes a gradient of the whole head, under autocast from a rounded copy.
            itemsize = compute if self.is_sharded else FLOAT32 + 2 * rounded
            return whole_rows + model.vocabulary * model.hidden_size * itemsize
        if model.plain_head and hardware.is_cuda:
            return 2 * elements * compute
        if model.plain_head and hardware.is_cpu and compute == FLOAT32:
            return 3 * math.prod(head.TILE) * FLOAT32
        return whole_rows
