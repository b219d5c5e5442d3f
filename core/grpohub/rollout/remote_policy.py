"""The policy whose replies come from an OpenAI-compatible endpoint."""

import asyncio
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from grpohub.api.chat_client import KEY_VARIABLE, ChatClient
from grpohub.api.chat_images import image_url_part
from grpohub.chat.families.thinking import THINK_TAGS, ThinkingFormat, thinking_format_in
from grpohub.chat.replies import Reply, reply_from_text
from grpohub.errors import RunError, UsageError
from grpohub.rollout.turn import NoReply, RolloutPolicy, Turn
from grpohub.types.content import Content, TextPart
from grpohub.types.episode import Stop
from grpohub.types.image_parts import image_parts, with_placeholders
from grpohub.types.messages import Message, MessageDict
from grpohub.types.reply_format import ANY_JSON_OBJECT
from grpohub.types.stop_strings import cut_at_stop, is_closing_tag
from grpohub.types.tool_calls import write_call

MAX_REQUESTS = 16
RETRIES = 4
MAX_STOP_FIELDS = 4
"""OpenAI takes no more stop strings than this."""
REASONING_FIELDS = ("reasoning_content", "reasoning")
"""The names under which endpoints give a message's reasoning."""
UNTRUNCATED = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
"""Sampling as a local model does it. By default llama.cpp cuts the distribution with all three."""
NO_REPETITION_PENALTY = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
"""vLLM's name and llama.cpp's. vLLM takes the model's own penalty, which changes greedy replies.

`presence_penalty` is left at the API's default of 0, because TGI turns a 0 into a penalty of 2.
"""


class RemotePolicy(RolloutPolicy):
    """Asks a served model for each reply.

    `fields` go into every request, and may replace its seed. One that is False is left out.
    """

    def __init__(
        self,
        url: str,
        model: str,
        fields: Mapping[str, Any],
        timeout: float,
        concurrency: int,
        stop: Sequence[str] = (),
        key_variable: str = KEY_VARIABLE,
        max_pixels: int | None = None,
    ) -> None:
        self._arguments = url, model, fields, timeout, concurrency, stop, key_variable, max_pixels
        self._stop = stop
        self._max_pixels = max_pixels
        self._takes_only_user_images = False
        self._client = ChatClient(
            url, model, key_variable=key_variable, retries=RETRIES, timeout=timeout
        )
        self._fields = fields
        self._reasoning_field: str | None = None
        """The endpoint's own name for reasoning, once it has used one. It may refuse any other."""
        self._opened_thinking: ThinkingFormat | None = None
        """The thinking block that the endpoint's template opens, once a reply has shown it."""
        self._has_replied = False
        self._outages = 0
        self._threads = ThreadPoolExecutor(min(concurrency, MAX_REQUESTS))

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePolicy, self._arguments

    async def reply(self, turn: Turn) -> Reply | Stop:
        if turn.prefill:
            raise UsageError(
                f"task {turn.rollout.task.id!r} has a prompt that ends with an assistant message, "
                "which the chat completions API cannot continue. Evaluate the model without "
                "--url, or on a vLLM server with --set sampling.url=URL."
            )
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._ask, turn)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _ask(self, turn: Turn) -> Reply | Stop:
        # Some servers take only a signed 32-bit seed.
        fields = {"seed": turn.seed // 2, **self._fields}
        stop = [*self._stop, *turn.stop]
        # An endpoint would cut a closing tag off, so the reply is cut at those only here.
        if sent := [text for text in stop if not is_closing_tag(text)][:MAX_STOP_FIELDS]:
            fields = {"stop": sent, **fields}
        body = {name: value for name, value in fields.items() if value is not False}
        # Ollama reads only the older name of the token limit, which some other servers refuse.
        has_only_newer_name = "max_completion_tokens" in body and "max_tokens" not in fields
        for name in {"max_tokens", "max_completion_tokens"} & body.keys():
            body[name] = min(body[name], turn.max_tokens or body[name])
        optional = {"max_tokens": body["max_completion_tokens"]} if has_only_newer_name else {}
        neutral = NO_REPETITION_PENALTY | (UNTRUNCATED if body.get("temperature") else {})
        optional |= {name: value for name, value in neutral.items() if name not in fields}
        formats = _format_fields(turn)
        body |= {name: value for name, value in formats.items() if fields.get(name) is not False}
        sends_reasoning = fields.get("reasoning_content") is not False
        reasoning_field = self._reasoning_field if sends_reasoning else None
        messages = list(_request_messages(turn.messages, reasoning_field, self._max_pixels))
        try:
            return self._reply(self._complete(messages, body, optional), stop)
        except ChatClient.Error as error:
            if error.cause == "images":
                raise RunError(
                    f"the endpoint failed on task {turn.rollout.task.id!r}: {error} To send "
                    "smaller pictures, set vision.max_pixels."
                ) from None
            # Past the first turn the model's own replies are the cause, so the episode is scored.
            if error.cause == "messages" and turn.number:
                return "max_context" if error.context_exceeded else "truncated"
            raise self._failure(error, body | optional) from None
        except (AttributeError, TypeError) as error:
            raise RunError(f"the endpoint's reply cannot be read: {error}") from None

    def _complete(
        self, messages: list[MessageDict], body: Mapping[str, Any], optional: Mapping[str, Any]
    ) -> Any:
        """Pictures stay in their places, unless the endpoint takes them only from the user."""
        moved = list(_with_user_images(messages))
        if moved != messages and not self._takes_only_user_images:
            try:
                return self._client.complete(messages, body, optional)
            except ChatClient.Error as error:
                if error.cause != "images":
                    raise
                self._takes_only_user_images = True
        return self._client.complete(moved, body, optional)

    def _failure(self, error: ChatClient.Error, body: Mapping[str, Any]) -> Exception:
        """A mistake in the set-up stops the evaluation. Any other failure costs one episode."""
        advice = _advice(str(error), body)
        if error.cause == "setup":
            return RunError(f"the endpoint failed: {error}{advice}")
        if error.cause == "messages":
            return NoReply(f"it rejects the task's prompt: {error}", is_transient=False)
        self._outages += 1
        if self._outages >= MAX_REQUESTS and not self._has_replied:
            return RunError(f"the endpoint has answered no request; check its URL: {error}{advice}")
        return NoReply(f"{error}{advice}", is_transient=True)

    def _reply(self, choice: Any, stop: Sequence[str]) -> Reply:
        self._has_replied = True
        message = choice.message
        content = message.content or message.refusal or ""
        cut_off = choice.finish_reason == "length" and not any(s in content for s in stop)
        functions = (call.function for call in message.tool_calls or ())
        calls = [write_call(function.name, function.arguments) for function in functions]
        field = next((name for name in REASONING_FIELDS if getattr(message, name, None)), None)
        if field is not None:
            self._reasoning_field = field
        reply = self._with_thinking_apart(content, stop, cut_off, is_parsed=field is not None)
        return replace(
            reply,
            text="\n".join(filter(None, [reply.text, *calls])),
            reasoning=str(getattr(message, field)) if field else reply.reasoning,
            cut_off=cut_off,
            token_count=getattr(choice.usage, "completion_tokens", None) or 0,
        )

    def _with_thinking_apart(
        self, content: str, stop: Sequence[str], cut_off: bool, is_parsed: bool
    ) -> Reply:
        """A server without a reasoning parser leaves the thinking in the content."""
        thinking, opened = thinking_format_in(content)
        if is_parsed:
            opened = False
        elif opened:
            self._opened_thinking = thinking
        elif cut_off and self._opened_thinking and thinking.end not in content:
            thinking, opened = self._opened_thinking, True
        content = cut_at_stop(content, stop)
        if thinking is THINK_TAGS and not opened:
            return reply_from_text(content)
        text, reasoning = thinking.split(content, opened)
        return Reply(text, reasoning or "", raw=THINK_TAGS.write(reasoning or "", text))


def _format_fields(turn: Turn) -> dict[str, Any]:
    """The tools and the structured output. Few servers know `allowed_tools`, so it is not sent."""
    reply_format = turn.reply_format
    fields: dict[str, Any] = {}
    if reply_format.json_schema == ANY_JSON_OBJECT:
        fields["response_format"] = {"type": "json_object"}
    elif reply_format.json_schema is not None:
        schema = {"name": "reply", "schema": reply_format.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    if not turn.tools:
        return fields
    functions = [tool["function"] for tool in turn.tools]
    allowed = reply_format.allowed_tools
    if len(turn.required_tools) == 1:
        fields["tool_choice"] = {"type": "function", "function": {"name": turn.required_tools[0]}}
    elif allowed == ():
        fields["tool_choice"] = "none"
    else:
        functions = [f for f in functions if allowed is None or f["name"] in allowed]
        if reply_format.requires_call:
            fields["tool_choice"] = "required"
    strict = reply_format.strict_tools
    functions = [{**f, "strict": True} if f["name"] in strict else f for f in functions]
    return fields | {"tools": [{"type": "function", "function": f} for f in functions]}


def _advice(error: str, body: Mapping[str, Any]) -> str:
    """How to leave out the field that an endpoint's error names, if it names one."""
    for name in (*body, "reasoning_content"):
        if name != "tools" and re.search(rf"\b{re.escape(name)}\b", error):
            return f" To leave that field out: --set eval.request.{name}=false"
    return ""


def _request_messages(
    messages: Sequence[Message], reasoning_field: str | None, max_pixels: int | None
) -> Iterator[MessageDict]:
    """The messages to send. Endpoints refuse a call without its result, and the reverse."""
    called = {call.id for message in messages for call in message.tool_calls}
    paired = called & {message.tool_call_id for message in messages}
    # Nothing may stand between a turn's results, so those without a call go after them.
    unpaired_results: list[MessageDict] = []
    for message in messages:
        sent: MessageDict = {"role": message.role, "content": _content(message, max_pixels)}
        if reasoning_field and message.thinking:
            sent[reasoning_field] = message.thinking
        if message.role != "tool":
            # A prompt's call keeps its other keys, such as a provider's signature.
            given = zip(message.to_dict().get("tool_calls") or (), message.tool_calls, strict=True)
            if calls := [{**keys, **call.to_dict()} for keys, call in given if call.id in paired]:
                sent["tool_calls"] = calls
            yield from unpaired_results
            unpaired_results = []
            yield sent
        elif message.tool_call_id in paired:
            yield sent | {"tool_call_id": message.tool_call_id}
        else:
            unpaired_results.append(sent | {"role": "user"})
    yield from unpaired_results


def _content(message: Message, max_pixels: int | None) -> Content:
    if not message.images:
        return message.text
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else image_url_part(part.image.within(max_pixels))
        for part in message.content
    ]


def _with_user_images(messages: Sequence[MessageDict]) -> Iterator[MessageDict]:
    """The pictures of system messages and tools' results follow those, in a user message."""
    for _, neighbours in itertools.groupby(messages, key=lambda message: message["role"]):
        moved = []
        for message in neighbours:
            if message["role"] != "user" and (images := image_parts([message])):
                moved += images
                message = message | {"content": with_placeholders(message).text}
            yield message
        if moved:
            yield {"role": "user", "content": moved}
