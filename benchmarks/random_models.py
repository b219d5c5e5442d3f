"""Models of real shapes with random weights, and tokenizers for them."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from workloads import FILLER

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_DELTA_RULE = {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "tie_word_embeddings": False,
}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-8B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": False,
    },
    "Qwen3-4B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "Qwen2.5-0.5B": {
        "model_type": "qwen2",
        "vocab_size": 151_936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
    "Qwen3.5-4B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        **_DELTA_RULE,
    },
    "Qwen3-30B-A3B": _QWEN3_30B,
    # The whole model would take 57 GB of disk, and minutes to write and to load.
    "Qwen3-30B-A3B-8-layers": _QWEN3_30B | {"num_hidden_layers": 8},
    "Qwen3.6-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "tie_word_embeddings": False,
        **_DELTA_RULE,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": False,
    },
    # Qwen3.5's layers, three of linear attention to one of full attention, with 147M parameters.
    "hybrid-150M": {
        "model_type": "qwen3_5_text",
        "vocab_size": 49_152,
        "hidden_size": 768,
        "intermediate_size": 2688,
        "num_hidden_layers": 12,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 128,
        **_DELTA_RULE,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "toy": {
        "model_type": "qwen3",
        "vocab_size": 512,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
    },
    "toy-hybrid-moe": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 512,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        **dict.fromkeys(_DELTA_RULE, 4),
    },
}


def build(shape: str, **changes: Any) -> tuple[Any, Any]:
    """A model of this shape in bfloat16, on torch's default device, and its tokenizer."""
    tokenizer = _tokenizer(SHAPES[shape]["vocab_size"])
    defaults = {"tie_word_embeddings": True, "max_position_embeddings": 32_768}
    config = transformers.AutoConfig.for_model(
        **(defaults | SHAPES[shape] | changes),
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokenizer


def save(shape: str, folder: Path, device: str = "cpu") -> None:
    """Write a model of this shape in bfloat16. Its weights are initialized on `device`."""
    torch.manual_seed(0)
    with torch.device(device):
        model, tokenizer = build(shape)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # transformers would otherwise pick Qwen's own tokenizer class for these model types.
    model.config.tokenizer_class = type(tokenizer).__name__
    model.config.save_pretrained(folder)


def save_tiny_llama(folder: Path, template_of: str) -> None:
    """Write a tiny model that can read any text, with the chat template of a real model."""
    real = transformers.AutoTokenizer.from_pretrained(template_of)
    tokenizer = real.train_new_from_iterator([real.chat_template, "up down left right Goal"], 400)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer(size: int) -> Any:
    """One token for each word, so that prompts have exactly the lengths that a workload asks."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = [*special, "?", "user", "assistant", *FILLER]
    words += [f"w{number}" for number in range(len(words), size)]
    vocabulary = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=special[2], pad_token=special[0], chat_template=CHATML
    )
