"""What a vLLM server is sent for pictures, as far as that needs no server."""

import pytest
import transformers

import tiny
import vision
from grpohub.backends.vllm.handshake import _has_bidirectional_images
from grpohub.backends.vllm.images import with_markers
from vision import picture, user
from vision_episodes import Conversation

TURN = user(picture(0, 40, 24), picture(1, 16, 56), "\nor\n", picture(2), "then?")


@pytest.mark.parametrize("name", vision.MODELS)
def test_the_server_gets_the_ids_of_the_chat_template_before_expansion(name, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of, rank=0)
    tokenizer = policy.tokenizer
    # As in Gemma's own vocabulary, the line breaks around a picture merge with their neighbours.
    tokenizer.add_tokens([transformers.AddedToken(n * "\n", normalized=False) for n in (2, 3, 4)])
    prompt = Conversation(policy).prompt(TURN)
    text = tokenizer.apply_chat_template([TURN], tokenize=False, add_generation_prompt=True)
    found = with_markers(prompt, policy.image_processor, tokenizer)
    assert found == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", vision.MODELS)
def test_the_families_that_a_cpu_server_would_mask_wrongly_are_known(name, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of, rank=0)
    prompt = Conversation(policy).prompt(TURN)
    is_bidirectional = bool(policy.network.encode(prompt.images[0]).bidirectional)
    assert _has_bidirectional_images(policy.model.config) == is_bidirectional
