"""Tiny random vision-language models with their families' real processors and chat templates."""

import io
import json
import re
from pathlib import Path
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


def save_model(name, folder, **shape):
    """Save one of `MODELS` as it would be published. `shape` changes its language model."""
    family = _FAMILIES[name]
    tokenizer = _tokenizer(family)
    kind, text, others = multimodal.architecture(name, len(tokenizer))
    others = others | family.get("config", {}) | _token_ids(name, family, tokenizer)
    others["vision_config"] = others["vision_config"] | family.get("vision", {})
    # Wide enough that a picture visibly changes the logits.
    others["vision_config"] |= {"initializer_range": 0.2}
    tokens = {"bos_token_id": tiny.END_OF_TEXT, "eos_token_id": tiny.END, "pad_token_id": tiny.END}
    text = multimodal.TEXT | tokens | text | family.get("text", {}) | {"vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(kind, text_config=text | shape, **others)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if name == "gemma3":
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
