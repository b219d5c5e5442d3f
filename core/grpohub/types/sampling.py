"""What a sampler is given and what it returns."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from grpohub.types.model_input import ModelInput
from grpohub.types.stop_strings import StopStrings
from grpohub.types.token_masks import TokenMask

if TYPE_CHECKING:
    from torch import Tensor

    from grpohub.types.grammar import Grammar

Result = TypeVar("Result")

NON_FINITE_LOGITS = (
    "the model's logits are not finite. If training caused that, lower optimizer.lr."
)


@dataclass(frozen=True)
class Request:
    """One reply to sample."""

    prompt: ModelInput
    max_tokens: int
    temperature: float
    """A temperature of 0 means greedy decoding."""
    seed: int
    stop_ids: frozenset[int]
    final: bool = False
    """Whether no turn can follow this one, so that its tokens need not stay cached."""
    group: int = 0
    """Requests of one group share a prefix. Consecutive groups have consecutive numbers."""
    member: int = 0
    """The episode's index in its group."""
    stop_strings: StopStrings | None = None
    grammar: "Grammar | None" = None
    """What the reply has to follow. A sampler that cannot enforce it raises `UsageError`."""

    @property
    def last_ids_of_strings(self) -> frozenset[int]:
        """The tokens that can complete one of the stop strings."""
        return self.stop_strings.last_ids if self.stop_strings else frozenset()

    def is_stopped(self, ids: Sequence[int]) -> bool:
        """Whether the last of these sampled ids ends the reply, as a stop token or stop string."""
        if ids[-1] in self.stop_ids:
            return True
        return self.stop_strings is not None and self.stop_strings.reached(ids)

    def completion(
        self, ids: list[int], logprobs: list[float], versions: list[int]
    ) -> "Completion":
        """The completion for what a server sampled, which may go on past a stop string."""
        if self.stop_strings and (end := self.stop_strings.first_end(ids)):
            return Completion(ids[:end], logprobs[:end], cut_off=False, versions=versions[:end])
        is_stopped = bool(ids) and ids[-1] in self.stop_ids
        return Completion(ids, logprobs, cut_off=not is_stopped, versions=versions)


@dataclass(frozen=True)
class Completion:
    """The sampled ids, the end-of-turn token or the stop string included."""

    ids: list[int]
    logprobs: list[float]
    """Each id's log-prob at the request's temperature, or at 1 for a greedy request."""
    cut_off: bool
    """Whether the token limit ended it."""
    versions: Sequence[int] = ()
    """The version of the weights that sampled each id. It is empty for a demonstration."""
    masks: Sequence[TokenMask] = ()
    """Under a grammar, the tokens that each id was chosen from. Its log-prob is among those."""
    grammar_error: str = ""
    """Why the grammar could not be followed to the end, which makes the reply worthless."""


@dataclass(frozen=True)
class Weights:
    """The trainable tensors after `version` updates, by parameter name."""

    version: int
    tensors: Mapping[str, "Tensor"]


class Sampler(Protocol):
    """An inference engine: token ids in, sampled ids and log-probs out.

    `backends/build.py` chooses and starts one from the settings.
    """

    @property
    def version(self) -> int | None:
        """The version of the weights that it samples from."""

    @property
    def max_context(self) -> int | None:
        """The most tokens in a sequence, if it has a limit besides the model's."""

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        """Queue the requests and return at once, with a future for each. Any thread may call it."""

    def wait(self, future: Future[Result]) -> Result:
        """The result of a future that depends on this sampler, which may work on this thread."""

    def sync_weights(self, weights: Weights) -> None:
        """Sample from these weights from now on.

        A reply in flight may go on under them, with nothing that was cached under the old ones.
        So each log-prob is that of a plain forward pass with its own token's version.
        """

    def release_memory(self) -> None:
        """Free what it can build again, such as the KV cache, once no reply is in flight."""

    def describe(self, max_tokens: int) -> list[str]:
        """Lines for the start of the log, given the length of the longest reply."""

    def close(self) -> None:
        """Cancel the requests that are left, and stop."""
