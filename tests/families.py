"""Tiny random models of today's families: the real classes, with the real chat templates."""

from typing import NamedTuple

import torch
import transformers

import multimodal
import templates
import tiny


class Family(NamedTuple):
    model_type: str
    template: str
    options: dict | None
    """None for a multimodal model, whose `model_type` is its name in `multimodal`."""
    native_tools: bool = True


_HEADS = {"head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], **_HEADS}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    **_HEADS,
}
_ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
FAMILIES = {
    "SmolLM2": Family("llama", "smollm2", {"tie_word_embeddings": True}, native_tools=False),
    "Llama 3": Family("llama", "llama3_1", {}),
    "Qwen2.5": Family("qwen2", "qwen2_5", {}),
    "Qwen3": Family("qwen3", "qwen3", _HEADS),
    "Qwen3 MoE": Family("qwen3_moe", "qwen3_instruct_2507", {"num_experts": 4, **_EXPERTS}),
    "Qwen3.5": Family("qwen3_5_text", "qwen3_5_think", _HYBRID),
    "Qwen3.6 MoE": Family(
        "qwen3_5_moe_text",
        "qwen3_6",
        {"num_experts": 4, "shared_expert_intermediate_size": 16, **_EXPERTS, **_HYBRID},
    ),
    "Gemma 3": Family("gemma3_text", "gemma3", _WINDOWS, native_tools=False),
    "Gemma 4": Family(
        "gemma4_text",
        "gemma4_v10",
        {"global_head_dim": 16, "hidden_size_per_layer_input": 0, **_WINDOWS},
    ),
    "Gemma 4 E2B": Family(
        "gemma4_text",
        "gemma4_v5",
        {
            **_WINDOWS,
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 400,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "Mistral": Family("mistral", "mistral_medium_3_5", {"sliding_window": None, **_HEADS}),
    "Mistral 3": Family("mistral3", "mistral_medium_3_5", None),
    "Qwen3-VL": Family("qwen3-vl", "qwen3_vl", None),
    "gpt-oss": Family(
        "gpt_oss",
        "gptoss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWS},
    ),
    "GLM-4.5 to 4.7": Family("glm4_moe", "glm4_7", {**_ROUTED, **_EXPERTS, **_HEADS}),
    "DeepSeek V3": Family(
        "deepseek_v3", "deepseekv3_v5", {**_ROUTED, **_EXPERTS, **_LATENT}, native_tools=False
    ),
    "Granite 4": Family(
        "granitemoehybrid",
        "granite",
        {
            "layer_types": ["attention", "attention"],
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "shared_intermediate_size": 32,
            "mamba_n_heads": 4,
            "logits_scaling": 4.0,
        },
    ),
}


def save_model(name, folder):
    family = FAMILIES[name]
    tokenizer = templates.tokenizer_of(family.template)
    if family.options is None:
        return str(multimodal.save_model(family.model_type, folder, tokenizer))
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 131_072}
    options = tiny.SHAPE | sizes | family.options
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.model_type, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
