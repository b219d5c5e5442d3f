"""tests/llama_cpp loads these files with transformers 4 itself."""

import json
from pathlib import Path

import pytest
import transformers

import tiny
from grpohub.model.transformers4 import use_older_names

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        ("llama", {"rope_theta": 1e5}),
        ("qwen3", {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("glm4_moe", {"rope_theta": 1e6, "partial_rotary_factor": 0.25}),
        ("gemma3_text", {}),
    ],
)
def test_the_older_names_are_written_and_transformers_5_reads_the_same_values(kind, older):
    def read():
        tokenizer = transformers.AutoTokenizer.from_pretrained(".")
        rope = transformers.AutoConfig.from_pretrained(".").rope_parameters
        return (
            rope,
            type(tokenizer),
            tokenizer.all_special_tokens,
            tokenizer.encode("hi  12<|im_end|>"),
        )

    transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(older))).save_pretrained(".")
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.save_pretrained(".")
    before = read()
    use_older_names(Path())
    assert read() == before
    config = json.loads(Path("config.json").read_text())
    names = ("rope_theta", "rope_scaling", "partial_rotary_factor")
    assert {name: config[name] for name in names if name in config} == older
    saved = json.loads(Path("tokenizer_config.json").read_text())
    assert saved["additional_special_tokens"] == ["<|im_start|>"]
    assert "extra_special_tokens" not in saved
    assert saved["tokenizer_class"] == "PreTrainedTokenizerFast"
