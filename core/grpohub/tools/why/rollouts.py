"""A run's training episodes, reduced to what the policy did and what it was paid."""

import bisect
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from grpohub.config.parsing import read_file
from grpohub.errors import UsageError
from grpohub.runs.changes import read_changes, settings_before
from grpohub.runs.reading import episode_files, read_rows
from grpohub.secrets.redaction import redact_data, remember_secrets
from grpohub.types.content import text_of
from grpohub.types.messages import MessageDict

BOUNDARY = "\0"
"""Stands before and after each text, so that a phrase can be tied to a reply's start or end."""
ROLE_REWARD = "role_rewards"


class Player(NamedTuple):
    """An environment, or one role in it. Each is examined by itself."""

    env: str
    role: str = ""


class RewardKey(NamedTuple):
    label: str
    is_trained: bool
    """False in pure distillation, and while its weight is 0. A weight of 0 is not applied."""


@dataclass
class Rollout:
    """One player's part of an episode."""

    player: Player
    step: int
    group: int
    position: int
    """The episode's place in its step's file."""
    place: int
    """Its place in its group, from 0."""
    task_id: str
    prompt: str
    """The last message before the first reply."""
    texts: list[str]
    """All that the policy wrote: thinking, replies and tool calls."""
    thinking: list[str]
    tools: list[str]
    turn_tokens: list[int]
    stop: str
    cut_off: bool
    metrics: dict[str, float]
    reward: float | None
    rewards: dict[RewardKey, float]
    """Each reward times its weight. An unscored episode has none."""

    @cached_property
    def text(self) -> str:
        return BOUNDARY.join(["", *self.texts, ""])

    @cached_property
    def lowered(self) -> str:
        return self.text.lower()


class RunRollouts:
    """The steps that a run had written when this was made."""

    def __init__(self, run: Path) -> None:
        self._files = episode_files(run)
        self.steps = list(self._files)
        saved = read_file(run / "config.toml")
        changes = read_changes(run)
        self.env_count = max(len(saved.get("envs", ())), 1)
        self._change_steps = [change.step for change in changes]
        self._settings = [settings_before(saved, changes[n:]) for n in range(len(changes) + 1)]
        for settings in self._settings:
            # An older run may have saved a secret, and its episodes may quote it.
            remember_secrets("", settings)

    def of_step(self, step: int) -> Iterator[Rollout]:
        settings = self._settings[bisect.bisect_left(self._change_steps, step)]
        file = self._files[step]
        sizes = Counter[int]()
        for position, row in enumerate(read_rows(file, "group")):
            try:
                yield from _rollouts(row, step, position, sizes[row["group"]], settings)
            except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
                place = f"episode {position + 1}"
                raise UsageError(f"{file} is damaged at {place}: {error!r}.") from error
            sizes[row["group"]] += 1


def _rollouts(
    row: Mapping[str, Any], step: int, position: int, place: int, settings: Mapping[str, Any]
) -> Iterator[Rollout]:
    env = str(row.get("env"))
    metrics = row.get("metrics") or {}
    for role, (prompt, replies) in _turns_by_role(row).items():
        reward = _finite(row.get("reward"))
        rewards = {} if reward is None else _weighted_rewards(row, env, settings)
        if reward is not None and (role_rewards := row.get(ROLE_REWARD)):
            bonus = float(role_rewards.get(role, 0))
            rewards[RewardKey(ROLE_REWARD, True)] = bonus
            reward += bonus
        if _setting(settings, env, "teacher.reward_weight") == 0:
            rewards = {RewardKey(key.label, False): value for key, value in rewards.items()}
        calls = (call for reply in replies for call in reply.get("tool_calls") or ())
        yield Rollout(
            player=Player(env, role),
            step=step,
            group=row["group"],
            position=position,
            place=place,
            task_id=str(row.get("task_id")),
            prompt=text_of(prompt.get("content")),
            texts=redact_data([text for reply in replies for text in _written(reply)]),
            thinking=[text for reply in replies if (text := _thinking(reply))],
            tools=[str(call["function"]["name"]) for call in calls],
            # A line does not say which role each count belongs to.
            turn_tokens=[] if role else list(map(int, row.get("turn_tokens") or ())),
            stop=str(row.get("stop", "terminated")),
            cut_off=bool(row.get("cut_off")),
            metrics={name: value for name, value in metrics.items() if _is_number(value)},
            reward=reward,
            rewards=rewards,
        )


def _turns_by_role(row: Mapping[str, Any]) -> dict[str, tuple[MessageDict, list[MessageDict]]]:
    """For each role, the message that it first answered, and its replies."""
    if row.get("conversations"):
        by_role: dict[str, tuple[MessageDict, list[MessageDict]]] = {}
        for role, messages in zip(row["roles"], row["conversations"], strict=True):
            prompt, replies = _split(messages, 0)
            known = by_role.setdefault(role, (prompt, []))[1]
            # Branches repeat the replies of the prefix that they share.
            known += [reply for reply in replies if reply not in known]
        return by_role
    messages = row["messages"]
    if "prompt_length" in row:
        return {"": _split(messages, row["prompt_length"])}
    # An older line has only the number of replies to tell them from the prompt's examples.
    indices = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    own = indices[-len(row.get("turn_tokens") or indices) :]
    return {"": _split(messages, own[0] if own else 0)}


def _split(messages: Sequence[MessageDict], start: int) -> tuple[MessageDict, list[MessageDict]]:
    own = [n for n in range(start, len(messages)) if messages[n]["role"] == "assistant"]
    prompt = messages[own[0] - 1] if own and own[0] else {}
    return prompt, [messages[n] for n in own]


def _thinking(reply: MessageDict) -> str:
    return text_of(reply.get("reasoning_content"))


def _written(reply: MessageDict) -> Iterator[str]:
    calls = reply.get("tool_calls") or ()
    if thinking := _thinking(reply):
        yield thinking
    if (content := text_of(reply.get("content"))) or not calls:
        yield content
    for call in calls:
        arguments = call["function"].get("arguments", "")
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        yield f"{call['function']['name']}({arguments})"


def _weighted_rewards(
    row: Mapping[str, Any], env: str, settings: Mapping[str, Any]
) -> dict[RewardKey, float]:
    values = {}
    failed = []
    for label, value in (row.get("rewards") or {"reward": row["reward"]}).items():
        weight = _setting(settings, env, f"rewards.{label}.weight")
        weight = 1.0 if weight is None else weight
        if (number := _finite(value)) is not None:
            values[RewardKey(label, weight != 0)] = number * (weight or 1.0)
        elif weight:
            failed.append(RewardKey(label, True))
    # A scored episode's other rewards gave their score for a failure, which only the sum shows.
    rest = float(row["reward"]) - sum(value for key, value in values.items() if key.is_trained)
    return values | {key: rest / len(failed) for key in failed}


def _setting(settings: Mapping[str, Any], env: str, key: str) -> Any:
    return settings.get(f"envs.{env}.{key}", settings.get(key))


def _finite(reward: Any) -> float | None:
    return None if reward is None or not math.isfinite(float(reward)) else float(reward)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
