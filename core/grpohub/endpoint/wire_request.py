"""What the requests of all wire APIs share: tools, reply formats, and the fields left unused."""

import functools
import json
import logging
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from grpohub.api.agent_env import Endpoint
from grpohub.endpoint.wire_api import PolicyRequest
from grpohub.isolation.image_thread import parse_off_loop
from grpohub.types.message_parser import MessageSchema, Schema, Text, first_problem
from grpohub.types.messages import Message, ToolCallPart, parts_of
from grpohub.types.reply_format import ANY_JSON_OBJECT, ReplyFormat
from grpohub.types.text_limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from grpohub.types.tool_descriptions import can_describe

log = logging.getLogger(__name__)

Parsed = TypeVar("Parsed")

_SAMPLING_FIELDS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
"""The run's settings win over these, because the loss assumes how tokens were sampled."""
_EFFORT_FIELDS = frozenset({"reasoning", "reasoning_effort", "verbosity"})
"""Frameworks fill these in for a provider's own models. A policy thinks as its template has it."""
_BOOKKEEPING_FIELDS = frozenset(
    {"model", "user", "metadata", "client_metadata", "safety_identifier", "access_programs"}
    | {"user_profile_id", "workspace_id", "inference_geo", "diagnostics", "stream_options"}
    | {"store", "storage_routing", "cache_control", "cache_salt", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    | {"service_tier", "speed", "billing_policy", "fallbacks", "fallback_credit_token"}
)
"""These say who calls, or hint at caching, storage or billing."""
_NEUTRAL_VALUES: dict[str, Any] = {"n": 1, "modalities": ["text"], "web_search_options": None}
"""The values that ask for nothing. For any other field, that is an empty value."""
_NO_HOSTED_TOOLS = (
    "a provider's hosted and built-in tools are not available; give the agent a function tool "
    "that it runs itself"
)
_ADVICE = {
    "n": "make one call for each sample",
    "functions": "send `tools`",
    "chat_template_kwargs": "set them for the run, under chat.template_kwargs",
    "conversation": "send `previous_response_id`, or the whole conversation as `input`",
    "prompt": "send its text as `instructions`",
    "context_management": "let the agent shorten its own messages",
    **dict.fromkeys(("web_search_options", "mcp_servers", "container"), _NO_HOSTED_TOOLS),
}

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given or []),
    Field(max_length=MAX_STOP_STRINGS),
]


def _runs_in_the_agent(tool_type: Any) -> Any:
    if tool_type != "function":
        raise ValueError(f"the type is {reprlib.repr(tool_type)}, and {_NO_HOSTED_TOOLS}")
    return tool_type


FunctionType = Annotated[Literal["function"], BeforeValidator(_runs_in_the_agent)]


class OpenAIMessage(MessageSchema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    reasoning: Text | None = None
    """vLLM's and OpenRouter's name for `reasoning_content`."""
    refusal: Text | None = None
    # These are declared so that a message that has them is refused.
    function_call: None = None
    audio: None = None

    def to_message(self) -> Message:
        calls = [
            ToolCallPart(call.id or "", call.function.name, call.function.arguments)
            for call in self.tool_calls or ()
        ]
        thinking = self.reasoning_content or self.reasoning
        parts = parts_of(self.content or self.refusal or "", thinking, calls)
        if self.role == "tool":
            return Message("tool", parts, self.tool_call_id, self.name)
        return Message("system" if self.role == "developer" else self.role, parts, name=self.name)


class Function(Schema):
    """A tool that the agent runs itself."""

    type: FunctionType = "function"
    name: Text
    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: Any = None
    output_schema: Any = None

    def to_dict(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object"}
        function = {
            "name": self.name,
            "description": self._whole_description(),
            "parameters": {**parameters, "properties": parameters.get("properties", {})},
        }
        return {"type": "function", "function": function}

    def _whole_description(self) -> str:
        """No chat template has another place for examples, or for the result's schema."""
        lines = [self.description] if self.description else []
        if self.input_examples:
            lines.append(f"Examples of its arguments: {json.dumps(self.input_examples)}")
        if self.output_schema:
            lines.append(f"The schema of its result: {json.dumps(self.output_schema)}")
        return "\n".join(lines)

    @pydantic.model_validator(mode="after")
    def _can_be_shown(self) -> Self:
        if not can_describe(self.to_dict()):
            raise ValueError("a tool's parameters must be a JSON schema")
        return self


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None
    """The tools that may be called. None allows all."""
    is_parallel: bool = True


def as_allowed_tools(choice: Any) -> Any:
    """Each form of OpenAI's `tool_choice` is a case of `allowed_tools`: a mode, and some tools."""
    if not isinstance(choice, dict):
        return {"mode": choice or "auto"}
    if choice.get("type") == "allowed_tools":
        # Only chat completions nest them.
        return choice.get("allowed_tools") or choice
    return {"mode": "required", "tools": [choice]}


class OutputFormat(Schema):
    """The form that a reply's text must have."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(None, validation_alias="schema")
    description: Text | None = None

    def to_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        schema = self.json_schema if self.json_schema is not None else ANY_JSON_OBJECT
        if not self.description or self.description == schema.get("description"):
            return schema
        descriptions = f"{self.description}\n{schema.get('description', '')}"
        return {**schema, "description": descriptions.strip()}

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("a format has a `schema` if, and only if, its type is 'json_schema'")
        return self


class WireRequest(pydantic.BaseModel):
    """A request's body. A field that a subclass does not declare is refused, unless harmless."""

    model_config = pydantic.ConfigDict(extra="allow", defer_build=True)

    @pydantic.model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _SAMPLING_FIELDS or name in _EFFORT_FIELDS:
                if value is not None:
                    log_once_that_it_is_replaced(name)
            elif name not in _BOOKKEEPING_FIELDS and not _is_neutral(name, value):
                raise cannot_honour(name)
        return self


def _is_neutral(field: str, value: Any) -> bool:
    if field in _NEUTRAL_VALUES:
        return value in (None, _NEUTRAL_VALUES[field])
    return not value


def cannot_honour(field: str) -> ValueError:
    advice = _ADVICE.get(field, "leave it out")
    return ValueError(f"the policy's endpoint cannot honour `{field:.80}`; {advice}")


@functools.cache
def log_once_that_it_is_replaced(field: str) -> None:
    settings = "sampling settings" if field in _SAMPLING_FIELDS else "chat settings"
    log.info("The agent's requests set `%s`, which the run's %s replace.", field, settings)


def policy_request(
    messages: Iterable[Message],
    tools: Sequence[Function],
    choice: ToolChoice,
    output_format: OutputFormat | None,
    max_tokens: int | None,
    stop: Sequence[str] = (),
) -> PolicyRequest:
    """The model is shown all tools whatever the choice, so a new choice starts no new branch."""
    named = _with_tool_names(messages)
    if not named:
        raise ValueError("the request has no messages")
    reply_format = ReplyFormat(
        json_schema=output_format.to_schema() if output_format else None,
        requires_call=choice.mode == "required",
        allowed_tools=_allowed_tools(choice, [tool.name for tool in tools]),
        strict_tools=frozenset(tool.name for tool in tools if tool.strict),
        parallel_tool_calls=choice.is_parallel,
    )
    return PolicyRequest(named, [tool.to_dict() for tool in tools], reply_format, stop, max_tokens)


def _allowed_tools(choice: ToolChoice, known: Sequence[str]) -> tuple[str, ...] | None:
    if choice.mode == "none":
        return () if known else None
    allowed = dict.fromkeys(known if choice.names is None else choice.names)
    if allowed.keys() - known or (choice.mode == "required" and not allowed):
        raise ValueError("tool_choice asks for a tool that is not among `tools`")
    return None if allowed.keys() == set(known) else tuple(allowed)


def _with_tool_names(messages: Iterable[Message]) -> list[Message]:
    """The messages with each tool result named for its tool, as chat templates need it."""
    names: dict[str | None, str] = {}
    named = []
    for message in messages:
        if message.role == "tool":
            name = names.get(message.tool_call_id) or message.name or "unknown"
            message = Message("tool", message.parts, message.tool_call_id or "", name)
        else:
            names |= {call.id: call.name for call in message.tool_calls}
        named.append(message)
    return named


def parsed(parse: Callable[[Any], Parsed], body: bytes | Mapping[str, Any]) -> Parsed:
    """Raises `Endpoint.Error` for a request that is malformed or cannot be honoured."""
    try:
        return parse(body)
    except pydantic.ValidationError as error:
        code = "invalid_messages" if _is_in_the_messages(error) else "invalid_request"
        raise Endpoint.Error(first_problem(error), code) from None
    except ValueError as error:
        raise Endpoint.Error(str(error), "invalid_messages") from None


def _is_in_the_messages(error: pydantic.ValidationError) -> bool:
    problem = error.errors()[0]
    # A client's JSON is unreadable only for what it holds, such as arguments that nest too deeply.
    return problem["type"] == "json_invalid" or problem["loc"][:1] in (("messages",), ("input",))


async def read_body(parse: Callable[[bytes], Parsed], body: bytes) -> Parsed:
    """`parsed`, on another thread if there are pictures to decode."""
    return await parse_off_loop(functools.partial(parsed, parse), body, b"base64" in body)
