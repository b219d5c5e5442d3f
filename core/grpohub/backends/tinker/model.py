"""All that this machine has of a model on a Tinker server: its tokenizer and its config."""

from typing import Any

import transformers

from grpohub.chat.images import TextOnly
from grpohub.model.loading import load_config, load_preprocessor
from grpohub.model.preprocessing import named_end_ids
from grpohub.types.model_source import Source


class TinkerModel:
    images = TextOnly("the Tinker backend sends only text. Use backend = local")

    def __init__(self, source: Source, needs_template: bool) -> None:
        config = load_config(source.base)
        self.preprocessor = load_preprocessor(source, config, needs_template)
        self.tokenizer = self.preprocessor.tokenizer
        text_config = config.get_text_config()
        self.context_length: int | None = getattr(text_config, "max_position_embeddings", None)
        generation_config = _generation_config(source.base, config)
        self.end_ids = named_end_ids(self.tokenizer, config, generation_config)


def _generation_config(name: str, config: Any) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(name)
    except OSError:
        return transformers.GenerationConfig.from_model_config(config)
