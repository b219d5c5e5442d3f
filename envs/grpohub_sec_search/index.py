"""A corpus's search index: built once into a cache folder, and reopened from there."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import pydantic

import grpohub as gh
from grpohub_sec_search import chunk_store
from grpohub_sec_search.data import Corpus, Splits, log
from grpohub_sec_search.ranking import InMemory, OnDisk, Ranker

LARGEST_IN_MEMORY = 10_000


class _Manifest(pydantic.BaseModel):
    origin: str
    chunks: int
    splits: Splits


@dataclass(frozen=True)
class SearchIndex:
    """A corpus's chunks, ranker and queries. It is read-only, so all rollouts can share it."""

    chunks: chunk_store.ChunkStore
    ranker: Ranker
    splits: Splits
    origin: str


def open_index(
    identity: object, files: Sequence[Path], read: Callable[[], Corpus], ranker: str
) -> SearchIndex:
    """`identity` tells this corpus from others. A change to one of its `files` rebuilds it."""
    # This package's code is among the files, so a new version never reads an old cache.
    watched = [*files, *sorted(Path(__file__).parent.glob("*.py"))]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "grpohub", "sec-search")
    home = root / _digest(identity)
    try:
        stamps = [(str(p), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in watched]
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home.with_suffix(".lock")):
            folder = home / _digest(stamps)
            if not folder.exists():
                _build(folder, lambda partial: _store(read(), partial))
                for stale in set(home.iterdir()) - {folder}:
                    shutil.rmtree(stale, ignore_errors=True)
            return _open(folder, ranker)
    except OSError as error:
        raise gh.UsageError(f"cannot index the corpus: {error}") from error


def _open(folder: Path, choice: str) -> SearchIndex:
    manifest = _Manifest.model_validate_json((folder / "catalogue.json").read_bytes())
    ranker: Ranker
    if choice == "rank-bm25" or (choice == "auto" and manifest.chunks <= LARGEST_IN_MEMORY):
        ranker = InMemory(chunk_store.searchable(folder))
    else:
        if not (index := folder / "bm25s").exists():
            log.info("Indexing %d chunks, once, into %s", manifest.chunks, folder)
            _build(index, lambda partial: OnDisk.build(chunk_store.searchable(folder), partial))
        ranker = OnDisk(index)
    return SearchIndex(chunk_store.ChunkStore(folder), ranker, manifest.splits, manifest.origin)


def _store(corpus: Corpus, folder: Path) -> None:
    if not (ids := chunk_store.write(corpus.chunks, folder)):
        raise gh.UsageError(f"there is no text in {corpus.origin}.")
    manifest = _Manifest(origin=corpus.origin, chunks=len(ids), splits=corpus.queries(ids))
    (folder / "catalogue.json").write_text(manifest.model_dump_json(), encoding="utf-8")


def _build(folder: Path, fill: Callable[[Path], None]) -> None:
    """Fill a folder atomically: it appears only once it is complete."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (partial := Path(scratch, "partial")).mkdir()
        fill(partial)
        partial.rename(folder)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
