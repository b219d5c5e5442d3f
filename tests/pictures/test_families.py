"""Each vision-language family against transformers' own processor and forward pass."""

import pytest
import torch
import transformers
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.smolvlm import processing_smolvlm

import tiny
import vision
from grpohub.backends.local.sampling import prefill
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.chat.protocol import RefusedMessages
from grpohub.errors import UsageError
from grpohub.model.layers import recompute_layers
from grpohub.model.vision import encoder
from grpohub.model.vision.processor import MODEL_TYPES
from grpohub.types.sampling import Completion, Request
from grpohub.types.tokens import Sample
from vision import picture, user
from vision_episodes import (
    OTHER_LATER_PICTURE,
    OTHER_PICTURES,
    TEXT_ONLY,
    TURNS,
    Conversation,
    sampled,
    sampler_kl,
    scripted,
    trainer_logprobs,
)

every_family = pytest.mark.parametrize("name", vision.MODELS)


def own_logprobs(model, processor, turns, reply, branch):
    """The log-probs of the branch's sampled tokens, with transformers' tokens and pixels."""
    messages = []
    for turn in turns:
        content = turn["content"]
        messages.append(user(content) if isinstance(content, str) else turn)
        messages.append(user(reply, role="assistant"))
    inputs = processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = inputs["input_ids"][0]
    assert ids[: len(branch.ids)].tolist() == branch.ids
    logprobs = model(**inputs).logits[0].log_softmax(-1)
    trained = torch.tensor(branch.trained)
    return logprobs[trained - 1, ids[trained]]


@every_family
@pytest.mark.parametrize("tree", [True, False])
def test_logprobs_equal_those_of_transformers_on_the_processors_output(
    name, tree, vision_folder_of
):
    folder = vision_folder_of(name)
    policy = tiny.load_policy(name, vision_folder_of, rank=0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = vision.processor_of(name, folder)
    episodes = [TURNS, OTHER_PICTURES, OTHER_LATER_PICTURE, TEXT_ONLY]
    samples = [scripted(policy, turns) for turns in episodes]

    found = trainer_logprobs(policy, samples, tree)

    assert policy.network.no_tree is None
    for turns, sample, logprobs in zip(episodes, samples, found, strict=True):
        # Qwen3.5's template rewrites each earlier reply, so only its last branch has every turn.
        last = sample.branches[-1]
        expected = own_logprobs(model, processor, turns, "hello", last)
        assert logprobs[-len(last.trained) :] == pytest.approx(expected.tolist(), abs=1e-4)


def check_against_transformers(name, vision_folder_of):
    folder = vision_folder_of(name)
    policy = tiny.load_policy(name, vision_folder_of, rank=0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    # The first picture comes again, twice in a row.
    turns = [*TURNS[:2], user(*[picture(0, 40, 24)] * 2, "Again?")]
    sample = scripted(policy, turns)

    (found,) = trainer_logprobs(policy, [sample])

    processor = vision.processor_of(name, folder)
    expected = own_logprobs(model, processor, turns, "hello", sample.branches[-1])
    assert found[-len(expected) :] == pytest.approx(expected.tolist(), abs=1e-4)
    assert sampler_kl(policy, sampled(policy, LocalSampler(policy), [turns], 3)) < 1e-6


@pytest.mark.parametrize("name", vision.RELATIVES)
def test_a_related_model_agrees_with_transformers(name, vision_folder_of, monkeypatch):
    if package := vision.RELATIVES[name].get("needs"):
        pytest.importorskip(package)
    # SmolVLM2's processor demands this package, and uses it only for video.
    monkeypatch.setattr(processing_smolvlm, "num2words", str)

    check_against_transformers(name, vision_folder_of)


def test_a_picture_sees_all_of_itself_if_the_models_own_window_lets_it(
    vision_folder_of, monkeypatch
):
    """Gemma 4's unified model makes its masks in this way, but needs torchvision."""
    masks = transformers.masking_utils.create_masks_for_generate
    monkeypatch.setattr(modeling_gemma3, "create_masks_for_vision_model", masks)

    check_against_transformers("gemma3", vision_folder_of)


def test_every_type_of_model_that_may_be_given_pictures_is_tested():
    tested = {vision.architecture(name)[0] for name in (*vision.MODELS, *vision.RELATIVES)}

    assert tested == set(MODEL_TYPES)


def test_another_type_of_model_reads_text_and_refuses_a_picture(vision_folder_of):
    policy = tiny.load_policy("llava-onevision", vision_folder_of)

    assert trainer_logprobs(policy, [scripted(policy, TEXT_ONLY)])
    with pytest.raises(RefusedMessages, match="type llava_onevision can be given only text"):
        scripted(policy, TURNS)


def test_features_under_a_name_that_is_not_known_are_not_dropped(vision_folder_of, monkeypatch):
    monkeypatch.setattr(encoder, "DEEPSTACK_FEATURES", "an_earlier_name")
    policy = tiny.load_policy("qwen3-vl", vision_folder_of)

    with pytest.raises(UsageError, match="a picture as deepstack_visual_embeds"):
        trainer_logprobs(policy, [scripted(policy, TURNS)])


@every_family
def test_the_gradient_equals_that_of_transformers_on_each_episode_alone(name, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of)
    processor = vision.processor_of(name, vision_folder_of(name))
    episodes = [(TURNS, "hello"), (TURNS, "so"), (OTHER_LATER_PICTURE, "hello"), (TEXT_ONLY, "no")]
    advantages = [1.0, -0.5, 0.25, -2.0]
    branches = [scripted(policy, *episode).branches[-1] for episode in episodes]
    samples = [Sample([b], advantage) for b, advantage in zip(branches, advantages, strict=True)]
    tokens = sum(sample.sampled_tokens for sample in samples)
    with tiny.unfused_layers(policy.model):
        for episode, branch, advantage in zip(episodes, branches, advantages, strict=True):
            logprobs = own_logprobs(policy.model, processor, *episode, branch)
            (-advantage * logprobs.sum() / tokens).backward()
    expected = tiny.take_gradient(policy)

    def gradient(tree, budget=4096):
        def loss(batch):
            return -batch.advantages * batch.logprobs, {}

        tiny.accumulator(policy.network, loss, 1.0, budget, tree).backward([samples])
        return tiny.take_gradient(policy)

    found = [gradient(tree=True), gradient(tree=True, budget=200), gradient(tree=False)]
    recompute_layers(policy.model)
    found.append(gradient(tree=True))
    for one in found:
        assert (one - expected).norm() / expected.norm() < 2e-5


@every_family
@pytest.mark.parametrize("prefill_tokens", [4096, 7])
def test_the_sampler_agrees_with_the_trainer_across_cached_turns(
    name, prefill_tokens, vision_folder_of, monkeypatch
):
    monkeypatch.setattr(prefill, "prefill_tokens", lambda device: prefill_tokens)
    policy = tiny.load_policy(name, vision_folder_of)
    episodes = [TURNS, TURNS, OTHER_PICTURES, OTHER_LATER_PICTURE, TEXT_ONLY]

    samples = sampled(policy, LocalSampler(policy), episodes)

    assert sampler_kl(policy, samples) < 1e-6


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_a_preempted_row_goes_on_with_its_pictures(name, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of)
    sampler = LocalSampler(policy, cache_bytes=220 * policy.network.cache_bytes_per_token)
    episodes = [[user(picture(seed), "What is this?")] for seed in range(4)]

    samples = sampled(policy, sampler, episodes, max_tokens=120)

    distinct_tokens = sum(len(sample.branches[0].ids) for sample in samples)
    assert distinct_tokens > sampler.engine.cache.capacity
    assert sampler_kl(policy, samples) < 1e-6


@every_family
def test_the_same_text_with_another_picture_gets_other_logprobs(name, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of)
    sampler = LocalSampler(policy)
    pairs = [(TURNS[:1], OTHER_PICTURES[:1]), (TURNS[:2], OTHER_LATER_PICTURE)]

    def first_logprob(sample, sampler):
        branch = sample.branches[-1]
        prompt = branch.input.without_last_token()
        (completion,) = sampler.sample([Request(prompt, 1, 0.0, 0, frozenset())])
        return completion.logprobs[0]

    for pair in pairs:
        one, other = samples = [scripted(policy, turns) for turns in pair]
        assert one.branches[-1].ids == other.branches[-1].ids
        in_one_batch = trainer_logprobs(policy, samples)
        assert abs(in_one_batch[0][-1] - in_one_batch[1][-1]) > 1e-4
        # The second finds the first in the cache, and must not take it for its own history.
        cached = [first_logprob(sample, sampler) for sample in samples]
        assert abs(cached[0] - cached[1]) > 1e-4
        assert cached[1] == pytest.approx(first_logprob(other, LocalSampler(policy)), abs=1e-5)


@every_family
def test_a_sampled_placeholder_token_is_a_token_like_any_other(name, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of)
    placeholder = policy.model.config.image_token_id
    conversation = Conversation(policy)
    conversation.prompt(TURNS[0])
    reply = [placeholder, placeholder, 50, placeholder]
    conversation.add(Completion(reply, [0.0] * len(reply), cut_off=True))
    prompt = conversation.prompt(TURNS[1])
    (completion,) = LocalSampler(policy).sample([Request(prompt, 5, 1.0, 0, frozenset())])
    conversation.add(completion)
    sample = Sample(conversation.tokens.branches, 1.0)

    on_the_tree, plain = (trainer_logprobs(policy, [sample], tree)[0] for tree in (True, False))

    assert len(prompt.images) == 3
    assert on_the_tree[4:] == pytest.approx(completion.logprobs, abs=1e-4)
    assert on_the_tree == pytest.approx(plain, abs=1e-4)


@every_family
@pytest.mark.parametrize("size", [(1, 1), (40, 3), (3, 40), (30, 1)])
def test_a_picture_of_a_few_pixels_is_shown(name, size, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of)
    samples = [scripted(policy, [user(picture(seed, *size), "?")]) for seed in (0, 1)]

    one, other = trainer_logprobs(policy, samples)

    assert one != other
