"""A small vocabulary: the grid world's words, and single ASCII characters for all other text."""

import string
from typing import Any

import tokenizers
import transformers

END = "<|end|>"
UNKNOWN = "<|unknown|>"
CONTROLS = [END, UNKNOWN, "<|system|>", "<|user|>", "<|assistant|>"]
WORDS = (
    "Walk to the goal A wall blocks a move and hazard ends game Answer with one word from "
    "up down left right or Goal Wall Hazard 1 2 3 4 5 6 7 8 9"
)
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tokenizer() -> Any:
    words = [space + word for word in WORDS.split() for space in ("", " ")]
    characters = string.digits + string.ascii_letters + string.punctuation + " \n"
    # With equal scores, a text is cut into as few pieces as can be.
    pieces = [(piece, -1.0) for piece in dict.fromkeys([*CONTROLS, *characters, *words])]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, CONTROLS.index(UNKNOWN)))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(CONTROLS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=END,
        pad_token=END,
        unk_token=UNKNOWN,
        chat_template=TEMPLATE,
    )
