"""A policy with its sampler and chat format."""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from grpohub.api.errors import RunError, UsageError
from grpohub.policy.cpu_threads import yielding_to_other_processes
from grpohub.policy.policy import Policy, Weights
from grpohub.rollout.chat import Chat, TemplateChat
from grpohub.rollout.model_player import ModelPlayer
from grpohub.rollout.renderer import RendererChat
from grpohub.sampling.local import LocalSampler
from grpohub.settings.schema import Settings

if TYPE_CHECKING:
    from grpohub.sampling.vllm.fingerprint import Read
    from grpohub.sampling.vllm.sampler import VllmSampler

ROWS_ON_CPU, ROWS_ON_GPU = 64, 512


class Actor:
    """Plays episodes with the policy's weights as of the last hand-over. Close it after use."""

    def __init__(
        self, policy: Policy, settings: Sequence[Settings], read: "Read", lag: int
    ) -> None:
        """`settings` has each environment's. `read` says what a server should answer."""
        self.policy, chat = policy, settings[0].chat
        arguments = (policy.tokenizer, policy.end_ids, chat.template_kwargs)
        self.chat: Chat = (
            RendererChat(chat.renderer, *arguments) if chat.renderer else TemplateChat(*arguments)
        )
        self._positions = policy.context_length
        for own in settings:
            self.max_context(own)
        self._lag, self._overlap = lag, settings[0].sampling.overlap
        self.history: deque[Weights] = deque(maxlen=lag + 1)
        """With a fixed lag, copies of the newest versions, from the one that rollouts use."""
        self.remember()
        on_cpu = policy.placement.device.type == "cpu"
        self.max_rows = settings[0].sampling.max_rows or (ROWS_ON_CPU if on_cpu else ROWS_ON_GPU)
        self._longest_reply = max(each.sampling.max_tokens for each in settings)
        self.sampler = self._start_sampler(settings, read)
        self._stack = ExitStack()
        if on_cpu:
            self._stack.enter_context(yielding_to_other_processes())

    def _start_sampler(
        self, settings: Sequence[Settings], read: "Read"
    ) -> "LocalSampler | VllmSampler":
        sampling = settings[0].sampling
        if sampling.backend == "local":
            cache_bytes = None if sampling.cache_gb is None else int(sampling.cache_gb * 2**30)
            return LocalSampler(self.policy, self.max_rows, cache_bytes, sampling.overlap)
        from grpohub.training.serving import start_vllm

        sampler = start_vllm(self.policy, settings, read)
        self._positions = min(self._positions or sys.maxsize, sampler.context)
        return sampler

    def describe_sampler(self) -> list[str]:
        """Lines for the log. A vLLM server has a log of its own."""
        if isinstance(self.sampler, LocalSampler):
            return self.sampler.describe(self._longest_reply)
        return []

    def restore(self, version: int, history: list[Weights]) -> None:
        """The policy was loaded from a checkpoint, after this many updates."""
        self.policy.version = version
        self.history.clear()
        self.history.extend(history)
        # What the sampler holds as version 0 is the checkpoint, which a lagged version 0 is not.
        self.sampler.load(history[0] if history else self.policy.weights())

    def max_context(self, settings: Settings) -> int | None:
        asked, positions = settings.rollout.max_context, self._positions
        if asked and positions and asked > positions:
            raise UsageError(
                f"rollout.max_context is {asked}, but the model has only {positions} positions; "
                "lower it."
            )
        return asked or positions

    def limits(self, settings: Settings) -> tuple[int, int]:
        """Tokens in one environment's replies, and in its episodes."""
        return settings.sampling.max_tokens, self.max_context(settings) or sys.maxsize

    def player(self, settings: Settings, temperature: float) -> ModelPlayer:
        return ModelPlayer(self.chat, *self.limits(settings), self.sampler, temperature)

    def remember(self) -> None:
        """Call after each update."""
        if self._lag:
            self.history.append(self.policy.copy_for_inference(self.policy.weights()))

    def hand_over(self, lagged: bool = True) -> None:
        """Give the sampler the lagged weights or the newest, and confirm that it has them."""
        weights = self.history[0] if lagged and self._lag else self.policy.weights()
        if self.sampler.version != weights.version:
            self.sampler.load(weights)
        if self.sampler.version != weights.version:
            raise RunError(
                f"the sampler is left on stale weights: it has version {self.sampler.version} "
                f"after being handed version {weights.version}."
            )

    def rest(self) -> None:
        """Give the sampler's memory to the learner, unless both work at once."""
        if not self._overlap:
            self.sampler.release()

    def close(self) -> None:
        self._stack.close()
        self.sampler.close()
