"""Reading held-out episodes back from a run folder, as rewards saw them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpohub.runs.reading import stored_file
from grpohub.types.content import text_of
from grpohub.types.episode import Attachment, Episode, assistant_indices
from grpohub.types.image_parts import map_image_parts
from grpohub.types.messages import MessageDict
from grpohub.types.task import Task
from grpohub.types.trajectory import Owner, Trajectory

_IN_EVERY_LINE = ("rewards", "reward", "stop", "cut_off", "turn_tokens", "metrics", "error")
_OF_AGENTS = ("roles", "role_rewards")
_FURTHER = (
    *("reply", "reasoning", "raw_reply", "step_rewards", "step_weight"),
    *("completion_ids", "token_limit", "turn_limit"),
)


def further_fields(trajectory: Trajectory) -> dict[str, Any]:
    """What a reward may read of an episode, and its line in `eval/` leaves out."""
    episode = trajectory.episode
    return {
        **{name: getattr(episode, name) for name in _FURTHER},
        "info": {str(key): _as_json(value) for key, value in dict(episode.info).items()},
        "failure": trajectory.failure and trajectory.failure.name,
    }


def read_trajectory(run: Path, line: Mapping[str, Any], task: Task) -> Trajectory:
    """The episode of a line, which may lack the further fields. It has no tokens to train on.

    Raises `OSError`, `LookupError`, `TypeError` or `ValueError` if a file or the line is damaged.
    """

    def read(reference: Mapping[str, str]) -> bytes:
        if (file := stored_file(run, reference["path"])) is None:
            raise ValueError(f"there is no attachment {reference['path']!r}")
        return file.read_bytes()

    def with_images(messages: list[MessageDict]) -> list[MessageDict]:
        return map_image_parts(lambda part: {"type": "image", "image": read(part)}, messages)

    fields = _last_reply(line["messages"])
    fields |= {name: line[name] for name in _IN_EVERY_LINE}
    fields |= {name: line[name] for name in (*_OF_AGENTS, *_FURTHER, "info") if name in line}
    episode = Episode(
        task=task,
        messages=with_images(line["messages"]),
        conversations=list(map(with_images, line.get("conversations", ()))),
        attachments={
            name: Attachment(read(reference), reference["media_type"])
            for name, reference in dict(line["attachments"]).items()
        },
        **fields,
    )
    return Trajectory(episode, failure=_failure(line))


def _last_reply(messages: list[MessageDict]) -> dict[str, Any]:
    for index in assistant_indices(messages)[-1:]:
        text = text_of(messages[index].get("content"))
        reasoning = messages[index].get("reasoning_content", "")
        return {"reply": text, "raw_reply": text, "reasoning": reasoning}
    return {}


def _failure(line: Mapping[str, Any]) -> Owner | None:
    if "failure" in line:
        return line["failure"] and Owner[line["failure"]]
    # Only a forfeit has both an error and a score.
    return Owner.REPLY if line["error"] and line["reward"] is not None else None


def _as_json(value: Any) -> Any:
    """The value as JSON holds it, or else the name of its type."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda item: item.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError):
        return f"<{type(value).__name__}>"
