"""What an agent demands of a reply's form, whichever API it asks through."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ANY_JSON_OBJECT = {"type": "object"}
"""The schema that `json_object` stands for."""


@dataclass(frozen=True)
class ReplyFormat:
    """Structured output. By default, a reply may be anything."""

    json_schema: Mapping[str, Any] | None = None
    """The schema of a reply that calls no tool."""
    requires_call: bool = False
    allowed_tools: tuple[str, ...] | None = None
    """The tools that the reply may call, of those that the model is shown. None allows all."""
    strict_tools: frozenset[str] = frozenset()
    """The tools whose arguments have to match their schemas."""
    parallel_tool_calls: bool = True

    @property
    def limits_calls(self) -> bool:
        """Whether calls need a grammar. Those after the first can simply be cut off."""
        return self.requires_call or self.allowed_tools is not None or bool(self.strict_tools)
