"""Tiny random vision-language models with their families' real processors and chat templates."""

import io
import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import multimodal
import templates
import tiny
from grpohub.model.vision.processor import processor_class

MODELS = ["qwen3-vl", "qwen3.5", "gemma3", "gemma4", "mistral3", "smolvlm"]

_QWEN = {
    "processor": "Qwen3VLProcessor",
    "placeholder": "<|image_pad|>",
    "tokens": ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "image_processor": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "merge_size": 2,
        "size": {"shortest_edge": 64, "longest_edge": 4096},
    },
}
_FAMILIES = {
    "qwen3-vl": _QWEN | {"template": "qwen3_vl"},
    "qwen3.5": _QWEN | {"template": "qwen3_5_nothink"},
    "gemma3": {
        "template": "gemma3",
        "processor": "Gemma3Processor",
        "options": {"image_seq_length": 16},
        "config": {"mm_tokens_per_image": 16},
        "placeholder": "<image_soft_token>",
        "named": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "image_processor": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 16, "width": 16},
        },
    },
    "gemma4": {
        "template": "gemma4",
        "processor": "Gemma4Processor",
        # The larger Gemma 4 models have this.
        "text": {"use_bidirectional_attention": "vision"},
        "vision": {"pooling_kernel_size": 2, "position_embedding_size": 256},
        "placeholder": "<|image|>",
        "tokens": ["<|video|>"],
        "named": {
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        "image_processor": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
    },
    "mistral3": {
        "template": "mistral_medium_3_5",
        "processor": "PixtralProcessor",
        "options": {"patch_size": 4, "spatial_merge_size": 2},
        "vision": {"image_size": 64},
        "placeholder": "[IMG]",
        "tokens": ["[IMG_BREAK]", "[IMG_END]"],
        "image_processor": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 4,
            "size": {"longest_edge": 64},
        },
    },
    "smolvlm": {
        "template": "smolvlm",
        "processor": "Idefics3Processor",
        "options": {"image_seq_len": 4},
        "placeholder": "<image>",
        "tokens": [
            *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
            *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
        ],
        "image_processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
    },
}

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SQUARE = {"height": 16, "width": 16}
_QWEN2_TEXT = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
_QWEN2_VISION = {"depth": 1, "num_heads": 2, "patch_size": 4}
_LLAVA = {
    "template": "llava_next",
    "placeholder": "<image>",
    "options": {
        "patch_size": 4,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    },
    "vision": {"model_type": "clip_vision_model", "image_size": 16},
}
_CLIP = {"size": {"shortest_edge": 16}, "crop_size": _SQUARE}
_GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}


def _like(base, **changes):
    return _FAMILIES[base] | {"base": base} | changes


def _architecture(kind, text, vision=multimodal.VISION, **others):
    return kind, text, {"vision_config": vision, **others}


RELATIVES = {
    "qwen2-vl": _like(
        "qwen3-vl",
        processor="Qwen2VLProcessor",
        template="qwen2_5_vl",
        architecture=_architecture("qwen2_vl", _QWEN2_TEXT, _QWEN2_VISION),
        vision={"embed_dim": 16, "hidden_size": 32},
    ),
    "qwen2.5-vl": _like(
        "qwen3-vl",
        processor="Qwen2_5_VLProcessor",
        template="qwen2_5_vl",
        architecture=_architecture("qwen2_5_vl", _QWEN2_TEXT, _QWEN2_VISION),
        vision={"hidden_size": 16, "out_hidden_size": 32, "window_size": 16},
    ),
    "qwen3-vl-moe": _like("qwen3-vl", model_type="qwen3_vl_moe", text=_EXPERTS),
    "qwen3.5-moe": _like("qwen3.5", model_type="qwen3_5_moe", text=_EXPERTS),
    # Gemma 3's processor takes these options from its tokenizer's file, and not from its own.
    "gemma3-pan-and-scan": _like(
        "gemma3", tokenizer={"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    ),
    "gemma4-unified": _like(
        "gemma4",
        processor="Gemma4UnifiedProcessor",
        architecture=_architecture(
            "gemma4_unified",
            {"sliding_window": 5, "global_head_dim": 16},
            {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16},
        ),
        vision={"pooling_kernel_size": 2},
        image_processor=_FAMILIES["gemma4"]["image_processor"]
        | {"image_processor_type": "Gemma4UnifiedImageProcessor"},
        needs="torchvision",
    ),
    "smolvlm2": _like(
        "smolvlm",
        model_type="smolvlm",
        processor="SmolVLMProcessor",
        image_processor=_FAMILIES["smolvlm"]["image_processor"]
        | {"image_processor_type": "SmolVLMImageProcessor"},
    ),
    "llava": _LLAVA
    | {
        "processor": "LlavaProcessor",
        "architecture": _architecture("llava", {"model_type": "llama"}, vision_feature_layer=-1),
        "image_processor": _CLIP | {"image_processor_type": "CLIPImageProcessor"},
    },
    "llava-next": _LLAVA
    | {
        "processor": "LlavaNextProcessor",
        "architecture": _architecture(
            "llava_next", {"model_type": "llama"}, vision_feature_layer=-1, **_GRIDS
        ),
        "image_processor": _CLIP | _GRIDS | {"image_processor_type": "LlavaNextImageProcessor"},
    },
    "internvl": {
        "template": "smolvlm",
        "processor": "InternVLProcessor",
        "architecture": _architecture("internvl", {"model_type": "qwen2"}),
        "vision": {"image_size": 16},
        "options": {"image_seq_length": 4},
        "placeholder": "<image>",
        "tokens": ["<end_of_utterance>"],
        "named": {
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "context_image_token": "<image>",
            "video_token": "<video>",
        },
        "image_processor": {"image_processor_type": "GotOcr2ImageProcessor", "size": _SQUARE},
    },
    "lfm2-vl": {
        "template": "lfm2_2_5_vl",
        "processor": "Lfm2VlProcessor",
        "architecture": _architecture(
            "lfm2_vl", {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
        ),
        "vision": {"model_type": "siglip2_vision_model"},
        "placeholder": "<image>",
        "tokens": ["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"],
        "image_processor": {
            "image_processor_type": "Lfm2VlImageProcessor",
            "encoder_patch_size": 4,
            "tile_size": 32,
            "min_image_tokens": 4,
            "max_image_tokens": 16,
        },
        "needs": "torchvision",
    },
}
"""Every other model that may be given pictures. Each works as one of `MODELS` does."""
_FAMILIES |= RELATIVES
# Its processor gives a picture tiles only if the conversation has no other.
_FAMILIES["llava-onevision"] = RELATIVES["llava-next"] | {
    "model_type": "llava_onevision",
    "processor": "LlavaOnevisionProcessor",
}


def picture(seed, width=32, height=24):
    """Random pixels, as a PIL image."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def user(*parts, role="user"):
    """A message whose parts are these strings and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": role, "content": content}


def architecture(name, vocabulary=0):
    """The model type, the text config's own options, and the rest of the config."""
    family = _FAMILIES[name]
    base = family.get("base", name)
    kind, text, others = family.get("architecture") or multimodal.architecture(base, vocabulary)
    return family.get("model_type", kind), text, others


def save_model(name, folder, **shape):
    """Save one of `MODELS` as it would be published. `shape` changes its language model."""
    family = _FAMILIES[name]
    tokenizer = _tokenizer(family)
    kind, text, others = architecture(name, len(tokenizer))
    base = family.get("base", name)
    others = others | family.get("config", {}) | _token_ids(base, family, tokenizer)
    others["vision_config"] = others["vision_config"] | family.get("vision", {})
    # Wide enough that a picture visibly changes the logits.
    others["vision_config"] |= {"initializer_range": 0.2}
    tokens = {"bos_token_id": tiny.END_OF_TEXT, "eos_token_id": tiny.END, "pad_token_id": tiny.END}
    text = multimodal.TEXT | tokens | text | family.get("text", {}) | {"vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(kind, text_config=text | shape, **others)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if kind == "gemma3":
        # transformers starts this projection at zero, which would hide every picture.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = {"processor_class": family["processor"]}
    files = {
        "preprocessor_config.json": family["image_processor"] | named,
        "processor_config.json": family.get("options", {}) | named,
    }
    for file, content in files.items():
        Path(folder, file).write_text(json.dumps(content))
    return folder


def processor_of(name, folder):
    """transformers' own processor, without its parts for video and audio."""
    family = _FAMILIES[name]
    kind = processor_class(family["processor"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = dict.fromkeys(kind.get_attributes())
    if name == "smolvlm2":
        parts["video_processor"] = SimpleNamespace(num_frames=1, fps=1)
    parts |= {"image_processor": AutoImageProcessor.from_pretrained(folder), "tokenizer": tokenizer}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, **family.get("options", {}), chat_template=tokenizer.chat_template)


def _tokenizer(family):
    template = templates.source(family["template"])
    named = family.get("named", {}) | {"image_token": family["placeholder"]}
    special = [*family.get("tokens", ()), *named.values()]
    markup = sorted(set(re.findall(templates.MARKUP, template)) - set(special))
    core = tiny.tokenizer(template, markup).backend_tokenizer
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
        extra_special_tokens=named,
        **family.get("tokenizer", {}),
    )


def _token_ids(name, family, tokenizer):
    id_of = tokenizer.convert_tokens_to_ids
    ids = {"image_token_id": id_of(family["placeholder"])}
    if name.startswith("qwen"):
        ids["video_token_id"] = id_of("<|video_pad|>")
        ids["vision_start_token_id"] = id_of("<|vision_start|>")
        ids["vision_end_token_id"] = id_of("<|vision_end|>")
    if name == "gemma4":
        ids["video_token_id"] = id_of("<|video|>")
    if name in ("gemma3", "gemma4"):
        ids |= {f"{role}_id": id_of(token) for role, token in family["named"].items()}
    if name in ("gemma3", "mistral3"):
        return {key.replace("token_id", "token_index"): value for key, value in ids.items()}
    return ids
