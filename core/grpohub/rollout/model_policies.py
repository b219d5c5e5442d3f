"""Building the rollout policies of a model: its chat format, its limits and its sampler."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from grpohub.chat.grammars.compiler import GrammarCompiler
from grpohub.chat.images import TEXT_MODEL, ImageTokenizer
from grpohub.chat.protocol import Chat
from grpohub.chat.renderer import RendererChat
from grpohub.chat.template_chat import TemplateChat
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.rollout.policies import DemonstrationPolicy, ModelPolicy, RequestBatcher
from grpohub.types.sampling import Sampler


class ModelFacts(Protocol):
    """What is known of a model wherever its weights are."""

    tokenizer: Any

    @property
    def end_ids(self) -> set[int]: ...

    @property
    def context_length(self) -> int | None: ...

    @property
    def images(self) -> ImageTokenizer: ...


def build_chat(
    renderer: str | None,
    tokenizer: Any,
    end_ids: set[int],
    variables: Mapping[str, Any],
    images: ImageTokenizer = TEXT_MODEL,
) -> Chat:
    """The renderer with this name, or else the tokenizer's chat template."""
    if renderer:
        return RendererChat(renderer, tokenizer, end_ids, variables)
    return TemplateChat(tokenizer, end_ids, variables, images)


class PolicyFactory:
    """Starts one sampler, which the policies of all environments share."""

    def __init__(
        self,
        model: ModelFacts,
        env_settings: Sequence[Settings],
        start_sampler: Callable[[], Sampler],
    ) -> None:
        chat = env_settings[0].chat
        self.chat = build_chat(
            chat.renderer, model.tokenizer, model.end_ids, chat.template_kwargs, model.images
        )
        self._grammars = GrammarCompiler(self.chat)
        self._positions = model.context_length
        # A context that is too long is refused before a server takes minutes to start.
        for settings in env_settings:
            self.max_context(settings)
        self.sampler = start_sampler()
        if self.sampler.max_context is not None:
            self._positions = min(self._positions or sys.maxsize, self.sampler.max_context)
        self._batcher = RequestBatcher(self.sampler)
        self._longest_reply = max(settings.sampling.max_tokens for settings in env_settings)

    def describe(self) -> list[str]:
        return self.sampler.describe(self._longest_reply)

    def max_context(self, settings: Settings) -> int | None:
        """The most tokens in one environment's episodes, if there is a limit."""
        asked = settings.rollout.max_context
        if asked and self._positions and asked > self._positions:
            raise UsageError(
                f"rollout.max_context is {asked}, but the model has only {self._positions} "
                "positions; lower it."
            )
        return asked or self._positions

    def model_policy(self, settings: Settings, temperature: float) -> ModelPolicy:
        limits = self._limits(settings)
        stop = settings.sampling.stop
        grammars = self._grammars if settings.sampling.structured_output else None
        return ModelPolicy(self.chat, *limits, self._batcher, temperature, stop, grammars)

    def demonstration_policy(self, settings: Settings) -> DemonstrationPolicy:
        return DemonstrationPolicy(self.chat, *self._limits(settings))

    def _limits(self, settings: Settings) -> tuple[int, int]:
        return settings.sampling.max_tokens, self.max_context(settings) or sys.maxsize
