"""The policy whose replies come from an OpenAI-compatible endpoint."""

import asyncio
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from grpohub.api.errors import RunError, UsageError, describe
from grpohub.api.tool_calls import CLOSE, OPEN
from grpohub.api.values import Message, Stop
from grpohub.rollout.episode import Rollout, RolloutPolicy
from grpohub.rollout.replies import Reply, typed_reply

KEY_VARIABLE = "OPENAI_API_KEY"
MOST_REQUESTS, RETRIES = 16, 4

_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)


class EndpointPolicy(RolloutPolicy):
    """`fields` go into every request. The `openai` package retries with back-off."""

    def __init__(
        self, url: str, model: str, fields: Mapping[str, Any], seconds: float, concurrency: int
    ) -> None:
        import openai

        if not re.fullmatch(r"https?://([^/\s]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?([/?]\S*)?", url):
            raise UsageError("an endpoint's URL looks like http://127.0.0.1:8000/v1.")
        self._model, self._fields = model, fields
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        # A server without keys takes any, and the package insists on one.
        self._client = openai.OpenAI(
            base_url=url, api_key=self._key or "none", max_retries=RETRIES, timeout=seconds
        )
        self._threads = ThreadPoolExecutor(min(concurrency, MOST_REQUESTS))

    async def reply(self, rollout: Rollout) -> Reply | Stop:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._ask, rollout)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _ask(self, rollout: Rollout) -> Reply | Stop:
        # Some servers take only a signed 32-bit seed.
        body = {**self._fields, "seed": rollout.turn_seed // 2}
        if rollout.tools:
            body["tools"] = rollout.tools
        messages: Any = list(_answered(rollout.messages))
        try:
            response = self._client.chat.completions.create(
                model=self._model, messages=messages, extra_body=body
            )
            if not getattr(response, "choices", None):
                raise ValueError("its response is no chat completion; the URL often ends in /v1")
            return _reply(response.choices[0])
        except Exception as error:
            refused = getattr(error, "status_code", None) in (400, 413)
            # With no room even for a first reply, a score would say nothing of the model.
            if refused and rollout.replies and _TOO_LONG.search(str(error)):
                return "max_context"
            cause = describe(error.with_traceback(None))
            # Servers quote a key that they refuse.
            cause = cause.replace(self._key, "[hidden]") if len(self._key) >= 4 else cause
            advice = f" The key is read from {KEY_VARIABLE}." * ("Authentication" in cause)
            raise RunError(f"the endpoint failed: {cause[:400]}{advice}") from None


def _reply(choice: Any) -> Reply:
    message = choice.message
    reply = typed_reply(message.content or "")
    # Arguments stay as they were written, so that the environment reports those that are no JSON.
    calls = [
        f'{OPEN}{{"name": {json.dumps(call.function.name)}, "arguments": '
        + re.sub("<(?=/?tool_call>)", r"\\u003c", call.function.arguments or "{}")
        + f"}}{CLOSE}"
        for call in message.tool_calls or ()
    ]
    thinking = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    return replace(
        reply,
        text="\n".join(filter(None, [reply.text, *calls])),
        reasoning=str(thinking or reply.reasoning),
        cut_off=choice.finish_reason == "length",
    )


def _answered(messages: Sequence[Message]) -> Iterator[Message]:
    """Endpoints refuse a call without its result, and a result without its call."""
    called = {call["id"] for message in messages for call in message.get("tool_calls", ())}
    paired = called & {message.get("tool_call_id") for message in messages}
    strays: list[Message] = []
    for message in messages:
        plain = {"role": message["role"], "content": message["content"]}
        if message["role"] != "tool":
            calls = [call for call in message.get("tool_calls", ()) if call["id"] in paired]
            yield from (*strays, plain | ({"tool_calls": calls} if calls else {}))
            strays = []
        elif message.get("tool_call_id") in paired:
            yield plain | {"tool_call_id": message["tool_call_id"]}
        else:  # nothing may stand between a turn's results
            strays.append(plain | {"role": "user"})
    yield from strays
