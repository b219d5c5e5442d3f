"""Writing a run folder. `docs/runs.md` describes its format."""

import hashlib
import itertools
import json
import math
import mimetypes
import os
import platform
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import filelock

from grpohub.errors import UsageError
from grpohub.runs import branches, checkpoints, disk
from grpohub.runs.changes import CHANGES, Change
from grpohub.runs.episode_records import Groups, Row, held_out_records, training_records
from grpohub.runs.inputs import StartInputs
from grpohub.runs.reading import (
    DIFFICULTY,
    EARLY_STOP,
    EVAL,
    FORMAT,
    OPPONENT,
    EarlyStop,
    episode_files,
    read_metrics,
)
from grpohub.secrets.redaction import redact_data
from grpohub.types.episode import Attachment

NO_CHECKPOINT_YET = ".no-checkpoint-yet"
"""Tells a run that never saved from one whose checkpoints were removed. It is written at the
start, because a disk that is too full for a checkpoint may have no room for it later."""
_FOLDERS = ("episodes", "attachments", "checkpoints")
_HELD_OUT = (EVAL, OPPONENT)
_CONTENTS = ("config.toml", "metrics.jsonl", CHANGES, DIFFICULTY, EARLY_STOP, *_FOLDERS)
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
        raise UsageError(f"{path} already holds a run; add --resume, or choose another --out.")
    taken = [name for name in _CONTENTS if (path / name).exists()]
    # Many projects have folders of these names, which a run can share.
    taken += [name for name in _HELD_OUT if (path / name).is_file() or episode_files(path, name)]
    if taken:
        raise UsageError(
            f"{path} already holds {taken[0]}, which a run writes; choose another --out."
        )


@contextmanager
def locked(path: Path) -> Iterator["RunFolder"]:
    """The folder, for this process alone. The system frees the lock however the process ends."""
    lock = filelock.FileLock(path / ".lock", timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        lock_file = (path / ".lock").stat()
    except filelock.Timeout:
        raise UsageError(f"another run is writing {path}; stop it, or wait for it.") from None
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error}; choose another --out.") from error
    try:
        yield RunFolder(path, lock_file)
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path, lock_file: os.stat_result | None = None) -> None:
        """`lock_file` identifies the folder: no other file gets its inode while it is held open."""
        self.path = path
        self._lock_file = lock_file
        self._has_started = (path / "run.json").exists()
        self.episodes: list[Row] = []
        """The episode records of the last step that had any."""

    def check_owned(self) -> None:
        """Raise if the folder was deleted or moved, since another run may have taken its name."""
        if self._lock_file is None:
            return
        with disk.writing(self.path):
            try:
                is_same = os.path.samestat(self._lock_file, (self.path / ".lock").stat())
            except (FileNotFoundError, NotADirectoryError):
                is_same = False
            is_emptied = self._has_started and not (self.path / "run.json").exists()
        if is_emptied or not is_same:
            raise disk.FolderLost(
                f"{self.path} was deleted, moved or replaced while this run was writing it. The "
                "run has stopped without saving, so that its files cannot mix with another's."
            )

    def start(self, hardware: Row, facts: Row) -> None:
        check_free(self.path)
        about = {
            "format": FORMAT,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"python": platform.python_version()}
            | {name: metadata.version(name) for name in _PACKAGES},
            "hardware": {"platform": platform.platform(), **hardware},
            **facts,
        }
        self._write(NO_CHECKPOINT_YET, "")
        self._write("run.json", json.dumps(about, indent=2, default=str) + "\n")
        self._has_started = True

    def set_inputs(self, inputs: StartInputs) -> None:
        """A run that starts over may have other inputs than at its first start."""
        self._update_about(inputs.model_dump())

    def set_last_branch(self, step: int, place: Path) -> None:
        """Record that the run went back. This also makes it a new run for trackers such as W&B."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._update_about({"went_back": {"to_step": step, "folder": place.name, "time": time}})

    def _update_about(self, facts: Row) -> None:
        about = json.loads((self.path / "run.json").read_text(encoding="utf-8-sig"))
        self._write("run.json", json.dumps(about | facts, indent=2) + "\n")

    def set_config(self, config: str) -> None:
        self._write("config.toml", config)

    def set_changes(self, changes: Sequence[Change]) -> None:
        if changes or (self.path / CHANGES).exists():
            self._write(CHANGES, "".join(change.model_dump_json() + "\n" for change in changes))

    def set_early_stop(self, step: int, cause: str) -> None:
        self._write(EARLY_STOP, EarlyStop(step=step, cause=cause).model_dump_json() + "\n")

    def save_checkpoint(
        self, state: checkpoints.State, write_tensors: Callable[[Path], None]
    ) -> None:
        with self._writing():
            # A checkpoint must never outlive its steps' lines.
            disk.sync(self.path / "metrics.jsonl")
            checkpoints.save(self.path, state, write_tensors, self.check_owned)
            (self.path / NO_CHECKPOINT_YET).unlink(missing_ok=True)

    def prune_checkpoints(self, kept: Collection[Path]) -> None:
        self.check_owned()
        checkpoints.prune(self.path, kept)

    def set_aside(self, kind: str, step: int) -> Path:
        """Keep the run as it is in a new folder, and then remove the checkpoints after `step`.

        `rewind` drops the rest of those steps.
        """
        with self._writing():
            place = branches.copy_run(self.path, kind, step)
        if not step:
            self._write(NO_CHECKPOINT_YET, "")
        found = checkpoints.every(self.path)
        self.prune_checkpoints([path for path in found if checkpoints.step_of(path) <= step])
        return place

    def rewind(self, next_line: int, learned: int) -> None:
        """Drop what a stopped run wrote past its checkpoint, and what it left half written."""
        rows = [row for row in read_metrics(self.path) if row["step"] < next_line]
        self._write("metrics.jsonl", _lines(rows))
        with self._writing():
            (self.path / EARLY_STOP).unlink(missing_ok=True)
            for file in self._episode_files_past(next_line, learned):
                file.unlink()
            if learned:
                (self.path / NO_CHECKPOINT_YET).unlink(missing_ok=True)
            branches.remove_drafts(self.path)
            for place in (*_FOLDERS, *_HELD_OUT, "checkpoints/*"):
                for path in list(self.path.glob(f"{place}/{disk.PARTIAL}")):
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()

    def _episode_files_past(self, next_line: int, learned: int) -> list[Path]:
        training = [file for step, file in episode_files(self.path).items() if step > learned]
        held_out = (item for name in _HELD_OUT for item in episode_files(self.path, name).items())
        return training + [file for step, file in held_out if step >= next_line]

    def add_metrics(self, metrics: Mapping[str, float | None]) -> None:
        # JSON has no NaN or infinity.
        row = {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
        path = self.path / "metrics.jsonl"
        with self._writing(), path.open("a", encoding="utf-8") as file:
            file.write(_lines([row]))

    def add_episodes(
        self,
        step: int,
        groups: Groups,
        advantages: Sequence[Sequence[Mapping[str, float | list[float]]]],
        versions: Sequence[Sequence[Sequence[Sequence[int]]]] = (),
    ) -> None:
        """Write a step's training episodes. Advantages are by role, and versions by token."""
        self.episodes = training_records(groups, advantages, versions, self._save_attachment)
        self._write(f"episodes/step-{step:06d}.jsonl", _lines(self.episodes), durable=False)

    def add_evaluation(self, step: int, groups: Groups) -> None:
        self.write_held_out(f"{EVAL}/step-{step:06d}.jsonl", groups)

    def write_held_out(self, name: str, groups: Groups) -> None:
        """Write the episodes of an evaluation, which have no advantages, to this file."""
        self._write(name, _lines(held_out_records(groups, self._save_attachment)), durable=False)

    def add_opponent(self, step: int, groups: Groups, further_fields: Sequence[Row]) -> None:
        """Write the episodes that win rates are measured against, each with its further fields."""
        records = zip(held_out_records(groups, self._save_attachment), further_fields, strict=True)
        rows = ({**record, **redact_data(further)} for record, further in records)
        self._write(f"{OPPONENT}/step-{step:06d}.jsonl", _lines(rows))

    def set_difficulty(self, rows: Iterable[Row]) -> None:
        self._write(DIFFICULTY, _lines(rows))

    def _save_attachment(self, attachment: Attachment) -> dict[str, str]:
        """Store an attachment or a picture under its content hash, so that it is stored once."""
        data = attachment.data
        if attachment.media_type.startswith("text/") or attachment.media_type.endswith("json"):
            text = redact_data(data.decode(errors="surrogateescape"))
            data = text.encode(errors="surrogateescape")
        suffix = mimetypes.guess_extension(attachment.media_type) or ".bin"
        name = f"attachments/{hashlib.sha256(data).hexdigest()[:24]}{suffix}"
        if not (self.path / name).exists():
            self._write(name, data, durable=False)
        return {"path": name, "media_type": attachment.media_type}

    def _write(self, name: str, data: bytes | str, durable: bool = True) -> None:
        with self._writing():
            (self.path / name).parent.mkdir(exist_ok=True)
            disk.write_whole(self.path / name, data, durable)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.check_owned()
        with disk.writing(self.path):
            yield


def _lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)
