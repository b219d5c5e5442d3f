"""An answered call in the forms of the chat completions API."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from grpohub.api.agent_env import MODEL_NAME
from grpohub.types.messages import MessageDict


@dataclass(frozen=True)
class Answer:
    message: MessageDict
    cut_off: bool
    prompt_tokens: int
    completion_tokens: int

    def completion(self) -> dict[str, Any]:
        message = dict(self.message)
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        return _envelope("chat.completion") | {"choices": [choice], "usage": self._usage}

    def events(self, include_usage: bool) -> str:
        """The reply as server-sent events. It is sampled whole before the first is sent."""
        envelope = _envelope("chat.completion.chunk")
        choices: list[dict[str, Any]] = [
            {"index": 0, "delta": delta, "finish_reason": None} for delta in self._deltas()
        ]
        choices.append({"index": 0, "delta": {}, "finish_reason": self._finish_reason})
        chunks = [envelope | {"choices": [choice]} for choice in choices]
        if include_usage:
            chunks.append(envelope | {"choices": [], "usage": self._usage})
        return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])

    def _deltas(self) -> Iterator[dict[str, Any]]:
        yield {"role": "assistant", "content": ""}
        for field in ("reasoning_content", "content"):
            if self.message.get(field):
                yield {field: self.message[field]}
        for index, call in enumerate(self.message.get("tool_calls", ())):
            yield {"tool_calls": [{"index": index, **call}]}

    @property
    def _finish_reason(self) -> str:
        if self.cut_off:
            return "length"
        return "tool_calls" if "tool_calls" in self.message else "stop"

    @property
    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


def _envelope(kind: str) -> dict[str, Any]:
    identity = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": MODEL_NAME}
