"""Pictures against a real vLLM server."""

from contextlib import closing
from pathlib import Path

import pytest

import grpohub as gh
import tiny
import vision
from grpohub.backends.local.build import frozen_logprobs
from grpohub.backends.vllm.build import start_vllm_sampler
from grpohub.backends.vllm.images import GENERATE, RENDER
from grpohub.chat.grammars.compiler import GrammarCompiler
from grpohub.config.schema import Settings
from grpohub.types.reply_format import ReplyFormat
from grpohub.types.sampling import Completion, Request
from grpohub.types.tokens import Branch, Sample, with_turn
from in_flight import Versions, letters_then_digits, request, sync_beside, thawing
from letters import Letters
from looking import Looking
from vision_episodes import (
    OTHER_LATER_PICTURE,
    OTHER_PICTURES,
    TEXT_ONLY,
    TURNS,
    Conversation,
    sampler_kl,
)

pytestmark = pytest.mark.vllm

FLAGS = "--enable-scale-out --enable-lora --max-loras 3 --max-model-len 1024"
ONE_TILE = 16 * 16
OF_ONE_TILE = '--mm-processor-kwargs {"size":{"longest_edge":16}}'
with_tiles = pytest.mark.parametrize("server", [""], ids=["tiles"], indirect=True)


@pytest.fixture
def server(serve, request):
    flags = getattr(request, "param", OF_ONE_TILE)
    return serve("smolvlm", f"{FLAGS} {flags}", vision.save_model, "float32", head_dim=32)


def load_policy(server, max_pixels=None):
    return tiny.load_policy(server.model, Path, max_pixels=max_pixels)


def connect(policy, url, retries=0):
    vllm = {"retries": retries, "timeout": 60}
    settings = Settings.model_validate({"sampling": {"url": url}, "vllm": vllm})
    return closing(start_vllm_sampler(policy, [settings], frozen_logprobs(policy)))


def last_reply(policy, sampler, turns, earlier="hello"):
    """An episode whose last reply is sampled. The earlier ones are the ids of this text."""
    conversation = Conversation(policy)
    for turn in turns[:-1]:
        conversation.prompt(turn)
        ids = [*policy.tokenizer.encode(earlier), conversation.chat.end_of_turn_id]
        conversation.add(Completion(ids, [0.0] * len(ids), cut_off=False))
    request = Request(conversation.prompt(turns[-1]), 6, 1.0, 0, frozenset())
    completion = sampler.submit([request])[0].result()
    trained = list(range(len(request.prompt), len(request.prompt) + 6))
    return Sample(
        [Branch(request.prompt.extended(completion.ids), trained, completion.logprobs)], 1
    )


def routes(front):
    return [route for route, _ in front.calls if route in (GENERATE, RENDER)]


@pytest.mark.parametrize(
    "weights", [{}, {"lora.rank": 0, "optimizer.lr": 0.005}], ids=["lora", "all-weights"]
)
def test_training_steps_with_pictures_sample_from_the_trainers_policy(weights, train):
    settings = weights | {"vision.max_pixels": ONE_TILE, "optimizer.warmup": 0}
    metrics = train(Looking, settings=settings).metrics
    assert all(row["tokens/trained"] for row in metrics)
    assert max(row["staleness/kl"] for row in metrics) < 1e-6


def test_a_reply_to_a_picture_follows_its_grammar(server):
    policy = load_policy(server, ONE_TILE)
    conversation = Conversation(policy)
    prompt = conversation.prompt(TURNS[0])
    grammar = GrammarCompiler(conversation.chat).compile(
        ReplyFormat({"type": "object"}), [], prompt
    )
    request = Request(prompt, 12, 1.0, 0, conversation.chat.stop_ids, grammar=grammar)
    with connect(policy, server.url) as sampler:
        done = sampler.submit([request])[0].result()
    assert prompt.images
    assert not done.grammar_error
    branches = with_turn([], prompt, done.ids, done.logprobs, done.masks)
    (logprobs,) = frozen_logprobs(policy)([[Sample(branches, 1)]], None)[0]
    assert list(logprobs) == pytest.approx(branches[0].logprobs, abs=1e-4)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
def test_long_replies_go_on_under_the_new_weights_of_a_sync(rank, server, relay):
    policy = tiny.load_policy(server.model, Path, rank, max_pixels=ONE_TILE)
    versions = Versions(policy)
    asked = [request(400), request(400, prompt=Conversation(policy).prompt(TURNS[0]))]
    if not rank:
        asked.append(request(400, grammar=letters_then_digits(policy)))
    with connect(policy, relay(thawing(server)).url) as sampler:
        completions = sync_beside(asked, versions, sampler, server)
    for one, completion in zip(asked, completions, strict=True):
        assert set(completion.versions) == {0, 1}
        versions.check(one, completion)


def test_tokens_that_the_server_sampled_after_a_failed_reload_are_not_used(server, relay):
    failures = []

    def fail_after_loading(route, body):
        if route == "/collective_rpc" and policy.version and not failures:
            failures.append(server.post(route, **body))
            return 500, "text/plain", b""
        return None

    policy = tiny.load_policy(server.model, Path, rank=0, max_pixels=ONE_TILE)
    versions = Versions(policy)
    with connect(policy, relay(fail_after_loading).url, retries=2) as sampler:
        (completion,) = sync_beside([request(400)], versions, sampler, server)
    assert failures
    versions.check(request(400), completion)


def test_a_sampled_placeholder_before_a_picture_stays_a_plain_token(server, relay):
    policy = load_policy(server, ONE_TILE)
    front = relay()
    with connect(policy, front.url) as sampler:
        episodes = (TURNS, OTHER_LATER_PICTURE)
        samples = [last_reply(policy, sampler, turns, earlier="a<image>b") for turns in episodes]
    assert sampler_kl(policy, samples) < 1e-6
    assert routes(front) == 2 * [GENERATE, RENDER, RENDER, RENDER, GENERATE]


def test_a_server_without_the_route_serves_text_and_refuses_a_picture(train, relay):
    front = relay(lambda route, body: (403, "text/plain", b"") if route == GENERATE else None)
    assert train(Letters, steps=1, settings={"sampling.url": front.url}).metrics
    with pytest.raises(gh.RunError, match=r"(?s)cannot take a picture.*serve .*--enable-scale-out"):
        train(Looking, settings={"sampling.url": front.url})


@with_tiles
def test_pictures_in_tiles_go_as_files_and_the_cache_tells_them_apart(server, relay):
    policy = load_policy(server)
    front = relay()
    episodes = [TURNS, OTHER_PICTURES, OTHER_LATER_PICTURE, TURNS, TEXT_ONLY]
    with connect(policy, front.url) as sampler:
        samples = [last_reply(policy, sampler, turns) for turns in episodes]
    assert sampler_kl(policy, samples) < 1e-6
    assert routes(front) == 4 * [GENERATE]


@with_tiles
def test_a_release_that_cannot_place_tiles_is_refused_and_not_crashed(server):
    policy = load_policy(server)
    with connect(policy, server.url) as sampler:
        with pytest.raises(gh.RunError, match=r"Use vLLM 0\.35 or later"):
            last_reply(policy, sampler, TURNS, earlier="<image>")
        assert sampler_kl(policy, [last_reply(policy, sampler, TURNS)]) < 1e-6


@with_tiles
def test_a_server_whose_processor_gives_other_tokens_is_refused(train):
    with pytest.raises(gh.RunError, match=r"(?s)into other tokens.*--mm-processor-kwargs"):
        train(Looking, settings={"vision.max_pixels": ONE_TILE})
