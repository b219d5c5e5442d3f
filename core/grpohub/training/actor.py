"""A loaded model with its sampler and chat format."""

import sys

from grpohub.api.errors import RunError, UsageError
from grpohub.policy.device import choose_placement
from grpohub.policy.policy import Lora, Policy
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
        self.max_context = settings.rollout.max_context or policy.context_length
        if self.max_context and self.max_context > (policy.context_length or sys.maxsize):
            raise UsageError(
                f"rollout.max_context is {self.max_context}, but the model has only "
                f"{policy.context_length} positions; lower it."
            )
        sampling = settings.sampling
        self.limits = (sampling.max_tokens, self.max_context or sys.maxsize)
        """Tokens in a reply and in an episode."""
        self.sampler = LocalSampler(policy, sampling.max_rows, int(sampling.cache_gb * 2**30))

    def player(self, temperature: float) -> ModelPlayer:
        return ModelPlayer(self.chat, *self.limits, self.sampler, temperature)

    def hand_over(self) -> None:
        """Give the sampler the policy's weights, and confirm that it has them."""
        self.sampler.load(self.policy.weights())
        if self.sampler.version != self.policy.version:
            raise RunError(
                f"the sampler is left on stale weights: it has version {self.sampler.version} "
                f"after being handed version {self.policy.version}."
            )
