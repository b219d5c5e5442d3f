"""Small corpora for sec-search."""

import json
from pathlib import Path

import grpohub as gh
from grpohub_sec_search.sources import Options, load

CHUNKS = {
    "a_0": "Acme opened a plant in Zürich.",
    "a_1": "Filler. " * 60 + "Acme's Zürich plant makes anvils. " + "More. " * 900,
    "a_2": "Acme was sued over anvils in 2021.",
    "b_0": "Bolt opened a store in Oslo.",
    "b_1": "Bolt sells " + "a" * 40 + "!",
} | {f"c_{n}": f"Cog report number {n}." for n in range(40)}
FACTS = {"train": {"q1": [["b_0"]], "q3": [["a_2"]]}, "dev": {"q2": [["a_0", "a_1"], ["a_2"]]}}
QUERIES = {
    "q1": "A store in Oslo?",
    "q2": "A plant in Zürich. Sued in 2021.",
    "q3": "Who was sued?",
}


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")


def prepared(folder=Path("corpus"), with_facts=True):
    jsonl(
        folder / "corpus.jsonl", ({"_id": k, "title": "10-K", "text": v} for k, v in CHUNKS.items())
    )
    jsonl(folder / "queries.jsonl", ({"_id": k, "text": v} for k, v in QUERIES.items()))
    (folder / "qrels").mkdir()
    for split, queries in FACTS.items():
        facts = [(query, gold) for query in queries for gold in queries[query]]
        rows = "".join(f"{query}\t{chunk}\t1\n" for query, gold in facts for chunk in gold)
        (folder / f"qrels/{split}.tsv").write_text(
            f"query-id\tcorpus-id\tscore\n{rows}q1\tc_0\t0\n"
        )
        if with_facts:
            rows = ({"query_id": query, "chunk_ids": gold} for query, gold in facts)
            jsonl(folder / f"fact_qrels/{split}.jsonl", rows)
    return folder


def load_index(folder=None, **options):
    """Open a corpus's search index as a new process would."""
    return load(Options(corpus=folder and str(folder), **options))


def solve(**options):
    return gh.evaluate("sec-search", solve=True, settings={"env": options})


def assert_apart(splits):
    train, held_out = (set().union(*(q.gold for q in splits[name])) for name in ("train", "eval"))
    assert train and held_out and not train & held_out
