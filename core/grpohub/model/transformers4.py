"""Making a saved model's configs readable for transformers 4, which llama.cpp's converter pins.

transformers 5 reads the older names too, and gets the same values from them.
"""

import json
from pathlib import Path
from typing import Any


def use_older_names(folder: Path) -> None:
    for name, change in (("tokenizer_config.json", _rename), ("config.json", _add_rope)):
        content = json.loads((folder / name).read_text(encoding="utf-8"))
        change(content)
        text = json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False)
        (folder / name).write_text(text + "\n", encoding="utf-8")


def _rename(tokenizer: dict[str, Any]) -> None:
    """transformers 4 raises an error for either of the newer forms."""
    if tokenizer.get("tokenizer_class") == "TokenizersBackend":
        tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(tokenizer.get("extra_special_tokens"), list):
        tokenizer["additional_special_tokens"] = tokenizer.pop("extra_special_tokens")


def _add_rope(config: dict[str, Any]) -> None:
    """transformers 4 ignores `rope_parameters`, and would silently compute with its defaults."""
    if isinstance(config.get("text_config"), dict):
        _add_rope(config["text_config"])
    rope = dict(config.get("rope_parameters") or {})
    # Parameters for each type of layer have no older form that all families share.
    if "rope_theta" not in rope:
        return
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            config[key] = rope.pop(key)
    if rope.keys() - {"rope_type", "type"}:
        config["rope_scaling"] = rope
