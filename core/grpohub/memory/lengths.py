"""Counting the tokens of an environment's prompts and observations."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from grpohub.api.env import Env
from grpohub.config.run_config import EnvSpec
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.memory.token_counter import TokenCounter
from grpohub.rollout.episode import Rollout
from grpohub.rollout.policies import ScriptedPolicy, SolvePolicy
from grpohub.rollout.tasks import TaskOrder
from grpohub.rollout.worker import RolloutEnv, run_tasks
from grpohub.types.content import source_of
from grpohub.types.episode import Episode
from grpohub.types.image_parts import image_parts
from grpohub.types.images import Image
from grpohub.types.messages import Message, MessageDict
from grpohub.types.text_limits import text_bytes
from grpohub.types.trajectory import SeededTask

SAMPLED_TASKS = 32
SOLVED_TASKS = 2
TEMPLATE_TOKENS_PER_MESSAGE = 5
TEMPLATE_TOKENS_PER_PROMPT = 24
"""Allows for a template's default system message and its generation prompt."""


@dataclass(frozen=True)
class ImageLengths:
    """The pictures among the tokens that `Lengths` counts."""

    prompt: int
    observation: int
    pixel_shape: tuple[int, ...]
    """The shape of the tower's input for the largest picture, or () if it is not known."""


@dataclass(frozen=True)
class Lengths:
    """The tokens that the environment itself puts into an episode."""

    prompt: int
    observation: int
    ends_at_once: bool = False
    """Whether it sets no limit on turns, and its episodes were seen to end with the first reply."""
    images: ImageLengths | None = None


def guess_lengths(
    settings: Settings, order: TaskOrder, first: Rollout, count: TokenCounter
) -> Lengths:
    """The lengths that are known without running an episode. `first` has only been reset."""
    prompts = [seeded.task.prompt for seeded in _first_tasks(order)]
    longest = max(prompts, key=text_bytes)
    dicts = [{"role": "user", "content": longest}] if isinstance(longest, str) else longest
    of_task = _text_tokens(map(Message.from_dict, dicts), count)
    of_task += count.text(settings.chat.system or "")
    # An environment's `reset` may add to the task's prompt, or replace it.
    prompt = max(of_task, _text_tokens(first.messages, count))
    if first.tools:
        prompt += count.text(json.dumps(first.tools))
    shown = _images(first.messages)
    # Processing all 32 tasks' pictures would hold up the run's start.
    most = max(map(_images_of_task, prompts), key=lambda images: sum(map(_pixels, images)))
    # An observation is taken to be as long as a reply, with as many pictures as the first.
    in_observation = count.images(shown)
    in_prompt = max(in_observation, count.images(most))
    return Lengths(
        prompt=prompt + in_prompt + TEMPLATE_TOKENS_PER_PROMPT,
        observation=settings.sampling.max_tokens + in_observation + TEMPLATE_TOKENS_PER_MESSAGE,
        images=_image_lengths(in_prompt, in_observation, [*shown, *most], count),
    )


def with_example(lengths: Lengths, example: Sequence[MessageDict], count: TokenCounter) -> Lengths:
    """The lengths for SFT, where a whole example counts as the prompt of a single turn."""
    messages = list(map(Message.from_dict, example))
    tokens = _tokens(messages, count) + TEMPLATE_TOKENS_PER_PROMPT
    shown = _images(messages)
    images = _image_lengths(count.images(shown), 0, shown, count) or lengths.images
    return Lengths(max(lengths.prompt, tokens), observation=0, ends_at_once=True, images=images)


def measure_lengths(
    spec: EnvSpec, env: RolloutEnv, order: TaskOrder, first: Rollout, count: TokenCounter
) -> Lengths:
    """The longest prompt of the first tasks, and the mean observation of a few episodes."""
    tasks = _first_tasks(order)
    started = [group.episodes[0] for group in run_tasks(env, ScriptedPolicy([]), tasks)]
    if all(episode.error for episode in started):
        raise UsageError(f"no episode of {spec.label} starts: {started[0].error}")
    prompts = [list(map(Message.from_dict, episode.messages)) for episode in started]
    prompt = max(_tokens(messages, count) for messages in prompts)
    if first.tools:
        prompt += count.text(json.dumps(first.tools))
    episodes = _trial_episodes(env, tasks[:SOLVED_TASKS]) if env.config.max_turns > 1 else []
    observations = [messages for episode in episodes for messages in _observations(episode)]
    # An environment with tools also ends at once on a reply that calls none.
    has_default_limit = env.config.max_turns == Env.max_turns and not first.tools
    all_terminated = all(episode.stop == "terminated" for episode in episodes)
    # An observation that could not be seen is taken to be as long as a reply.
    sizes = [_tokens(messages, count) for messages in observations]
    observation = statistics.mean(sizes or [spec.settings.sampling.max_tokens])
    in_prompt = max(count.images(_images(messages)) for messages in prompts)
    in_observation = statistics.mean([count.images(_images(each)) for each in observations] or [0])
    shown = [image for messages in (*prompts, *observations) for image in _images(messages)]
    return Lengths(
        prompt=prompt + TEMPLATE_TOKENS_PER_PROMPT,
        observation=math.ceil(observation) + TEMPLATE_TOKENS_PER_MESSAGE,
        ends_at_once=has_default_limit and all_terminated and not observations,
        images=_image_lengths(in_prompt, math.ceil(in_observation), shown, count),
    )


def _first_tasks(order: TaskOrder) -> list[SeededTask]:
    return [order.task(number) for number in range(min(SAMPLED_TASKS, len(order)))]


def _trial_episodes(env: RolloutEnv, tasks: Sequence[SeededTask]) -> list[Episode]:
    """Episodes of the environment's `solve`, or else one with placeholder replies."""
    try:
        groups = run_tasks(env, SolvePolicy(), tasks)
    except UsageError:
        groups = run_tasks(env, ScriptedPolicy(["OK", "OK"]), tasks[:1])
    return [group.episodes[0] for group in groups]


def _observations(episode: Episode) -> list[list[Message]]:
    """The messages that follow each reply, if any do."""
    turns: list[list[Message]] = []
    for message in map(Message.from_dict, episode.messages):
        if message.role == "assistant":
            turns.append([])
        elif turns:
            turns[-1].append(message)
    return [messages for messages in turns if messages]


def _tokens(messages: Sequence[Message], count: TokenCounter) -> int:
    return _text_tokens(messages, count) + count.images(_images(messages))


def _text_tokens(messages: Iterable[Message], count: TokenCounter) -> int:
    return sum(count.text(_all_text(message)) + TEMPLATE_TOKENS_PER_MESSAGE for message in messages)


def _images(messages: Iterable[Message]) -> list[Image]:
    return [image for message in messages for image in message.images]


def _images_of_task(prompt: object) -> list[Image]:
    """A prompt need not be valid, since an environment may never show it as it is."""
    images = []
    for part in image_parts(prompt):
        with suppress(ValueError):
            images.append(Image.of(source_of(part)))
    return images


def _pixels(image: Image) -> int:
    return image.width * image.height


def _image_lengths(
    prompt: int, observation: int, shown: Sequence[Image], count: TokenCounter
) -> ImageLengths | None:
    if not shown:
        return None
    largest = max(shown, key=lambda image: count.images([image]))
    return ImageLengths(prompt, observation, count.pixel_shape(largest))


def _all_text(message: Message) -> str:
    calls = [call.to_dict() for call in message.tool_calls]
    return message.thinking + message.text + (json.dumps(calls) if calls else "")
