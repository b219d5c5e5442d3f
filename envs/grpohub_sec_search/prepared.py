"""A folder in the BEIR layout, with or without `fact_qrels/`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import pydantic

import grpohub as gh
from grpohub_sec_search import qrels
from grpohub_sec_search.data import Chunk, Corpus, Query, Splits, disjoint_splits, is_held_out

EVAL_SPLITS = ("eval", "dev", "validation", "test")

Id = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
Facts = dict[str, list[list[str]]]


class _Row(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)


class _Text(_Row):
    id: Id = pydantic.Field(alias="_id")
    title: str | None = None
    text: str


class _Fact(_Row):
    query_id: Id
    chunk_ids: list[Id] = pydantic.Field(min_length=1)


def files(folder: Path) -> list[Path]:
    patterns = ("qrels/*.tsv", "qrels/*.csv", "fact_qrels/*.jsonl")
    judgements = [path for pattern in patterns for path in folder.glob(pattern)]
    return [folder / "corpus.jsonl", folder / "queries.jsonl", *sorted(judgements)]


def read(folder: Path) -> Corpus:
    chunks = (Chunk(row.id, row.title or "", row.text) for row in _unique(folder / "corpus.jsonl"))
    return Corpus(chunks, lambda ids: _splits(folder, ids), f"the prepared folder {folder}")


def _unique(path: Path) -> Iterator[_Text]:
    lines: dict[str, int] = {}
    for line, row in gh.read_jsonl(path, _Text):
        if (first := lines.setdefault(row.id, line)) != line:
            raise gh.UsageError(f"{path}, line {line}: the id {row.id!r} is on line {first} too.")
        yield row


def _splits(folder: Path, ids: set[str]) -> Splits:
    texts = {row.id: row.text for row in _unique(folder / "queries.jsonl")}
    present = {path.stem for path in files(folder)[2:]}
    names = [name for name in ("train", *EVAL_SPLITS) if name in present][:2]
    if not names:
        raise gh.UsageError(f"{folder} has no qrels/train.tsv, qrels/dev.tsv or qrels/test.tsv.")
    found = [
        [
            Query(name, texts[name], facts)
            for name, facts in _facts(folder, split, texts, ids).items()
        ]
        for split in names
    ]
    if len(found) == 2:
        return disjoint_splits(*found)
    return disjoint_splits(
        *([q for q in found[0] if is_held_out(q.id) == side] for side in (False, True))
    )


def _facts(folder: Path, split: str, texts: Mapping[str, str], ids: set[str]) -> Facts:
    """Without `fact_qrels`, each relevant chunk is a fact of its own."""
    path = folder / "fact_qrels" / f"{split}.jsonl"
    rows: Iterator[tuple[int, str, list[str]]]
    if path.exists():
        rows = ((line, row.query_id, row.chunk_ids) for line, row in gh.read_jsonl(path, _Fact))
    else:
        path = folder / "qrels" / f"{split}.tsv"
        if not path.exists():
            path = path.with_suffix(".csv")
        rows = qrels.read(path, texts)
    facts: Facts = defaultdict(list)
    for line, query, gold in rows:
        if query not in texts:
            raise gh.UsageError(f"{path}, line {line}: queries.jsonl has no query {query!r}.")
        if missing := [name for name in gold if name not in ids]:
            raise gh.UsageError(f"{path}, line {line}: corpus.jsonl has no chunk {missing[0]!r}.")
        if path.suffix == ".jsonl" or gold not in facts[query]:
            facts[query].append(gold)
    return facts
