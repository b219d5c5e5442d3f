"""An agent's calls as a tree, in which a call that continues another extends its tokens."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpohub.chat.replies import Reply, reply_from_text
from grpohub.chat.token_history import TokenHistory
from grpohub.rollout.turn import Turn
from grpohub.types.content import TextPart
from grpohub.types.json_schemas import JsonSchema
from grpohub.types.messages import Message, ToolCallPart, prefill_of
from grpohub.types.reply_format import ANY_JSON_OBJECT
from grpohub.types.tokens import Branch
from grpohub.types.trajectory import ModelCall


@dataclass(eq=False)
class AgentCall:
    """One call of the agent. It has a reply once the policy has answered."""

    role: str
    tools: list[dict[str, Any]]
    messages: list[Message]
    """Its request. The turns that the model sampled are as it gave them, with their reasoning."""
    keys: list[Hashable]
    """What identifies each message as the client sent it, apart from a prefill."""
    parent: "AgentCall | None"
    prefill: str | None
    shown_schema: JsonSchema | None
    """The last schema for replies that its conversation has shown to the model."""
    tokens: TokenHistory | None = None
    tokens_taken: bool = False
    """Whether a later call has gone on in the same `tokens`."""
    number: int = 0
    reply: Reply | None = None
    message: Message | None = None
    model_call: ModelCall | None = None
    depth: int = 1
    """The number of replies in its conversation that were sampled in it, its own included."""

    @property
    def conversation(self) -> list[Message]:
        assert self.message is not None
        return [*self.messages[: len(self.keys)], self.message]

    @property
    def continuation(self) -> Message:
        """The reply as a client gets it, which is only what follows its prefill."""
        assert self.message is not None
        text = self.message.text.removeprefix(self.prefill or "")
        return Message.of("assistant", text, self.message.thinking, self.message.tool_calls)

    def take_tokens(self) -> None:
        """The first call to continue another extends its branch. Any other gets a copy of it."""
        parent = self.parent
        if (
            parent is None
            or parent.tokens is None
            or parent.tokens_taken
            or parent.role != self.role
        ):
            self.copy_tokens()
        else:
            parent.tokens_taken = True
            self.tokens = parent.tokens

    def copy_tokens(self) -> None:
        """Start from the parent's ids, and leave its branch as it is."""
        if self.parent is not None and self.parent.tokens is not None:
            self.tokens = self.parent.tokens.rewound(self.parent.depth)


class CallTree:
    def __init__(self) -> None:
        self._answered: list[AgentCall] = []

    @property
    def calls(self) -> list[AgentCall]:
        """The answered calls, in the order in which the agent made them."""
        return sorted(self._answered, key=lambda call: call.number)

    def start(
        self,
        role: str,
        messages: list[Message],
        tools: list[dict[str, Any]],
        schema: JsonSchema | None,
    ) -> AgentCall:
        """A call without tokens, whose parent has the longest conversation that it continues."""
        messages = self._with_prefills_joined(messages)
        keys = list(map(_key, messages))
        best_first = sorted(
            self._answered,
            key=lambda call: (len(call.keys), call.role == role, not call.tokens_taken),
            reverse=True,
        )
        parent = next((c for c in best_first if _continues(c, messages, keys, tools)), None)
        if parent is not None:
            # Sharing the parent's objects keeps a long conversation's text in memory only once.
            keys[: len(parent.keys)] = parent.keys
            messages = parent.conversation + messages[len(parent.keys) + 1 :]
        new_messages = messages[len(parent.keys) + 1 if parent else 0 :]
        prefill = prefill_of(new_messages)
        if prefill is not None:
            keys.pop()
        shown_schema = parent.shown_schema if parent else None
        if new_messages and schema and schema not in (ANY_JSON_OBJECT, shown_schema):
            messages = messages[: -len(new_messages)] + _with_schema(new_messages, schema)
            shown_schema = schema
        call = AgentCall(role, tools, messages, keys, parent, prefill, shown_schema)
        if parent is not None:
            call.depth = parent.depth + 1
        return call

    def _with_prefills_joined(self, messages: list[Message]) -> list[Message]:
        """A client may send a prefill and the reply that continued it back as two messages."""
        prefilled = [call for call in self._answered if call.prefill is not None]
        if not prefilled:
            return messages
        joined: list[Message] = []
        for message in messages:
            prefill = prefill_of(joined)
            for call in prefilled:
                if call.prefill == prefill and _is_echo(call.continuation, message):
                    joined[-1] = call.conversation[-1]
                    break
            else:
                joined.append(message)
        return joined

    def finish(self, call: AgentCall, turn: Turn, reply: Reply, message: Message) -> None:
        call.number = turn.number
        call.tokens = turn.tokens
        call.reply = reply
        call.message = message
        if turn.tokens is not None:
            call.model_call = turn.tokens.calls[-1]
        self._answered.append(call)

    def last_calls(self) -> list[AgentCall]:
        """The last call of each branch."""
        continued = {
            call.parent for call in self._answered if call.parent and call.parent.role == call.role
        }
        return [call for call in self.calls if call not in continued]

    def tokens(self) -> tuple[list[Branch], list[ModelCall]]:
        """The branches of all conversations, and where each call lies in them."""
        branches: list[Branch] = []
        model_calls = []
        offsets: dict[TokenHistory, int] = {}
        for call in self.calls:
            if call.tokens is None or call.model_call is None:
                continue
            if call.tokens not in offsets:
                offsets[call.tokens] = len(branches)
                branches += call.tokens.branches
            branch = offsets[call.tokens] + call.model_call.branch
            model_calls.append(replace(call.model_call, branch=branch, role=call.role))
        return branches, model_calls


def _with_schema(messages: list[Message], schema: JsonSchema) -> list[Message]:
    """The messages with the schema behind the last that is not the assistant's own.

    Only a new message may change, or the conversation would start a new branch.
    """
    place = max((n for n, m in enumerate(messages) if m.role != "assistant"), default=0)
    text = f"\nAnswer in JSON with this schema: {json.dumps(schema, ensure_ascii=False)}"
    with_schema = replace(messages[place], parts=(*messages[place].parts, TextPart(text)))
    return [*messages[:place], with_schema, *messages[place + 1 :]]


def _continues(
    earlier: AgentCall,
    messages: Sequence[Message],
    keys: list[Hashable],
    tools: list[dict[str, Any]],
) -> bool:
    length = len(earlier.keys)
    if len(messages) <= length or earlier.message is None:
        return False
    is_echo = _is_echo(earlier.message, messages[length])
    return is_echo and earlier.keys == keys[:length] and earlier.tools == tools


def _is_echo(given: Message, sent: Message) -> bool:
    """Whether a client sends a reply back, which it may have serialised again or shortened."""
    if sent.role != "assistant":
        return False
    # Some clients put the thinking back in the text, between tags.
    text = sent.text if sent.text == given.text else reply_from_text(sent.text).text
    same_text = text.strip() == given.text.strip()
    given_calls = given.tool_calls
    sent_calls = sent.tool_calls
    if not (given_calls and sent_calls):
        return same_text and not given_calls and not sent_calls
    same_ids = [call.id for call in sent_calls] == [call.id for call in given_calls]
    same_calls = same_ids or _functions(sent_calls) == _functions(given_calls)
    return same_calls and (same_text or not text)


def _functions(calls: list[ToolCallPart]) -> list[tuple[str, dict[str, Any]]]:
    return [(call.name, call.arguments) for call in calls]


def _key(message: Message) -> Hashable:
    if message.role != "assistant":
        return message.role, tuple(message.content)
    # A client may serialise a reply anew from one call to the next.
    return (
        message.role,
        message.text.strip(),
        json.dumps(_functions(message.tool_calls), sort_keys=True),
    )
