"""The bytes that a micro-batch saves for its backward pass, and those of its logits."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from grpohub.backends.local.learning import head
from grpohub.memory.hardware import FLOAT32, Hardware
from grpohub.memory.layer_shape import Attention, LayerShape, Recurrence
from grpohub.memory.model_shape import ModelShape
from grpohub.memory.workload import MicroBatch, Workload
from grpohub.model.adapters import GATED
from grpohub.model.attention import tiled, varlen


class _Blocks(NamedTuple):
    """A number of blocks of tiled attention, and their mean shape."""

    number: float
    queries: float
    keys: float


@dataclass(frozen=True)
class TrainerPass:
    """One forward and backward pass over the largest micro-batch."""

    model: ModelShape
    hardware: Hardware
    workload: Workload
    batch: MicroBatch
    all_weights: bool
    quantized: bool

    def activations(self, checkpointing: bool) -> float:
        """The peak: all that is saved, and the gradients inside the layer that runs backward."""
        layers = [self._layer(layer) for layer in self.model.layers]
        largest = max(layers)
        if not checkpointing:
            return self.saved() + largest
        inputs = len(layers) * self.batch.tokens * self.model.hidden_size * self._residual_bytes
        return inputs + self._outside_layers() + 2 * largest

    def saved(self) -> float:
        """What the forward pass saves without activation checkpointing."""
        return sum(map(self._layer, self.model.layers)) + self._outside_layers()

    def logits(self, head_trains: bool) -> float:
        """One chunk of the output head, as `backends/local/learning/head.py` computes it."""
        model = self.model
        compute = self.hardware.compute_bytes
        chunk = head.ROWS.get(self.hardware.device, head.ROWS_ON_GPU)
        elements = min(chunk, self.batch.tokens) * model.vocabulary
        # The logits, their log-softmax and the probabilities are float32.
        whole_rows = elements * (3 * FLOAT32 + (compute if compute != FLOAT32 else 0))
        if head_trains:
            # Each chunk makes a gradient of the whole head, under autocast from a rounded copy.
            rounded = 2 * compute if compute != FLOAT32 else 0
            return whole_rows + model.head_elements * (FLOAT32 + rounded)
        if model.plain_head and self.hardware.is_cuda:
            return 2 * elements * compute
        if model.plain_head and self.hardware.is_cpu and compute == FLOAT32:
            return 3 * math.prod(head.TILE) * FLOAT32
        return whole_rows

    @property
    def _residual_bytes(self) -> int:
        """Trained embeddings are float32, and so is all that is added to them."""
        return FLOAT32 if self.all_weights else self.hardware.compute_bytes

    @property
    def _uses_flash_attention(self) -> bool:
        is_16_bit = self.hardware.compute_bytes != FLOAT32
        # Only on the tree does FlashAttention take sinks.
        has_kernel = self.batch.on_tree if self.model.has_sinks else not self.model.keeps_scores
        return self.hardware.is_cuda and is_16_bit and has_kernel

    def _outside_layers(self) -> float:
        """The last norm's input, the trained states and their gradients, and the masks."""
        total = 3.0 * self.batch.tokens * self.model.hidden_size * FLOAT32
        attention = next((layer.attention for layer in self.model.layers if layer.attention), None)
        if attention and self.batch.on_tree and not self._uses_flash_attention:
            # Each pair has a mask entry for each head that shares its key.
            repeats = 2 * attention.queries / attention.keys_and_values
            total += self._pairs() * repeats * self.hardware.compute_bytes
        return total

    def _layer(self, layer: LayerShape) -> float:
        compute = self.hardware.compute_bytes
        hidden = self.model.hidden_size
        # A fused norm saves its input. A plain one saves it in float32, and if its weight trains,
        # the normalized values too.
        if self.hardware.is_cuda:
            per_token = layer.normalized * self._residual_bytes
        else:
            per_token = layer.normalized * FLOAT32 * (1 + self.all_weights)
        # Projections share their input, unless autocast rounds it for each of them.
        inputs = 2 if self._residual_bytes == compute else layer.projections
        per_token += inputs * hidden * compute
        per_token += self._mlp_tensors(layer) * layer.mlp * compute
        per_token += layer.active_experts * self._expert_features(layer) * compute
        recurrence = self._recurrence(layer.recurrence) if layer.recurrence else 0
        attention = self._attention(layer.attention) if layer.attention else 0
        return self.batch.tokens * per_token + recurrence + attention

    def _expert_features(self, layer: LayerShape) -> int:
        """What one active expert saves of a token. One that trains also saves its two inputs."""
        hidden = self.model.hidden_size
        frozen = 2 * hidden + (6 if layer.clamps_experts else 3) * layer.expert_size
        return frozen + hidden + layer.expert_size if self.all_weights else frozen

    def _recurrence(self, recurrence: Recurrence) -> float:
        compute = self.hardware.compute_bytes
        per_token = (2 * recurrence.conv_channels + recurrence.outputs) * compute
        if recurrence.fused_scan is not None and self.hardware.fuses_delta_rule:
            per_token += recurrence.fused_scan * compute
        else:
            per_token += recurrence.scan * FLOAT32
        # Each prompt and each continuation starts from a state of its own.
        states = (self.batch.prompts + self._continuations) * recurrence.state * FLOAT32
        return self.batch.tokens * per_token + states

    def _mlp_tensors(self, layer: LayerShape) -> int:
        """A gated MLP saves its gate, its activation, its up projection and their product."""
        if not layer.gated or layer.mlp_class not in GATED:
            return 4
        if self.hardware.is_cuda:
            has_fused_swiglu = not layer.mlp_class.startswith("Gemma")
            return 4 - has_fused_swiglu
        is_recomputed = self.hardware.is_cpu and not (self.all_weights or self.quantized)
        return 2 if is_recomputed else 4

    def _attention(self, attention: Attention) -> float:
        compute = self.hardware.compute_bytes
        # The kernel saves its output, and the output projection saves a reordered copy of it.
        copies = 1 if self._uses_flash_attention else 2
        per_token = attention.queries + copies * attention.outputs
        per_token += attention.latent + 2 * attention.gate
        total = compute * (self.batch.tokens * per_token + self._keys() * attention.keys_and_values)
        return total + self._saved_scores(attention) * self._pairs() * attention.heads * FLOAT32

    def _saved_scores(self, attention: Attention) -> int:
        """How often the score of each pair of tokens is saved."""
        if self._uses_flash_attention:
            return 0
        if self.model.keeps_scores:
            # A softmax saves its output. A cap, or transformers' own sinks, save the scores again.
            return 1 if self.model.has_sinks and self.batch.on_tree else 2
        # Off CUDA, torch has no fused kernel for keys and values of different sizes.
        return 1 if attention.latent and not self.hardware.is_cuda else 0

    def _keys(self) -> float:
        """The number of keys that attention saves. On a tree it copies each path that it reads."""
        batch = self.batch
        if not batch.on_tree:
            return batch.tokens
        if self._uses_flash_attention:
            copied = self._continuations * self.workload.episode
            is_saved = copied <= varlen.MAX_SAVED_KEYS_PER_QUERY * batch.tokens
            return max(copied, batch.tokens) if is_saved else batch.tokens
        keys = sum(blocks.number * blocks.keys for blocks in self._blocks())
        return keys * math.sqrt(self._padding)

    def _pairs(self) -> float:
        """The number of pairs of a query and a key that attention computes."""
        if not self.batch.on_tree:
            return self.batch.tokens * self.workload.episode
        pairs = sum(blocks.number * blocks.queries * blocks.keys for blocks in self._blocks())
        return pairs * self._padding

    def _blocks(self) -> tuple[_Blocks, _Blocks]:
        """The blocks of tiled attention in the prompts, and in the continuations."""
        prompt = self.workload.prompt
        continuation = self.workload.continuation
        per_prompt = math.ceil(prompt / tiled.BLOCK_QUERIES)
        in_prompts = _Blocks(
            number=self.batch.prompts * per_prompt,
            queries=prompt / per_prompt,
            keys=prompt * (1 + 1 / per_prompt) / 2,
        )
        # Short continuations share a block, and with it one copy of their prompt.
        most_queries = min(tiled.BLOCK_QUERIES, max(tiled.SHORT_PATH, self.workload.episode / 2))
        sharing = max(1, min(tiled.BLOCK_PATHS, self._continuations, most_queries // continuation))
        per_continuation = math.ceil(continuation / tiled.BLOCK_QUERIES)
        in_continuations = _Blocks(
            number=self._continuations * per_continuation / sharing,
            queries=sharing * continuation / per_continuation,
            keys=prompt + sharing * continuation * (1 + 1 / per_continuation) / 2,
        )
        return in_prompts, in_continuations

    @property
    def _continuations(self) -> float:
        """The number of episodes in the micro-batch."""
        unshared = self.batch.tokens - self.batch.prompts * self.workload.prompt
        return max(0, unshared) / self.workload.continuation

    @property
    def _padding(self) -> float:
        """How much padding enlarges a tile's area: halfway between none and the limit."""
        return (1 + (tiled.PADDING_ON_CPU if self.hardware.is_cpu else tiled.PADDING_ON_GPU)) / 2
