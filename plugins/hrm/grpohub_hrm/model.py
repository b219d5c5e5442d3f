"""Two recurrent transformer modules, a fast and a slow one. arXiv 2506.21734, made causal."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRotaryEmbedding

from grpohub_hrm.vocabulary import tokenizer

HIDDEN_SIZE = 64
HEADS = 4
BLOCKS = 1
CYCLES = 2
LOW_UPDATES = 2


class HrmConfig(transformers.LlamaConfig):
    """`num_hidden_layers` counts the blocks of each module."""

    model_type = "grpohub-hrm"
    cycles: int = CYCLES
    low_updates: int = LOW_UPDATES
    """Updates of the low-level module in each cycle."""


class Block(nn.Module):
    """Normalises after each residual sum, so a state keeps its size however often it recurs."""

    def __init__(self, config: HrmConfig) -> None:
        super().__init__()
        # transformers' own attention layer lets the trainer share prefixes and cache them.
        self.attention = LlamaAttention(config, 0)
        self.mlp = LlamaMLP(config)

    def forward(self, state: Tensor, **context: Any) -> Tensor:
        state = _normalised(state + self.attention(state, attention_mask=None, **context)[0])
        return _normalised(state + self.mlp(state))


class Level(nn.ModuleList):
    def forward(self, state: Tensor, **context: Any) -> Tensor:
        for block in self:
            state = block(state, **context)
        return state


class Recurrence(nn.Module):
    """From tokens to the high-level state at each of them."""

    starts: Tensor

    def __init__(self, config: HrmConfig) -> None:
        super().__init__()
        self.config = config
        self.rotary = LlamaRotaryEmbedding(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        blocks = range(config.num_hidden_layers)
        self.low, self.high = (Level(Block(config) for _ in blocks) for _ in range(2))
        self.register_buffer("starts", torch.randn(2, config.hidden_size))

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, **context: Any
    ) -> BaseModelOutput:
        x = self.embedding(input_ids)
        if position_ids is None:
            position_ids = torch.arange(x.shape[1], device=x.device)[None]
        context["position_embeddings"] = self.rotary(x, position_ids)
        low, high = self.starts.to(x.dtype)
        with torch.no_grad():
            for update in range(1, self.config.cycles * self.config.low_updates):
                low = self.low(low + high + x, **context)
                if update % self.config.low_updates == 0:
                    high = self.high(high + low, **context)
        # Autocast would reuse the 16-bit weights that it has just made, which get no gradient.
        torch.clear_autocast_cache()
        low = self.low(low + high + x, **context)
        return BaseModelOutput(last_hidden_state=self.high(high + low, **context))


class Hrm(transformers.PreTrainedModel):
    """It takes no attention mask, so pad on the right."""

    config_class = HrmConfig
    base_model_prefix = "recurrence"
    _supports_sdpa = True

    def __init__(self, config: HrmConfig) -> None:
        super().__init__(config)
        self.recurrence = Recurrence(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, input_ids: Tensor) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.recurrence(input_ids).last_hidden_state))


def build() -> tuple[Hrm, Any]:
    """A small Hierarchical Reasoning Model with random weights. Train it with lora.rank = 0."""
    text_tokenizer = tokenizer()
    config = HrmConfig(
        vocab_size=len(text_tokenizer),
        hidden_size=HIDDEN_SIZE,
        intermediate_size=2 * HIDDEN_SIZE,
        num_hidden_layers=BLOCKS,
        num_attention_heads=HEADS,
        bos_token_id=None,
        eos_token_id=text_tokenizer.eos_token_id,
        attn_implementation="sdpa",  # causal without a mask, which the eager one is not
    )
    return Hrm(config), text_tokenizer


def _normalised(state: Tensor) -> Tensor:
    return rms_norm(state, state.shape[-1:], eps=1e-5)
