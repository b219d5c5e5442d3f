"""A folder in the BEIR layout, with or without `fact_qrels/`."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import pydantic

import grpohub as gh
from grpohub_sec_search.data import Chunk, Corpus, Query, Splits, disjoint_splits, is_held_out

EVAL_SPLITS = ("eval", "dev", "validation", "test")
COLUMNS = ("query-id", "corpus-id", "score")

_SCORE = pydantic.TypeAdapter(pydantic.FiniteFloat)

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
    judgements = [*folder.glob("qrels/*.tsv"), *folder.glob("fact_qrels/*.jsonl")]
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
        rows = _qrels(path := folder / "qrels" / f"{split}.tsv")
    facts: Facts = defaultdict(list)
    for line, query, gold in rows:
        if query not in texts:
            raise gh.UsageError(f"{path}, line {line}: queries.jsonl has no query {query!r}.")
        if missing := [name for name in gold if name not in ids]:
            raise gh.UsageError(f"{path}, line {line}: corpus.jsonl has no chunk {missing[0]!r}.")
        if path.suffix == ".jsonl" or gold not in facts[query]:
            facts[query].append(gold)
    return facts


def _qrels(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    places: list[int] = []  # from a header; without one, there are just the three columns
    for line, text in gh.read_lines(path):
        try:
            cells = [cell.strip() for cell in next(csv.reader([text], delimiter="\t"))]
            names = [re.sub("[_ ]", "-", cell.lower()) for cell in cells]
            if set(names) >= set(COLUMNS[:2]):
                places = [names.index(name) for name in COLUMNS] if "score" in names else []
                continue
            if not any(cells):
                continue
            query, chunk, score = [cells[n] for n in places] or filter(None, cells)
            relevant = _SCORE.validate_python(score) > 0
        except (ValueError, IndexError, csv.Error):
            raise gh.UsageError(
                f"{path}, line {line}: expected query-id, corpus-id and a number, separated by "
                f"tabs, but found {text[:80]!r}."
            ) from None
        if relevant:
            yield line, query, [chunk]
