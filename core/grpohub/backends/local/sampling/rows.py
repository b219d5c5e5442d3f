"""Completions in progress, and sampling their next tokens."""

import numpy as np
import torch
from torch import Tensor

from grpohub.errors import RunError
from grpohub.model.device import upload
from grpohub.model.tree import Ints
from grpohub.types.sampling import NON_FINITE_LOGITS, Completion, Request

VOCABULARY_BLOCK = 128


class Row:
    """One request's tokens so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.input = request.prompt
        """Its prompt, and what it had sampled when it last left the running batch."""
        self.logprobs: list[float] = []
        self._versions: list[int] = []
        self.matcher = request.grammar.matcher() if request.grammar else None
        self.rewrites_history = False
        """Whether its prompt left a hybrid model's cached turn, as when thinking is dropped."""

    @property
    def max_length(self) -> int:
        """The length of its prompt and completion if it runs to its token limit."""
        return len(self.request.prompt) + self.request.max_tokens

    @property
    def sampled_ids(self) -> list[int]:
        return self.input.ids[len(self.request.prompt) :]

    def record_version(self, version: int) -> None:
        """Note that these weights sampled the tokens that have come since the last call."""
        self._versions += [version] * (len(self.logprobs) - len(self._versions))

    def completion(self) -> Completion:
        ids = self.sampled_ids
        versions = self._versions
        cut_off = not self.request.is_stopped(ids)
        if matcher := self.matcher:
            return Completion(ids, self.logprobs, cut_off, versions, matcher.masks, matcher.error)
        return Completion(ids, self.logprobs, cut_off, versions)


def sample_tokens(
    logits: Tensor, temperatures: np.ndarray, uniforms: np.ndarray
) -> tuple[Ints, np.ndarray]:
    """Each row's token and its log-prob, from its temperature and a uniform number in (0, 1].

    Reading them is the only time in a decode step that the host waits for the device.
    """
    is_greedy = temperatures == 0
    columns = np.array([temperatures, uniforms], dtype=np.float32)[:, :, None]
    temperature, uniform = upload(columns, logits.device).unbind()
    if (temperatures[~is_greedy] != 1).any():
        logits = logits / temperature.masked_fill(temperature == 0, 1)
    probabilities = logits.softmax(-1)
    tokens = _inverse_cdf(probabilities, uniform)
    if is_greedy.any():
        tokens = torch.where(temperature == 0, logits.argmax(-1, keepdim=True), tokens)
    logprobs = probabilities.gather(1, tokens).log()[:, 0].cpu().numpy()
    if not np.isfinite(logprobs).all():
        raise RunError(NON_FINITE_LOGITS)
    return tokens[:, 0].cpu().numpy(), logprobs


def _inverse_cdf(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Find a block of the vocabulary and then a token in it, which avoids one long serial sum.

    `uniform` is in (0, 1], so the token has mass. The clamps keep NaN logits within bounds.
    """
    rows, vocabulary = probabilities.shape
    if padding := -vocabulary % VOCABULARY_BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, padding))
    blocks = probabilities.view(rows, -1, VOCABULARY_BLOCK)
    upper_bounds = blocks.sum(-1).cumsum(-1)
    target = uniform * upper_bounds[:, -1:]
    block = torch.searchsorted(upper_bounds, target).clamp_(max=blocks.shape[1] - 1)
    lower = torch.nn.functional.pad(upper_bounds, (1, 0)).gather(1, block)
    fraction = (target - lower) / (upper_bounds.gather(1, block) - lower)
    within = blocks.gather(1, block[:, :, None].expand(rows, 1, VOCABULARY_BLOCK))[:, 0].cumsum(-1)
    offset = torch.searchsorted(within, fraction * within[:, -1:])
    return (block * VOCABULARY_BLOCK + offset).clamp_(max=vocabulary - 1)
