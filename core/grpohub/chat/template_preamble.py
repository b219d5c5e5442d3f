"""The lines at the start of an export's chat template that apply its run's chat settings."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jinja2

CHAT_SETTINGS_FILE = "grpohub.json"
"""Where an export records those settings. grpohub applies them from there, so they can change."""

_END = "{# The chat settings that the model was trained with end here. #}\n"

# The system prompt goes before the caller's own, and only once. It is a string if the template
# reads one, as in training, because some write a list of parts differently.
_PREAMBLE = jinja2.Environment(
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="<<",
    variable_end_string=">>",
    trim_blocks=True,
).from_string(
    """\
<% for name, value in variables.items() %>
{%- if << name >> is not defined or << name >> is none %}
    {%- set << name >> = << value >> %}
{%- endif %}
<% endfor %>
<% if system %>
{%- set trained_system = << system >> %}
{%- set has_parts = messages[0]['content'] is not string %}
{%- if messages[0]['role'] == 'system' %}
    {%- set own_system = messages[0]['content'] %}
    {%- set own_parts = own_system[1:] %}
    {%- if has_parts %}
        {%- if 'text' in own_system[0] %}
            {%- set own_system = own_system[0]['text'] %}
        {%- else %}
            {%- set own_parts = own_system %}
            {%- set own_system = '' %}
        {%- endif %}
    {%- endif %}
    {%- if (own_system + '\\n\\n').startswith(trained_system + '\\n\\n') %}
        {%- set trained_system = own_system %}
    {%- else %}
        {%- set trained_system = trained_system + '\\n\\n' + own_system %}
    {%- endif %}
    {%- set messages = messages[1:] %}
{%- endif %}
{%- if has_parts<< " and own_parts" if reads_strings else "" >> %}
    {%- set trained_system = [{'type': 'text', 'text': trained_system}] + (own_parts or []) %}
{%- endif %}
{%- set messages = [{'role': 'system', 'content': trained_system}] + messages %}
<% endif %>
"""
)


def add_preamble(
    tokenizer: Any, system: str | None, variables: Mapping[str, Any], reads_strings: bool = False
) -> None:
    """Make the template add this system prompt, and give its variables these defaults."""
    literals = {name: _literal(value) for name, value in variables.items() if name.isidentifier()}
    if system or literals:
        preamble = _PREAMBLE.render(
            system=_literal(system) if system else None,
            variables=literals,
            reads_strings=reads_strings,
        )
        _change_templates(tokenizer, lambda template: preamble + _END + template)


def remove_preamble(tokenizer: Any) -> None:
    _change_templates(tokenizer, lambda template: template.split(_END, 1)[-1])


def _literal(value: Any) -> str:
    """Jinja reads JSON as data, but would take the escapes of an emoji for two characters."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _change_templates(tokenizer: Any, change: Callable[[str], str]) -> None:
    """A tokenizer has one template, several by name, or none."""
    templates = tokenizer.chat_template
    if isinstance(templates, Mapping):
        tokenizer.chat_template = {name: change(text) for name, text in templates.items()}
    elif templates:
        tokenizer.chat_template = change(templates)
