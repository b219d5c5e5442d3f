"""What gives an episode its replies: a model, the environment's `solve`, or a script."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from grpohub.chat.protocol import Chat
from grpohub.chat.replies import Reply
from grpohub.chat.token_history import TokenHistory
from grpohub.errors import UsageError
from grpohub.isolation.faults import Fault
from grpohub.rollout.turn import RolloutPolicy, Turn
from grpohub.types.episode import Stop
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion, Request, Result, Sampler
from grpohub.types.text_limits import cannot_fit, prompt_characters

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

    def _overflows_context(self, turn: Turn) -> bool:
        """Whether the messages and tools are so long that tokenising them would be wasted."""
        characters = prompt_characters(turn.messages, turn.tools, turn.tokens is not None)
        overflows = cannot_fit(characters, self.max_context)
        if overflows and not turn.number:
            self._warn_once(
                "The prompt of task %r has %d characters, which leaves no room for a reply within "
                "rollout.max_context = %d. Such episodes are unscored.",
                turn.rollout.task.id,
                characters,
                self.max_context,
            )
        return overflows

    def _prompt(self, turn: Turn, forced: bool = False) -> tuple[TokenHistory, list[int]]:
        """With `forced`, the prompt ends with the start of the tool call that the turn requires."""
        if turn.tokens is None:
            turn.tokens = TokenHistory(self.chat, turn.tools)
        prompt = turn.tokens.prompt(turn.messages, turn.required_tools if forced else ())
        if len(prompt) >= self.max_context and not turn.number:
            self._warn_once(
                "The prompt of task %r has %d tokens, which leaves no room for a reply within "
                "rollout.max_context = %d. Such episodes are unscored.",
                turn.rollout.task.id,
                len(prompt),
                self.max_context,
            )
        return turn.tokens, prompt

    def _warn_once(self, message: str, *arguments: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *arguments)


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
    ) -> None:
        super().__init__(chat, max_tokens, max_context)
        self._batcher = batcher
        self._temperature = temperature
        self._stop = stop

    async def reply(self, turn: Turn) -> Reply | Stop:
        if self._overflows_context(turn):
            return "max_context"
        tokens, prompt = self._prompt(turn, forced=True)
        room = min(
            self.max_tokens, turn.max_tokens or self.max_tokens, self.max_context - len(prompt)
        )
        if room <= 0:
            return "max_context"
        stop = [*self._stop, *turn.stop]
        end_texts = [self.chat.end_text] if self.chat.end_text else []
        request = Request(
            prompt=ModelInput(prompt),
            max_tokens=room,
            temperature=self._temperature,
            seed=turn.seed,
            stop_ids=self.chat.stop_ids,
            final=turn.is_last,
            group=turn.rollout.task_number,
            stop_strings=self.chat.codec.stop_strings(stop + end_texts),
        )
        return tokens.add_completion(await self._batcher.sample(request), stop)

    def wait(self, future: Future[Result]) -> Result:
        return self._batcher.sampler.wait(future)


class ScriptedPolicy(RolloutPolicy):
    """Gives one episode these replies. Running out of them counts as the limit on turns."""

    def __init__(self, replies: Iterable[str]) -> None:
        self._replies = iter(replies)

    async def reply(self, turn: Turn) -> Reply | Stop:
        text = next(self._replies, None)
        return "max_turns" if text is None else turn.typed_reply(text)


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
        return turn.typed_reply(text)
