"""Counting the tokens of an environment's prompts and observations."""

import json
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import transformers

from grpohub.api.env import Env
from grpohub.config.run_config import EnvSpec
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.rollout.episode import Rollout
from grpohub.rollout.policies import ScriptedPolicy, SolvePolicy
from grpohub.rollout.tasks import TaskOrder
from grpohub.rollout.worker import RolloutEnv, run_tasks
from grpohub.types.episode import Episode
from grpohub.types.messages import Message, MessageDict
from grpohub.types.model_source import Source
from grpohub.types.text_limits import text_bytes
from grpohub.types.trajectory import SeededTask

SAMPLED_TASKS = 32
SOLVED_TASKS = 2
BYTES_PER_TOKEN = 3.5
"""The length of a token in a model's folder that has no tokenizer."""
TEMPLATE_TOKENS_PER_MESSAGE = 5
TEMPLATE_TOKENS_PER_PROMPT = 24
"""Allows for a template's default system message and its generation prompt."""

CountTokens = Callable[[str], int]


@dataclass(frozen=True)
class Lengths:
    """The tokens that the environment itself puts into an episode."""

    prompt: int
    observation: int
    ends_at_once: bool = False
    """Whether it sets no limit on turns, and its episodes were seen to end with the first reply."""


def token_counter(source: Source) -> CountTokens | None:
    """Counts with the model's tokenizer. None if there is no tokenizer."""
    if source.factory is not None:
        return None
    has_tokenizer = source.adapter and (source.adapter / "tokenizer_config.json").exists()
    location = str(source.adapter) if has_tokenizer else source.base
    if Path(location).is_dir() and not any(Path(location).glob("t[oe]k*.json")):
        return None
    # A missing or unreadable tokenizer fails in many ways, and a plan can do without one.
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception:
        return None

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    # Without its vocabulary file, a tokenizer loads but drops all text.
    return count if count("hello") else None


def guess_lengths(
    settings: Settings, order: TaskOrder, first: Rollout, count: CountTokens | None
) -> Lengths:
    """The lengths that are known without running an episode. `first` has only been reset."""
    count = count or _count_by_bytes
    prompts = (seeded.task.prompt for seeded in _first_tasks(order))
    longest = max(prompts, key=text_bytes)
    dicts = [{"role": "user", "content": longest}] if isinstance(longest, str) else longest
    of_task = _tokens(map(Message.from_dict, dicts), count) + count(settings.chat.system or "")
    # An environment's `reset` may add to the task's prompt, or replace it.
    prompt = max(of_task, _tokens(first.messages, count))
    if first.tools:
        prompt += count(json.dumps(first.tools))
    # An observation is taken to be as long as a reply.
    observation = settings.sampling.max_tokens + TEMPLATE_TOKENS_PER_MESSAGE
    return Lengths(prompt + TEMPLATE_TOKENS_PER_PROMPT, observation)


def with_example(
    lengths: Lengths, example: Sequence[MessageDict], count: CountTokens | None
) -> Lengths:
    """The lengths for SFT, where a whole example counts as the prompt of a single turn."""
    messages = map(Message.from_dict, example)
    tokens = _tokens(messages, count or _count_by_bytes) + TEMPLATE_TOKENS_PER_PROMPT
    return Lengths(max(lengths.prompt, tokens), observation=0, ends_at_once=True)


def measure_lengths(
    spec: EnvSpec, env: RolloutEnv, order: TaskOrder, count: CountTokens | None
) -> Lengths:
    """The longest prompt of the first tasks, and the mean observation of a few episodes."""
    count = count or _count_by_bytes
    tasks = _first_tasks(order)
    started = [group.episodes[0] for group in run_tasks(env, ScriptedPolicy([]), tasks)]
    if all(episode.error for episode in started):
        raise UsageError(f"no episode of {spec.label} starts: {started[0].error}")
    prompt = max(_tokens(map(Message.from_dict, each.messages), count) for each in started)
    if schemas := getattr(spec.env, "tool_schemas", None):
        prompt += count(json.dumps(schemas))
    episodes = _trial_episodes(env, tasks[:SOLVED_TASKS]) if env.config.max_turns > 1 else []
    observations = [tokens for episode in episodes for tokens in _observations(episode, count)]
    # An environment with tools also ends at once on a reply that calls none.
    has_default_limit = env.config.max_turns == Env.max_turns and not schemas
    all_terminated = all(episode.stop == "terminated" for episode in episodes)
    # An observation that could not be seen is taken to be as long as a reply.
    observation = statistics.mean(observations or [spec.settings.sampling.max_tokens])
    return Lengths(
        prompt=prompt + TEMPLATE_TOKENS_PER_PROMPT,
        observation=math.ceil(observation) + TEMPLATE_TOKENS_PER_MESSAGE,
        ends_at_once=has_default_limit and all_terminated and not observations,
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


def _observations(episode: Episode, count: CountTokens) -> list[int]:
    """The tokens of the messages that follow each reply, if any do."""
    turns: list[int] = []
    for message in map(Message.from_dict, episode.messages):
        if message.role == "assistant":
            turns.append(0)
        elif turns:
            turns[-1] += _tokens([message], count)
    return [tokens for tokens in turns if tokens]


def _tokens(messages: Iterable[Message], count: CountTokens) -> int:
    return sum(count(_all_text(message)) + TEMPLATE_TOKENS_PER_MESSAGE for message in messages)


def _all_text(message: Message) -> str:
    calls = [call.to_dict() for call in message.tool_calls]
    return message.thinking + message.text + (json.dumps(calls) if calls else "")


def _count_by_bytes(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)
