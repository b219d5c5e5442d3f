"""Examples for supervised learning: episodes of `solve`, and conversations in a file."""

import json
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import pydantic
import pydantic_core

from grpohub.chat.protocol import Chat
from grpohub.chat.replies import Reply, typed_reply
from grpohub.chat.token_history import TokenHistory
from grpohub.chat.tool_descriptions import describe_tools
from grpohub.errors import UsageError
from grpohub.rollout.observations import with_system
from grpohub.rollout.policies import SolvePolicy, TokenPolicy
from grpohub.rollout.turn import Turn
from grpohub.types.episode import Stop
from grpohub.types.messages import MessageDict
from grpohub.types.text_limits import MAX_TEXT_BYTES, cannot_fit, over_limit
from grpohub.types.tokens import Branch
from grpohub.types.tool_calls import as_text, read_arguments, through_first_call


class DemonstrationPolicy(TokenPolicy):
    """Asks `solve`, and records its replies as the tokens that the model should learn."""

    async def reply(self, turn: Turn) -> Reply | Stop:
        reply = await SolvePolicy().reply(turn)
        if self._overflows_context(turn) or cannot_fit(len(reply.text), self.max_context):
            return "max_context"
        tokens, prompt = self._prompt(turn)
        if turn.tools and self.chat.one_call_a_turn:
            # Only the first call is kept. `solve` gives the others again in later turns.
            reply = replace(reply, text=through_first_call(reply.text))
        if turn.prefill:
            written = reply.raw or reply.text
            completion = tokens.compose_continuation(written.removeprefix(turn.prefill))
        else:
            completion = tokens.compose(turn.as_message(reply))
        if len(prompt) + len(completion.ids) > self.max_context:
            return "max_context"
        if len(completion.ids) > self.max_tokens:
            self._warn_once(
                "A reply of `solve` has %d tokens, so the model could not give it within "
                "sampling.max_tokens = %d.",
                len(completion.ids),
                self.max_tokens,
            )
        tokens.add_completion(completion)
        return replace(reply, ids=completion.ids)


class _Function(pydantic.BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], pydantic.BeforeValidator(read_arguments)] = {}


class _ToolCall(pydantic.BaseModel):
    id: str = "call00000"
    type: Literal["function"] = "function"
    function: _Function


class _Message(pydantic.BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    learn: bool = True
    """Whether an assistant message gets loss."""

    @pydantic.model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")
        return self


class _ToolSchema(pydantic.BaseModel):
    type: Literal["function"] = "function"
    function: dict[str, Any]

    @pydantic.field_validator("function")
    @classmethod
    def _can_be_shown(cls, function: dict[str, Any]) -> dict[str, Any]:
        try:
            describe_tools([{"function": function}])
        except (AttributeError, KeyError, TypeError):
            raise ValueError("a tool needs a name, and a JSON schema as its parameters") from None
        return function


class Conversation(pydantic.BaseModel):
    """One row of `sft.data`."""

    messages: list[_Message]
    tools: list[_ToolSchema] | None = None

    @pydantic.model_validator(mode="after")
    def _has_a_reply(self) -> Self:
        roles = [message.role for message in self.messages]
        if "assistant" not in roles or roles[0] == "assistant":
            raise ValueError("a conversation needs a prompt, and an assistant message after it")
        if not any(message.learn for message in self.messages if message.role == "assistant"):
            raise ValueError("every reply is marked as not to be learned; remove the row")
        return self


class Conversations:
    """Conversations to learn. They are checked at once, and parsed again when used."""

    def __init__(self, name: str, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        """Each row comes with its place, such as "talk.jsonl, line 7", for error messages."""
        # Parsed conversations take many times the memory of their JSON.
        self._lines: list[bytes] = []
        self._files: list[str] = []
        self._numbers = array("Q")
        for place, row in rows:
            line = _as_json(place, row)
            if len(line) > MAX_TEXT_BYTES:
                raise UsageError(f"{place}: {over_limit('the conversation', len(line))}.")
            self._lines.append(line)
            file, _, number = place.rpartition(" ")
            self._files.append(sys.intern(file))
            self._numbers.append(int(number))
        if not self._lines:
            raise UsageError(f"{name} holds no conversations.")

    def __len__(self) -> int:
        return len(self._lines)

    def size(self, index: int) -> int:
        """A conversation's size in bytes of JSON."""
        return len(self._lines[index])

    def longest(self) -> list[MessageDict]:
        """The messages of the conversation that has the most bytes."""
        return json.loads(max(self._lines, key=len))["messages"]

    def branches(
        self, index: int, chat: Chat, max_context: int, system: str | None, tools: Sequence[Any]
    ) -> list[Branch]:
        """`system` and `tools` are the run's. A line's own tools take the place of those."""
        given = json.loads(self._lines[index])
        messages = with_system(system, [{"content": "", **m} for m in given["messages"]])
        learned = [message.pop("learn", True) for message in messages]
        tokens = TokenHistory(chat, given.get("tools", tools))
        characters = 0
        for place, message in enumerate(messages):
            characters += len(as_text(message)) + len(message.get("reasoning_content", ""))
            if message["role"] == "assistant":
                if cannot_fit(characters, max_context):
                    raise self._too_long(index, f"{characters:,} characters", max_context)
                prompt = tokens.prompt(messages[:place])
                completion = tokens.compose(_with_reasoning_apart(message))
                if (length := len(prompt) + len(completion.ids)) > max_context:
                    raise self._too_long(index, f"{length} tokens", max_context)
                tokens.add_completion(completion, trained=learned[place])
        return tokens.branches

    def _too_long(self, index: int, length: str, max_context: int) -> UsageError:
        return UsageError(
            f"{self._files[index]} {self._numbers[index]}: the conversation reaches {length}, "
            f"over rollout.max_context = {max_context}; shorten it."
        )


def _as_json(place: str, row: Mapping[str, Any]) -> bytes:
    try:
        conversation = Conversation.model_validate(row).model_dump(exclude_none=True)
        for message in conversation["messages"]:
            if message["learn"] or message["role"] != "assistant":
                del message["learn"]
        return pydantic_core.to_json(conversation)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        raise UsageError(": ".join(filter(None, [place, field, reason])) + ".") from None
    except pydantic_core.PydanticSerializationError as error:
        raise UsageError(f"{place}: the conversation is not valid JSON text: {error}.") from None


def _with_reasoning_apart(message: dict[str, Any]) -> dict[str, Any]:
    reply = typed_reply(message["content"])
    thinking = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    return {**thinking, **message, "content": reply.text}
