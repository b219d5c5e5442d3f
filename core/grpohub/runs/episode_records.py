"""An episode as its line in a run folder. `docs/runs.md` describes the fields."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from grpohub.runs.stored_images import ImageStore
from grpohub.secrets.redaction import redact_data
from grpohub.types.episode import Attachment, Episode, prompt_length

Row = Mapping[str, Any]
Groups = Sequence[tuple[str, Sequence[Episode]]]
"""The episodes of each task, with the label of their environment."""
Save = Callable[[Attachment], Mapping[str, str]]
"""Stores an attachment or a picture, and returns the reference to its file."""


def training_records(
    groups: Groups,
    advantages: Sequence[Sequence[Mapping[str, float | list[float]]]],
    versions: Sequence[Sequence[Sequence[Sequence[int]]]],
    save: Save,
) -> list[Row]:
    images = ImageStore(save)
    return [
        {
            **_record(env, group, episode, images, save),
            **_advantage_fields(episode, advantages[group][member]),
            **_version_fields(versions[group][member] if versions else []),
        }
        for group, (env, episodes) in enumerate(groups)
        for member, episode in enumerate(episodes)
    ]


def held_out_records(groups: Groups, save: Save) -> Iterator[Row]:
    images = ImageStore(save)
    for group, (env, episodes) in enumerate(groups):
        for episode in episodes:
            yield _record(env, group, episode, images, save)


def _record(env: str, group: int, episode: Episode, images: ImageStore, save: Save) -> Row:
    attachments = episode.attachments.items()
    record = {
        "env": env,
        "task_id": str(episode.task.id),
        "group": group,
        "messages": images.stored(episode.messages),
        "prompt_length": prompt_length(episode),
        "rewards": episode.rewards,
        "reward": episode.reward,
        **_agent_fields(episode, images),
        "stop": episode.stop,
        "cut_off": episode.cut_off,
        "turn_tokens": episode.turn_tokens,
        "metrics": episode.metrics,
        "error": episode.error,
        "attachments": {str(name): save(item) for name, item in attachments},
    }
    return dict(redact_data(record))


def _version_fields(replies: Sequence[Sequence[int]]) -> Row:
    """Each reply's first version, and if any reply has several, how many tokens each sampled."""
    counts = [[[v, len(list(run))] for v, run in groupby(versions)] for versions in replies]
    fields = {"versions": [versions[0] for versions in replies]}
    if any(len(of_reply) > 1 for of_reply in counts):
        return {**fields, "version_tokens": counts}
    return fields


def _advantage_fields(episode: Episode, by_role: Mapping[str, float | list[float]]) -> Row:
    """`advantage` goes with `messages`: it is the last role's, and the mean over its turns."""
    means = {
        role: statistics.fmean(value or [0.0]) if isinstance(value, list) else value
        for role, value in by_role.items()
    }
    last_role = episode.roles[-1] if episode.roles else ""
    fields: dict[str, Any] = {"advantage": means.get(last_role)}
    if isinstance(by_role.get(last_role), list):
        fields["turn_advantages"] = by_role[last_role]
    if any(by_role):
        fields["role_advantages"] = means
    return fields


def _agent_fields(episode: Episode, images: ImageStore) -> Row:
    if not episode.roles:
        return {}
    return {
        "reply": episode.reply,
        "conversations": list(map(images.stored, episode.conversations)),
        "roles": episode.roles,
        "role_rewards": episode.role_rewards,
    }
