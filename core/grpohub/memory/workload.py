"""How long an environment's episodes are, and how they fill the trainer's micro-batches."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from grpohub.api.env import Env
from grpohub.backends.local.learning import batches
from grpohub.backends.local.settings import TOKEN_BUDGET_ON_CPU, TOKEN_BUDGET_ON_GPU
from grpohub.config.run_config import EnvSpec
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.rollout.episode import Rollout
from grpohub.rollout.policies import ScriptedPolicy, SolvePolicy
from grpohub.rollout.tasks import TaskOrder
from grpohub.rollout.worker import RolloutEnv, run_tasks
from grpohub.types.episode import Episode
from grpohub.types.messages import MessageDict, to_dicts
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


@dataclass(frozen=True)
class Workload:
    """A step in which each episode takes all its turns, and each reply all its tokens."""

    prompt: int
    episode: int
    turns: int
    groups: int
    group_size: int

    @property
    def continuation(self) -> int:
        """The tokens of an episode that its group does not share."""
        return self.episode - self.prompt

    @property
    def episodes(self) -> int:
        return self.groups * self.group_size

    @property
    def group_tokens(self) -> int:
        return self.prompt + self.group_size * self.continuation


@dataclass(frozen=True)
class MicroBatch:
    """The largest micro-batch of a step."""

    tokens: int
    prompts: float
    """How many distinct prompts it has. The rest of its tokens are continuations."""
    on_tree: bool


def workload_of(settings: Settings, lengths: Lengths, context_length: int | None) -> Workload:
    turns = 1 if lengths.ends_at_once else settings.rollout.max_turns or 1
    sampled = turns * settings.sampling.max_tokens
    episode = lengths.prompt + sampled + (turns - 1) * lengths.observation
    episode = min(episode, settings.rollout.max_context or context_length or episode)
    episode = max(episode, 2)
    prompt = min(lengths.prompt, episode - 1)
    return Workload(
        prompt=prompt,
        episode=episode,
        turns=turns,
        groups=settings.batch.prompts,
        group_size=settings.batch.group_size,
    )


def token_budget(settings: Settings, on_cpu: bool) -> int:
    default = TOKEN_BUDGET_ON_CPU if on_cpu else TOKEN_BUDGET_ON_GPU
    return settings.learner.token_budget or default


def largest_micro_batch(
    workload: Workload, settings: Settings, has_tree: bool, on_cpu: bool
) -> MicroBatch:
    """An upper bound under the rules of `backends/local/learning/batches.py`."""
    budget = token_budget(settings, on_cpu)
    groups = math.ceil(workload.groups / settings.algorithm.minibatches)
    if not (has_tree and settings.learner.prefix_tree):
        all_tokens = groups * workload.group_size * workload.episode
        tokens = max(workload.episode, min(budget, all_tokens))
        return MicroBatch(tokens, tokens / workload.episode, on_tree=False)
    share = batches.PACKING_SHARE_ON_CPU if on_cpu else batches.PACKING_SHARE_ON_GPU
    is_oversized = workload.episode > budget
    limit = batches.OVERSIZE_ALLOWANCE * workload.episode if is_oversized else budget
    one_group = min(workload.group_tokens, limit)
    several_groups = min(groups * workload.group_tokens, share * budget)
    tokens = int(max(one_group, several_groups))
    return MicroBatch(tokens, max(1, tokens / workload.group_tokens), on_tree=True)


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
    messages = [{"role": "user", "content": longest}] if isinstance(longest, str) else longest
    of_task = _tokens(messages, count) + count(settings.chat.system or "")
    # An environment's `reset` may add to the task's prompt, or replace it.
    prompt = max(of_task, _tokens(to_dicts(first.messages), count))
    if first.tools:
        prompt += count(json.dumps(first.tools))
    # An observation is taken to be as long as a reply.
    observation = settings.sampling.max_tokens + TEMPLATE_TOKENS_PER_MESSAGE
    return Lengths(prompt + TEMPLATE_TOKENS_PER_PROMPT, observation)


def with_example(
    lengths: Lengths, example: Sequence[MessageDict], count: CountTokens | None
) -> Lengths:
    """The lengths for SFT, where a whole example counts as the prompt of a single turn."""
    tokens = _tokens(example, count or _count_by_bytes) + TEMPLATE_TOKENS_PER_PROMPT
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
    prompt = max(_tokens(episode.messages, count) for episode in started)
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
    for message in episode.messages:
        if message["role"] == "assistant":
            turns.append(0)
        elif turns:
            turns[-1] += _tokens([message], count)
    return [tokens for tokens in turns if tokens]


def _tokens(messages: Sequence[MessageDict], count: CountTokens) -> int:
    return sum(count(_all_text(message)) + TEMPLATE_TOKENS_PER_MESSAGE for message in messages)


def _all_text(message: MessageDict) -> str:
    calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
    return _text(message.get("reasoning_content")) + _text(message.get("content")) + calls


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def _count_by_bytes(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)
