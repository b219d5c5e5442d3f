"""Replies in flight at a weight sync, on a real vLLM server without --enable-scale-out.

test_pictures.py has those on a server with that flag.
"""

from contextlib import closing
from pathlib import Path

import pytest

import tiny
from grpohub.backends.local.build import frozen_logprobs
from grpohub.backends.vllm.build import start_vllm_sampler
from grpohub.config.schema import Settings
from in_flight import PROMPT, Versions, letters_then_digits, request, sync_beside, thawing

pytestmark = pytest.mark.vllm

LONG = 400


def connect(policy, url):
    vllm = {"retries": 1, "timeout": 60}
    settings = Settings.model_validate({"sampling": {"url": url}, "vllm": vllm})
    return closing(start_vllm_sampler(policy, [settings], frozen_logprobs(policy)))


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
def test_a_long_reply_goes_on_under_the_new_weights_also_after_a_restart(rank, server, relay):
    restarts = []

    def restart_before_it_goes_on(route, body):
        if body and "seed" in body and len(body["prompt"]) > len(PROMPT) and not restarts:
            restarts.append(server.forget())
        return thawing(server)(route, body)

    policy = tiny.load_policy(server.model, Path, rank)
    versions = Versions(policy)
    with connect(policy, relay(restart_before_it_goes_on).url) as sampler:
        (completion,) = sync_beside([request(LONG)], versions, sampler, server)
    assert restarts and set(completion.versions) == {0, 1}
    versions.check(request(LONG), completion)


def test_under_lora_a_grammars_reply_keeps_its_adapter_and_other_clients_go_on(server):
    policy = tiny.load_policy(server.model, Path)
    versions = Versions(policy)
    asked = [request(LONG), request(LONG, grammar=letters_then_digits(policy))]
    with connect(policy, server.url) as other, connect(policy, server.url) as sampler:
        (of_other,) = other.submit([request(LONG)])
        completions = [*sync_beside(asked, versions, sampler, server), of_other.result()]
    assert [set(completion.versions) for completion in completions] == [{0, 1}, {0}, {0}]
    for one, completion in zip([*asked, request(LONG)], completions, strict=True):
        versions.check(one, completion)


def test_a_sync_of_all_weights_waits_for_a_grammars_reply_and_names_the_flag(server, caplog):
    def thaw_after_the_warning(record):
        server.post("/resume")
        return True

    policy = tiny.load_policy(server.model, Path, rank=0)
    versions = Versions(policy)
    asked = request(LONG, grammar=letters_then_digits(policy))
    with connect(policy, server.url) as sampler:
        caplog.handler.addFilter(thaw_after_the_warning)
        try:
            (completion,) = sync_beside([asked], versions, sampler, server)
        finally:
            caplog.handler.removeFilter(thaw_after_the_warning)
    assert set(completion.versions) == {0} and "--enable-scale-out" in caplog.text
    versions.check(asked, completion)
