"""The policies that take replies from a sampler, the environment's `solve` or a script."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from grpohub.chat.grammars.compiler import GrammarCompiler
from grpohub.chat.protocol import Chat, RefusedMessages
from grpohub.chat.replies import Reply
from grpohub.chat.token_history import TokenHistory
from grpohub.errors import UsageError
from grpohub.isolation.faults import Fault
from grpohub.rollout.turn import RolloutPolicy, Turn
from grpohub.types.episode import Stop
from grpohub.types.grammar import Grammar
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion, Request, Result, Sampler
from grpohub.types.text_limits import cannot_fit, prompt_characters
from grpohub.types.tool_calls import through_first_call

log = logging.getLogger(__name__)


class RequestBatcher:
    """Submits the requests of one pass of the event loop together, so that they share a batch."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._pending: list[tuple[Request, asyncio.Future[Future[Completion]]]] = []

    async def sample(self, request: Request) -> Completion:
        loop = asyncio.get_running_loop()
        if not self._pending:
            loop.call_soon(self._submit)
        submitted: asyncio.Future[Future[Completion]] = loop.create_future()
        self._pending.append((request, submitted))
        return await asyncio.wrap_future(await submitted)

    def _submit(self) -> None:
        pending = [entry for entry in self._pending if not entry[1].cancelled()]
        self._pending = []
        try:
            futures = self.sampler.submit([request for request, _ in pending])
        except Exception as error:
            for _, submitted in pending:
                submitted.set_exception(error)
        else:
            for (_, submitted), future in zip(pending, futures, strict=True):
                submitted.set_result(future)


class TokenPolicy(RolloutPolicy):
    """A policy whose episodes are recorded as tokens."""

    def __init__(self, chat: Chat, max_tokens: int, max_context: int) -> None:
        self.chat = chat
        self.max_tokens = max_tokens
        self.max_context = max_context
        self._warned: set[str] = set()

    def count_tokens(self, turn: Turn) -> int:
        tokens = turn.tokens or TokenHistory(self.chat, turn.tools)
        return len(tokens.prompt(turn.messages, self._tools_to_start(turn)))

    def _tools_to_start(self, turn: Turn) -> Sequence[str]:
        """The prompt ends with the start of a call to one of these."""
        return ()

    def _overflows_context(self, turn: Turn) -> bool:
        """Whether the messages and tools are so long that tokenising them would be wasted."""
        characters = prompt_characters(turn.messages, turn.tools, turn.tokens is not None)
        overflows = cannot_fit(characters, self.max_context)
        if overflows and not turn.number:
            self._warn_of_no_room(turn, characters, "characters")
        return overflows

    def _prompt(self, turn: Turn) -> tuple[TokenHistory, ModelInput]:
        if turn.tokens is None:
            turn.tokens = TokenHistory(self.chat, turn.tools)
        try:
            prompt = turn.tokens.prompt(turn.messages, self._tools_to_start(turn))
        except RefusedMessages as error:
            raise RefusedMessages(f"task {turn.rollout.task.id!r}: {error}") from error
        if len(prompt) >= self.max_context and not turn.number:
            self._warn_of_no_room(turn, len(prompt), "tokens")
        return turn.tokens, prompt

    def _warn_of_no_room(self, turn: Turn, length: int, unit: str) -> None:
        self._warn_once(
            f"The prompt of task %r has %d {unit}, which leaves no room for a reply within "
            "rollout.max_context = %d. Such episodes are unscored.",
            turn.rollout.task.id,
            length,
            self.max_context,
        )

    def _warn_once(self, message: str, *arguments: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *arguments, extra={"once_per": message})


class ModelPolicy(TokenPolicy):
    """Samples each reply from the model."""

    def __init__(
        self,
        chat: Chat,
        max_tokens: int,
        max_context: int,
        batcher: RequestBatcher,
        temperature: float,
        stop: Sequence[str] = (),
        grammars: GrammarCompiler | None = None,
    ) -> None:
        """Without `grammars`, replies are sampled freely whatever an agent asks for."""
        super().__init__(chat, max_tokens, max_context)
        self.batcher = batcher
        self._temperature = temperature
        self._stop = stop
        self._grammars = grammars

    async def reply(self, turn: Turn) -> Reply | Stop:
        if self._overflows_context(turn):
            return "max_context"
        tokens, prompt = self._prompt(turn)
        room = min(
            self.max_tokens, turn.max_tokens or self.max_tokens, self.max_context - len(prompt)
        )
        if room <= 0:
            return "max_context"
        stop = [*self._stop, *turn.stop]
        end_texts = [self.chat.end_text] if self.chat.end_text else []
        request = Request(
            prompt=prompt,
            max_tokens=room,
            temperature=self._temperature,
            seed=turn.seed,
            stop_ids=self.chat.stop_ids,
            final=turn.is_last,
            group=turn.rollout.group_number,
            member=turn.rollout.member,
            stop_strings=self.chat.codec.stop_strings(stop + end_texts),
            grammar=self._grammar(turn, prompt),
        )
        completion = await self.batcher.sample(request)
        if completion.grammar_error:
            raise RefusedMessages(
                f"the request's schemas are too complex to enforce: {completion.grammar_error}"
            )
        return tokens.add_completion(completion, stop)

    def _tools_to_start(self, turn: Turn) -> Sequence[str]:
        # Without a grammar, a required call is at least started for the model.
        return () if self._grammars else turn.required_tools

    def _grammar(self, turn: Turn, prompt: ModelInput) -> Grammar | None:
        reply_format = turn.reply_format
        is_limited = reply_format.json_schema is not None or (
            turn.tools and reply_format.limits_calls
        )
        if not (is_limited and self._grammars):
            return None
        if turn.prefill:
            raise RefusedMessages(
                "a reply that continues an assistant message cannot be held to a schema, a strict "
                "tool or a tool choice; leave one of them out."
            )
        return self._grammars.compile(reply_format, turn.tools, prompt)

    def wait(self, future: Future[Result]) -> Result:
        return self.batcher.sampler.wait(future)


class ScriptedPolicy(RolloutPolicy):
    """Gives one episode these replies. Running out of them counts as the limit on turns."""

    def __init__(self, replies: Iterable[str]) -> None:
        self._replies = iter(replies)

    async def reply(self, turn: Turn) -> Reply | Stop:
        text = next(self._replies, None)
        return "max_turns" if text is None else turn.reply_from_text(text)


class SolvePolicy(RolloutPolicy):
    """Asks the environment's own `solve`."""

    async def reply(self, turn: Turn) -> Reply:
        method = f"{type(turn.rollout.env).__name__}.solve"
        try:
            text = await turn.solve()
        except Fault as fault:
            raise UsageError(f"{method} failed: {fault}") from fault
        if text is None:
            task = turn.rollout.task
            raise UsageError(
                f"{method} gives no reply for task {task.id!r}; define it, or use a model."
            )
        return turn.reply_from_text(text)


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
            completion = tokens.tokenize_continuation(written.removeprefix(turn.prefill))
        else:
            completion = tokens.tokenize_reply(turn.as_message(reply))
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
