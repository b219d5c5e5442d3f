"""Pictures through a whole run, and through each family's chat template."""

import gc
import re
from pathlib import Path

import pytest
import torch

import grpohub as gh
import tiny
import vision
from grpohub.chat.protocol import RefusedMessages
from grpohub.chat.token_history import TokenHistory
from grpohub.model.chat_templates import read_template
from grpohub.model.vision import encoder
from grpohub.rollout.model_policies import build_chat
from grpohub.types.message_parser import parse_observation
from grpohub.types.sampling import Completion
from grpohub.types.tool_calls import as_message, call_id, write_call
from vision import picture, user
from vision_episodes import Conversation, scripted, trainer_logprobs

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


class Slides(gh.Env):
    """Each of three turns shows another picture, which all episodes of the task share."""

    max_turns = 3
    rewards = {"length": gh.Reward(lambda episode: sum(episode.completion_ids) % 7)}

    def tasks(self, split):
        return [gh.Task(f"slides-{n}", [user(picture(10 * n), "?")], data={"n": n}) for n in (1, 2)]

    def reset(self, **arguments):
        self.shown = 0
        return super().reset(**arguments)

    def step(self, action):
        self.shown += 1
        return [user(picture(10 * self.task.data["n"] + self.shown), "?")], 0.0, False, False, {}


@pytest.fixture
def tower_passes():
    """A list that grows by one for each pass of a tower, in any copy of any model."""
    passes = []

    def count(module, arguments):
        if re.fullmatch(r"\w+Vision(Model|Transformer)", type(module).__name__):
            passes.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield passes


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3-vl", {}),
        ("smolvlm", {"kl.weight": 0.1, "lora.rank": 0, "learner.token_budget": 64}),
        ("qwen3.5", {"sampling.overlap": True, "sampling.lag": 1}),
    ],
)
def test_a_group_of_8_with_3_turns_runs_the_tower_once_for_each_picture(
    name, settings, vision_folder_of, tower_passes, monkeypatch
):
    # Only the episodes keep the results, as when a step's pictures outgrow the cache.
    monkeypatch.setattr(encoder, "RECENT_BYTES", 0)
    shape = {"batch.prompts": 2, "batch.group_size": 8, "sampling.max_tokens": 3, "eval.every": 0}

    result = gh.train(Slides, model=str(vision_folder_of(name)), steps=1, settings=shape | settings)

    (metrics,) = result.metrics
    assert metrics["tokens/trained"] > 2 * 8 * 3
    assert metrics["staleness/kl"] < 1e-6
    assert len(tower_passes) == 2 * 3


def test_only_the_latest_pictures_are_kept_after_their_episodes(
    vision_folder_of, tower_passes, monkeypatch
):
    policy = tiny.load_policy("qwen3-vl", vision_folder_of)
    # Each picture has 2.4 KB of file and 3 KB of features.
    monkeypatch.setattr(encoder, "RECENT_BYTES", 12_000)

    def passes_for(seed):
        tower_passes.clear()
        trainer_logprobs(policy, [scripted(policy, [user(picture(seed), "?")])])
        gc.collect()
        return len(tower_passes)

    assert [passes_for(seed) for seed in (70, 71, 70, 72, 73, 70)] == [1, 1, 0, 1, 1, 1]


def test_a_model_that_reads_only_text_refuses_a_picture_and_names_the_task(llama):
    with pytest.raises(gh.UsageError, match=r"task 'slides-.': .* the model reads only text"):
        gh.train(Slides, model=llama, steps=1)


@pytest.mark.parametrize(("name", "tokens"), [("qwen3-vl", 4), ("smolvlm", 4), ("mistral3", 5)])
def test_max_pixels_limits_a_pictures_tokens(name, tokens, vision_folder_of):
    source = tiny.Source(str(vision_folder_of(name)))
    limited, free = (
        tiny.TrainableModel(source, tiny.choose_placement("cpu"), max_pixels=limit)
        for limit in (16 * 16, None)
    )

    small, large = (Conversation(p).prompt(user(picture(0, 64, 64))) for p in (limited, free))

    assert small.images[0].end - small.images[0].start == tokens
    assert (small.images[0].image.width, large.images[0].image.width) == (16, 64)
    assert len(large) > len(small)


@pytest.mark.parametrize("name", vision.MODELS)
def test_pictures_in_a_system_prompt_and_in_a_tools_result_are_shown(name, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of, rank=0)
    chat = build_chat(None, policy.tokenizer, policy.end_ids, {}, policy.images)
    tokens = TokenHistory(chat, TOOLS)
    messages = parse_observation([user("Key:", picture(0), role="system"), user("Look.")])
    tokens.prompt(messages)
    messages.append(as_message(write_call("look", {}), 1))
    tokens.add_completion(tokens.tokenize_reply(messages[-1]))
    result = user("Here:", picture(1), role="tool") | {
        "tool_call_id": call_id(1, 0),
        "name": "look",
    }

    prompt = tokens.prompt(messages + parse_observation([result]))

    assert [span.image.decode() for span in prompt.images] == [picture(0), picture(1)]
    text = chat.codec.decode(prompt.ids)
    assert "Key:" in text
    assert "Here:" in text
    assert "'type'" not in text


@pytest.mark.parametrize("name", vision.MODELS)
def test_text_that_spells_a_placeholder_stays_text(name, vision_folder_of):
    policy = tiny.load_policy(name, vision_folder_of, rank=0)
    placeholder = policy.model.config.image_token_id
    spelled = policy.images.marker + policy.tokenizer.decode([placeholder])

    plain, odd = (Conversation(policy).prompt(user(text, picture(0))) for text in ("?", spelled))

    assert odd.ids.count(placeholder) == plain.ids.count(placeholder)
    assert spelled in policy.tokenizer.decode(
        odd.ids[: odd.images[0].start] + odd.ids[odd.images[0].end :]
    )


def test_a_template_that_would_drop_a_picture_is_refused(vision_folder_of):
    policy = tiny.load_policy("smolvlm", vision_folder_of, rank=0)
    policy.tokenizer.chat_template = read_template("plain")
    conversation = Conversation(policy)

    with pytest.raises(RefusedMessages, match="shows 0 of the conversation's 1 pictures"):
        conversation.prompt(user(picture(0), "?"))


def test_a_template_that_would_swap_two_pictures_is_refused(vision_folder_of):
    policy = tiny.load_policy("mistral3", vision_folder_of, rank=0)
    # As Pixtral's does, it writes the system message into the last message of a user.
    policy.tokenizer.chat_template = (
        "{% macro show(content) %}{% if content is string %}{{ content }}{% else %}"
        "{% for part in content %}{{ part.text or '[IMG]' }}{% endfor %}{% endif %}{% endmacro %}"
        "{% for message in messages if message.role != 'system' %}"
        "{% if loop.last and messages[0].role == 'system' %}{{ show(messages[0].content) }}"
        "{% endif %}{{ show(message.content) }}<|im_end|>{% endfor %}"
    )
    conversation = Conversation(policy)
    conversation.messages += parse_observation([user("Key:", picture(0), role="system")])
    first = conversation.prompt(user("Look:", picture(1)))
    conversation.add(Completion([50], [0.0], cut_off=True))

    assert [span.image.decode() for span in first.images] == [picture(0), picture(1)]
    with pytest.raises(RefusedMessages, match="moves a message with a picture"):
        conversation.prompt(user("Sure?"))


def test_the_counting_recipe_pays_for_the_number_in_any_wording_and_holds_its_pictures_out():
    name = f"{Path(__file__).parents[2]}/docs/recipes/counting.py:Counting"
    env = gh.make(name)
    train, held_out = (env.tasks(split) for split in ("train", "eval"))
    replies = ["3", "There are three.", "2", "2 or 3", ""]

    rewards = [gh.play(env, held_out[2], [reply]).reward for reply in replies]

    assert rewards == [1, 1, 0, 0, 0]
    pixels = {task.prompt[0]["content"][0]["image"].tobytes() for task in (*train, *held_out)}
    assert len(pixels) == len(train) + len(held_out)
