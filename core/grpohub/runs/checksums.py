"""Checksums of saved files, which show accidental damage."""

import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import pydantic
import safetensors
import xxhash


class Checksum(pydantic.BaseModel):
    size: int
    xxh3_128: str
    """A cryptographic hash would be slower than the disk, and a checkpoint can have 100 GB."""


def checksum_of(file: Path) -> Checksum:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxhash.xxh3_128)
        return Checksum(size=stream.tell(), xxh3_128=digest.hexdigest())


def checksums_of(folder: Path) -> dict[str, Checksum]:
    """Those of each file in the folder, by its path from there."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): checksum_of(file) for file in files}


def folder_damage(folder: Path, expected: Mapping[str, Checksum | None]) -> str | None:
    """A sentence about the first of these files that is damaged."""
    for name, checksum in expected.items():
        if reason := _file_damage(folder / name, checksum):
            return f"{folder / name} is missing or damaged: {reason}."
    return None


def _file_damage(file: Path, expected: Checksum | None) -> str | None:
    """What is wrong with the file, if anything. Without a checksum, only its structure is read."""
    try:
        status = file.stat()
        if expected is None:
            _read_structure(file)
        elif status.st_size != expected.size:
            return f"it has {status.st_size:,} bytes, and was saved with {expected.size:,}"
        elif _cached_checksum(file.resolve(), status.st_ino, status.st_ctime_ns) != expected:
            return "its checksum is not the one that it was saved with"
    except FileNotFoundError:
        return "there is no such file"
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=256)
def _cached_checksum(file: Path, inode: int, changed_at: int) -> Checksum:
    """A resume checks the weights when it picks a checkpoint, and again when it loads them."""
    return checksum_of(file)


def _read_structure(file: Path) -> None:
    if file.suffix == ".json":
        json.loads(file.read_bytes())
    elif file.suffix == ".safetensors":
        # Opening it compares the file's length with what its header lists.
        with safetensors.safe_open(file, "numpy"):
            pass
