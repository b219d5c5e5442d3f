"""Tiny random multimodal models of transformers' real classes, and a tiny tekken tokenizer."""

import base64
import json
from pathlib import Path

import torch
import transformers

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_MROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_interleaved": True}

MODELS = ["mistral3", "qwen3-vl", "gemma3", "gemma4", "qwen3.5"]
TOWER_WORDS = ("vision", "visual", "audio", "multi_modal_projector")
"""The name of each weight of a tower or projector has one of these, and no other name does."""
PROCESSOR_FILES = {
    "preprocessor_config.json": {"do_resize": False},
    "processor_config.json": {"patch_size": 4},
    "video_preprocessor_config.json": {"fps": 3},
}
TEKKEN_CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "<pad>"]


def architecture(name, vocabulary):
    """The model type, the text config's own options, and the rest of the config."""
    if name == "mistral3":
        vision = {"model_type": "pixtral", **VISION, "head_dim": 8, "image_size": 16}
        text = {"model_type": "mistral", "sliding_window": None}
        return "mistral3", text, {"vision_config": vision, "tie_word_embeddings": False}
    if name == "qwen3-vl":
        vision = {**_QWEN_VISION, "deepstack_visual_indexes": [0]}
        text = {"rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1]}}
        return "qwen3_vl", text, {"vision_config": vision, "tie_word_embeddings": True}
    if name == "gemma3":
        text = {**_SLIDING, "query_pre_attn_scalar": 8}
        vision = {**VISION, "image_size": 16}
        return "gemma3", text, {"vision_config": vision, "mm_tokens_per_image": 4}
    if name == "gemma4":
        # As in the small Gemma 4 models, the last layers share keys and values with earlier ones.
        text = {
            **_SLIDING,
            "num_hidden_layers": 4,
            "layer_types": 2 * _SLIDING["layer_types"],
            "num_kv_shared_layers": 2,
            "global_head_dim": 16,
            "vocab_size_per_layer_input": vocabulary,
            "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 30.0,
        }
        vision = {**VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
        audio = {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "subsampling_conv_channels": [8, 4],
            "output_proj_dims": 16,
        }
        return "gemma4", text, {"vision_config": vision, "audio_config": audio}
    if name == "smolvlm":
        others = {"vision_config": {**VISION, "image_size": 16}, "scale_factor": 2}
        return "idefics3", {"model_type": "llama"}, others | {"pad_token_id": 2}
    assert name == "qwen3.5", name
    text = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0},
    }
    return "qwen3_5", text, {"vision_config": _QWEN_VISION}


def save_model(name, folder, tokenizer):
    """Save one of `MODELS` with this tokenizer. `AutoModelForImageTextToText` loads it."""
    kind, text, others = architecture(name, len(tokenizer))
    tokens = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.eos_token_id,
    }
    text_config = {**TEXT, **tokens, **text}
    config = transformers.AutoConfig.for_model(kind, text_config=text_config, **others)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for file, content in PROCESSOR_FILES.items():
        Path(folder, file).write_text(json.dumps(content))
    return folder


def save_tekken(folder, merged=(b"he", b"ll", b"hell", b"hello")):
    """Write tekken.json, whose ids are `TEKKEN_CONTROLS`, the 256 bytes, and then `merged`."""
    pieces = [*(bytes([byte]) for byte in range(256)), *merged]
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": len(TEKKEN_CONTROLS) + len(pieces),
            "default_num_special_tokens": len(TEKKEN_CONTROLS),
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(TEKKEN_CONTROLS)
        ],
    }
    Path(folder, "tekken.json").write_text(json.dumps(tekken))
