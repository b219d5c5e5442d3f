"""Loading and saving a model's tokenizer, and the processor of a multimodal one."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from grpohub.chat.template_preamble import CHAT_SETTINGS_FILE, remove_preamble
from grpohub.model.multimodal import (
    IMAGE_PROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    PROCESSOR_TEMPLATE,
    processor_template,
    read_processor,
)
from grpohub.model.vision.processor import ImageProcessor

_TEKKEN_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<pad>",
    "unk_token": "<unk>",
}


class Preprocessor:
    """A tokenizer, and the processor's files that are saved beside it."""

    def __init__(self, tokenizer: Any, processor_files: Mapping[str, bytes] | None = None) -> None:
        self.tokenizer = tokenizer
        self.processor_files = dict(processor_files or {})
        if self.processor_files and not tokenizer.chat_template:
            tokenizer.chat_template = processor_template(self.processor_files)
        self._loaded_template = getattr(tokenizer, "chat_template", None)

    @classmethod
    def of(cls, given: Any, config: Any) -> "Preprocessor":
        """From a tokenizer or a whole processor that is in memory."""
        if not isinstance(given, transformers.ProcessorMixin):
            return cls(given)
        tokenizer = given.tokenizer
        tokenizer.chat_template = given.chat_template or tokenizer.chat_template
        with tempfile.TemporaryDirectory() as folder:
            given.save_pretrained(folder)
            return cls(tokenizer, read_processor(config, folder, None))

    def limit_pixels(self, config: Any, max_pixels: int | None) -> None:
        """Put `vision.max_pixels` into the processor's files, if it has an option for that."""
        files = self.processor_files
        options = ImageProcessor(config, self.tokenizer, files, max_pixels).overrides
        if not options:
            return
        if IMAGE_PROCESSOR_CONFIG in files:
            saved = json.loads(files[IMAGE_PROCESSOR_CONFIG])
            files[IMAGE_PROCESSOR_CONFIG] = _json_file(saved | options)
        saved = json.loads(files.get(PROCESSOR_CONFIG, b"{}"))
        if "image_processor" in saved:
            saved["image_processor"] |= options
            files[PROCESSOR_CONFIG] = _json_file(saved)

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        for name, content in self.processor_files.items():
            # A processor prefers this file to the template that the run was given.
            if name == PROCESSOR_TEMPLATE and self.tokenizer.chat_template != self._loaded_template:
                continue
            (folder / name).write_bytes(content)


def _json_file(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def load_tokenizer(location: str, config: Any = None, revision: str | None = None) -> Any:
    # With mistral-common installed, transformers would otherwise pick a backend for tekken.json
    # that has no Jinja template, and encodes control tokens as ordinary text.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        location, config=config, revision=revision, trust_remote_code=False, mistral_format=False
    )
    if Path(tokenizer.init_kwargs.get("vocab_file") or "").name == "tekken.json":
        # That file does not say which of its control tokens has which role.
        for role, token in _TEKKEN_TOKENS.items():
            if getattr(tokenizer, role) is None:
                setattr(tokenizer, role, token)
    if Path(location, CHAT_SETTINGS_FILE).is_file():
        remove_preamble(tokenizer)
    return tokenizer


def named_end_ids(*owners: Any) -> set[int]:
    """Every token that these tokenizers and configs say ends a reply."""
    named = (getattr(owner, "eos_token_id", None) for owner in owners)
    lists = (ids if isinstance(ids, list) else [ids] for ids in named)
    return {token for ids in lists for token in ids if token is not None}
