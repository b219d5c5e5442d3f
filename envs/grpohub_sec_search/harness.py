"""The SEC part of the Harness-1 training data (pat-jj/harness-1-train-data on the model hub)."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl
import pydantic

import grpohub as gh
from grpohub_sec_search.data import Chunk, Corpus, Query, Splits, disjoint_splits, log

NAME = "harness-1"
REPOSITORY = "pat-jj/harness-1-train-data"
QUERIES = "data/train-*.parquet"
SHARDS = "corpora/sec/train/train-*.parquet"
TRAIN_QUERIES = 1024
EVAL_QUERIES = 64
NEIGHBOURS = 4
DISTRACTORS = 60_000


class _Fact(pydantic.BaseModel):
    chunk_ids: list[str]


class _Metadata(pydantic.BaseModel):
    ticker: Any = None
    form_type: Any = None
    filing_date: Any = None


def download() -> Path:
    import huggingface_hub

    try:
        patterns = [QUERIES, SHARDS]
        return Path(
            huggingface_hub.snapshot_download(
                REPOSITORY, repo_type="dataset", allow_patterns=patterns
            )
        )
    except Exception as error:
        raise gh.UsageError(
            f"cannot download the dataset {REPOSITORY}: {str(error).partition(chr(10))[0]}\n"
            "If you have its files, give their folder as env.corpus."
        ) from error


def files(folder: Path) -> list[Path]:
    return sorted([*folder.glob(QUERIES), *folder.glob(SHARDS)])


def read(folder: Path, subset: str) -> Corpus:
    """`sec_1024` keeps the gold chunks, their neighbours and a sample of the others."""
    shards = sorted(folder.glob(SHARDS))
    ids = [name for path in shards for name in _table(path, ["chunk_id"])["chunk_id"]]
    splits = _split(_queries(folder, set(ids)), TRAIN_QUERIES if subset == "sec_1024" else None)
    wanted = set(ids)
    if subset == "sec_1024":
        gold = set().union(*(query.gold for queries in splits.values() for query in queries))
        near = {name for chunk in gold for name in _neighbours(chunk)}
        others = [name for name in ids if name not in near]
        wanted = near | set(random.Random(0).sample(others, min(DISTRACTORS, len(others))))
    return Corpus(_chunks(shards, wanted), lambda _: splits, f"{REPOSITORY}, subset {subset}")


def _table(path: Path, columns: list[str]) -> pl.DataFrame:
    try:
        return pl.read_parquet(path, columns=columns, glob=False)
    except (pl.exceptions.PolarsError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise gh.UsageError(
            f"{path} is not a Harness-1 file with {', '.join(columns)}: {reason}"
        ) from error


def _queries(folder: Path, ids: set[str]) -> list[Query]:
    queries = []
    lost = 0
    columns = ["stage", "dataset_name", "query_id", "query", "document_ids_json"]
    facts_of = pydantic.TypeAdapter(list[_Fact])
    for path in sorted(folder.glob(QUERIES)):
        for row, (stage, source, name, text, listed) in enumerate(
            _table(path, columns).select(columns).rows(), 1
        ):
            if (stage, source) != ("rl", "sec"):
                continue
            try:
                facts = [
                    [c for c in fact.chunk_ids if c in ids]
                    for fact in facts_of.validate_json(listed)
                ]
            except pydantic.ValidationError:
                raise gh.UsageError(
                    f"{path}, row {row}: document_ids_json is no list of facts."
                ) from None
            if facts and all(facts):
                queries.append(Query(str(name), text, facts))
            else:
                lost += 1
    if lost:
        log.warning(
            "%d queries are left out, as the corpus has no chunk for one of their facts.", lost
        )
    return queries


def _split(queries: Sequence[Query], most: int | None) -> Splits:
    """Evaluation takes one query each from some families, and training none from those."""

    def family(query: Query) -> str:
        return query.id.rpartition("_")[0] or query.id

    shuffled = random.Random(0).sample(queries, len(queries))
    one_per_family = list({family(query): query for query in shuffled}.values())
    held_out = one_per_family[: min(EVAL_QUERIES, len(one_per_family) // 5)]
    families = {family(query) for query in held_out}
    splits = disjoint_splits(
        [query for query in shuffled if family(query) not in families], held_out
    )
    return {**splits, "train": splits["train"][:most]}


def _neighbours(chunk: str) -> list[str]:
    accession, _, index = chunk.rpartition("_")
    steps = range(-NEIGHBOURS, NEIGHBOURS + 1) if index.isdecimal() else ()
    return [chunk, *(f"{accession}_{int(index) + step}" for step in steps)]


def _chunks(shards: Sequence[Path], wanted: set[str]) -> Iterator[Chunk]:
    columns = ["chunk_id", "document_text", "metadata_json"]
    for path in shards:
        for row, (name, text, metadata) in enumerate(
            _table(path, columns).select(columns).iter_rows(), 1
        ):
            if name in wanted:
                wanted.remove(name)
                try:
                    title = dict(_Metadata.model_validate_json(metadata or "{}")).values()
                except pydantic.ValidationError:
                    raise gh.UsageError(
                        f"{path}, row {row}: metadata_json is no JSON object."
                    ) from None
                yield Chunk(name, " ".join(str(part) for part in title if part), text or "")
