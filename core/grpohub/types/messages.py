"""Chat messages."""

from typing import Any

MessageDict = dict[str, Any]
"""A message in OpenAI's form, as plugins give and get it and as a run stores it."""
Observation = str | list[MessageDict]
