"""Real chat templates, as TRL ships them, on a tiny tokenizer that has their control tokens."""

import functools
import re
from pathlib import Path

import huggingface_hub
import pytest

import tiny
from grpohub.chat.renderer import RendererChat
from grpohub.chat.template_chat import TemplateChat

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
MARKUP = (
    rf'<\|[\w"]+\|?>|<\w+\|>|<{_BAR}[^<>{_BAR}]+{_BAR}>|</?(?:think|tool_call|tool_response|s)>'
    r"|<\w+_of_turn>|\[/?[A-Z_]{3,}\]"
)


@functools.cache
def source(name):
    if name == "granite":  # TRL lacks this template.
        path = huggingface_hub.hf_hub_download(
            "ibm-granite/granite-4.0-350m", "chat_template.jinja"
        )
        return Path(path).read_text(encoding="utf-8")
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_of(name, extra=()):
    template = source(name)
    tokenizer = tiny.tokenizer(template, sorted({*re.findall(MARKUP, template), *extra}))
    tokenizer.bos_token = "<|endoftext|>"
    return tokenizer


def chat_of(name, renderer=None, extra=(), ends=(), **variables):
    """The model names only end-of-text and `ends`, so the template has to tell the others."""
    tokenizer = tokenizer_of(name, extra)
    arguments = (tokenizer, {tiny.END, *tokenizer.convert_tokens_to_ids(list(ends))}, variables)
    return RendererChat(renderer, *arguments) if renderer else TemplateChat(*arguments)
