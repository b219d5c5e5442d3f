"""Writing a run folder. `docs/runs.md` describes its format."""

import hashlib
import itertools
import json
import math
import mimetypes
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from grpohub.api.errors import RunError, UsageError
from grpohub.api.values import Attachment, Episode

FORMAT = 1
DIFFICULTY = "difficulty.jsonl"
_CONTENTS = (
    "run.json",
    "config.toml",
    "metrics.jsonl",
    DIFFICULTY,
    "episodes",
    "attachments",
    "checkpoints",
)
_PACKAGES = ("grpohub", "torch", "transformers", "peft", "gymnasium", "numpy")


def fresh_path(label: str) -> Path:
    """runs/LABEL-1, or the next number that is free."""
    stem = "".join(c if c.isalnum() or c in "-_" else "-" for c in label)
    paths = (Path("runs", f"{stem}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def check_free(path: Path) -> None:
    """Refuse a place where a new run would overwrite something, or cannot be written."""
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is a file, so no run fits in {path}; choose another --out.")
    if (path / "run.json").exists():
        saved = any(path.glob("checkpoints/step-*"))
        advice = f" To go on from its weights, add --model {path}." * saved
        raise UsageError(f"{path} already holds a run; choose another --out.{advice}")
    if taken := [name for name in _CONTENTS if (path / name).exists()]:
        raise UsageError(
            f"{path} already holds {taken[0]}, which a run writes; choose another --out."
        )


class RunFolder:
    """A new run's folder. Creating it claims it."""

    def __init__(
        self, path: Path, config: str, hardware: Mapping[str, Any], facts: Mapping[str, Any]
    ) -> None:
        self.path = path
        check_free(path)
        about = {
            "format": FORMAT,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"python": platform.python_version()}
            | {name: metadata.version(name) for name in _PACKAGES},
            "hardware": {"platform": platform.platform(), **hardware},
            **facts,
        }
        try:
            path.mkdir(parents=True, exist_ok=True)
            with (path / "run.json").open("x", encoding="utf-8") as file:
                file.write(json.dumps(about, indent=2, default=str) + "\n")
            (path / "config.toml").write_text(config, encoding="utf-8")
            (path / "episodes").mkdir()
        except OSError as error:
            raise UsageError(
                f"cannot start a run in {path}: {error}; choose another --out."
            ) from error

    def add_metrics(self, metrics: Mapping[str, float | None]) -> None:
        # JSON has no NaN or infinity.
        row = {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
        with writing(self.path), (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def add_episodes(
        self,
        step: int,
        groups: Sequence[tuple[str, Sequence[Episode]]],
        advantages: Sequence[Sequence[float | None]],
    ) -> None:
        """Each group comes with its environment's label."""
        rows = (
            {
                "env": env,
                "task_id": str(episode.task.id),
                "group": group,
                "messages": episode.messages,
                "rewards": episode.rewards,
                "reward": episode.reward,
                "advantage": advantage,
                "stop": episode.stop,
                "cut_off": episode.cut_off,
                "turn_tokens": episode.turn_tokens,
                "metrics": episode.metrics,
                "error": episode.error,
                "attachments": {k: self._keep(v) for k, v in episode.attachments.items()},
            }
            for group, (env, episodes) in enumerate(groups)
            for episode, advantage in zip(episodes, advantages[group], strict=True)
        )
        with writing(self.path):
            text = "".join(json.dumps(row, default=str) + "\n" for row in rows)
            (self.path / "episodes" / f"step-{step:06d}.jsonl").write_text(text, encoding="utf-8")

    def add_difficulty(self, rows: Sequence[Mapping[str, Any]]) -> None:
        with writing(self.path), (self.path / DIFFICULTY).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def _keep(self, attachment: Attachment) -> dict[str, str]:
        """Named by content, so that a picture that recurs is stored once."""
        suffix = mimetypes.guess_extension(attachment.media_type) or ".bin"
        name = f"attachments/{hashlib.sha256(attachment.data).hexdigest()[:24]}{suffix}"
        if not (file := self.path / name).exists():
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(attachment.data)
        return {"path": name, "media_type": attachment.media_type}


@contextmanager
def writing(run: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write to {run}: {error}") from error
