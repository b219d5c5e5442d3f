"""What the setting `chat.template` means: `plain`, a Jinja file, or another model's template."""

from pathlib import Path
from typing import Any

from grpohub.errors import UsageError, blame

PLAIN = "plain"
MAX_TEMPLATE_BYTES = 1_000_000

# A reply continues the text before it. Only the last one ends with the end-of-text token, because
# a base model reads that token as the start of another document.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if not loop.first and message.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}"
    "{{ message.content }}"
    "{% if loop.last and message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)


def read_template(name: str) -> str:
    """The Jinja source of the template with this name."""
    if name == PLAIN:
        return _PLAIN_TEMPLATE
    path = Path(name).expanduser()
    with blame(f"chat.template = {name!r} is not `plain`, a readable Jinja file or a model"):
        if path.is_file() or path.suffix in (".jinja", ".jinja2", ".j2"):
            return _read_file(path)
        return _template_of_model(str(path) if path.is_dir() else name)


def set_template(tokenizer: Any, template: str) -> None:
    """Put the template in the tokenizer, with which checkpoints and exports save it."""
    expects_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    if template == _PLAIN_TEMPLATE and expects_bos:
        template = "{{ bos_token }}" + template
    tokenizer.chat_template = template


def _read_file(path: Path) -> str:
    if path.stat().st_size > MAX_TEMPLATE_BYTES:
        raise UsageError(
            f"{path} is over the limit of {MAX_TEMPLATE_BYTES:,} bytes for a template."
        )
    template = path.read_text(encoding="utf-8-sig")
    if not template.strip():
        raise UsageError(f"the chat template in {path} is empty.")
    return template


def _template_of_model(name: str) -> str:
    from grpohub.model.preprocessing import load_tokenizer

    tokenizer = load_tokenizer(name)
    if not tokenizer.chat_template:
        raise UsageError(f"chat.template names the model {name!r}, which has no chat template.")
    return tokenizer.get_chat_template()
