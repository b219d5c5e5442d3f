"""Replies that are in flight at a weight sync, and their log-probs under each version."""

from dataclasses import replace

import numpy as np
import torch

import tiny
from grpohub.chat.grammars.compiler import grammar_tokenizer
from grpohub.types.grammar import Grammar
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Request
from grpohub.types.tokens import Sample, with_turn
from vision_episodes import trainer_logprobs

PROMPT = ModelInput([5, 6, 7, 8, 9])


def request(max_tokens, seed=0, prompt=PROMPT, **options):
    return Request(prompt, max_tokens, 1.0, seed, frozenset(), **options)


def letters_then_digits(policy):
    """An endless grammar. One that was started anew in mid-reply would allow letters again."""
    return Grammar("start: /[a-z][0-9]{1000}/", grammar_tokenizer(policy.tokenizer))


class Versions:
    """Updates a policy, and keeps each version of its weights."""

    def __init__(self, policy):
        self.policy = policy
        self._tensors = {}
        self._keep()

    def update(self):
        self.policy.version += 1
        tiny.nudge(self.policy, 0.05)
        self._keep()
        return self.policy.weights()

    def check(self, request, completion):
        """Each token has the log-prob of a plain forward pass of its own version, and no other."""
        assert len(completion.versions) == len(completion.ids) == request.max_tokens
        assert list(completion.versions) == sorted(completion.versions)
        if request.grammar:
            text = self.policy.tokenizer.decode(completion.ids)
            assert text[0].isalpha() and text[1:].isdigit()
        errors = {}
        for version, tensors in self._tensors.items():
            for name, parameter in self.policy.trainable.items():
                parameter.data.copy_(tensors[name])
            errors[version] = np.abs(self._plain(request, completion) - completion.logprobs)
        for version, error in errors.items():
            is_own = np.array(completion.versions) == version
            assert error[is_own].max(initial=0) < 2e-4
            assert is_own.all() or error[~is_own].mean() > 2e-3

    def _keep(self):
        trainable = self.policy.trainable.items()
        self._tensors[self.policy.version] = {name: p.detach().clone() for name, p in trainable}

    @torch.no_grad()
    def _plain(self, request, completion):
        ids = completion.ids
        if request.prompt.images:
            sample = Sample(with_turn([], request.prompt, ids, completion.logprobs), 0.0)
            return np.array(trainer_logprobs(self.policy, [sample], tree=False)[0])
        rows = tiny.plain_logprobs(self.policy, request.prompt.ids + ids)[-len(ids) :]
        for row, mask in zip(rows, completion.masks, strict=False):
            allowed = np.unpackbits(np.frombuffer(mask.bits, np.uint8), bitorder="little")
            row[allowed[: len(row)] == 0] = -torch.inf
        return rows.log_softmax(-1)[range(len(ids)), ids].numpy()


def sync_beside(long_requests, versions, sampler, server):
    """Sync a vLLM server's weights when replies a tenth as long as these have ended.

    The server is frozen meanwhile, so a sync that waited for the long replies would never end.
    """
    short_requests = [request(long_requests[0].max_tokens // 10, seed) for seed in range(3)]
    # The server has seen these prompts by the time the long replies start.
    for future in sampler.submit([replace(r, max_tokens=1) for r in long_requests]):
        future.result()
    long_futures = sampler.submit(long_requests)
    for future in sampler.submit(short_requests):
        future.result()
    server.post("/pause?mode=keep&clear_cache=false")
    (without_tokens,) = sampler.submit(short_requests[:1])
    try:
        sampler.sync_weights(versions.update())
    finally:
        server.post("/resume")
    completions = [future.result() for future in long_futures]
    versions.check(short_requests[0], without_tokens.result())
    return completions


def thawing(server):
    """A relay's hook that lets a frozen server answer the check of its log-probs."""

    def thaw(route, body):
        if body and "logprob_token_ids" in body:
            server.post("/resume")

    return thaw
