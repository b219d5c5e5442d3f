"""Reading `sft.data` with the readers of the `dataset` environment."""

from pathlib import Path
from typing import Any

from grpohub.errors import UsageError
from grpohub.registry.parts import make
from grpohub.registry.registry import registry
from grpohub.rollout.conversations import Conversations, as_json


def pinned_commits(path: Path, commits: dict[str, str] | None) -> dict[str, str] | None:
    """`commits`, with the newest commit of this hub dataset if they lack one."""
    pinned: dict[str, str] | None = _dataset(path, commits=commits).config.commits
    return pinned


def read_conversations(
    path: Path, version: int = 3, commits: dict[str, str] | None = None
) -> Conversations:
    """The conversations of a file, a glob, a folder or a hub dataset."""
    dataset = _dataset(path, version=version, commits=commits)
    try:
        return Conversations(str(path), dataset.conversations(as_json))
    except UsageError as error:
        if "env." not in str(error):
            raise
        raise UsageError(
            f"{error} The options under `env` do not apply to sft.data. To use them, learn the "
            "rows' answers with: grpohub sft dataset --set env.path=FILE"
        ) from None


def _dataset(path: Path, **options: Any) -> Any:
    return make(registry().bundled_name("envs", "dataset"), path=str(path), **options)
