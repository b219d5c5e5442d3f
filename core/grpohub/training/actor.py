"""A loaded model with its sampler and chat format."""

import sys
from collections import deque

from grpohub.api.errors import RunError, UsageError
from grpohub.policy.device import choose_placement
from grpohub.policy.policy import Lora, Policy, Weights
from grpohub.policy.source import Source
from grpohub.rollout.chat import Chat, TemplateChat
from grpohub.rollout.model_player import ModelPlayer
from grpohub.rollout.renderer import RendererChat, renderer_config
from grpohub.rollout.seeds import derive
from grpohub.sampling.local import LocalSampler
from grpohub.settings.schema import Settings


class Actor:
    """Plays episodes with the policy's weights as of the last hand-over."""

    def __init__(self, settings: Settings, source: Source, *, frozen: bool = False) -> None:
        chat, rank = settings.chat, settings.lora.rank
        if chat.renderer:
            renderer_config(chat.renderer)
        lora = Lora(rank, 2 * rank, settings.lora.targets, derive(settings.seed, "lora"))
        self.policy = policy = Policy(
            source,
            choose_placement(settings.device, settings.precision),
            lora if rank and not frozen else None,
            frozen=frozen,
            needs_template=not chat.renderer,
        )
        arguments = (policy.tokenizer, policy.end_ids, chat.template_kwargs)
        self.chat: Chat = (
            RendererChat(chat.renderer, *arguments) if chat.renderer else TemplateChat(*arguments)
        )
        sampling = settings.sampling
        self.sampler = LocalSampler(policy, sampling.max_rows, int(sampling.cache_gb * 2**30))
        self._lag = 0 if frozen else sampling.lag
        self.history: deque[Weights] = deque(maxlen=self._lag + 1)
        """With a lag, copies of the newest versions, from the one that rollouts use."""
        self.remember()
        self.reference: Weights | None = None
        """What the KL penalty measures from."""

    def restore(self, version: int, history: list[Weights], reference: Weights | None) -> None:
        """The policy was loaded from a checkpoint, after this many updates."""
        self.policy.version, self.reference = version, reference
        self.history.clear()
        self.history.extend(history)
        # What the sampler holds as version 0 is the checkpoint, which a lagged version 0 is not.
        self.sampler.load(history[0] if history else self.policy.weights())

    def max_context(self, settings: Settings) -> int | None:
        asked, positions = settings.rollout.max_context, self.policy.context_length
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
            self.history.append(self.policy.weights().kept())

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
