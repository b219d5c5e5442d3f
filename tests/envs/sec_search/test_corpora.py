import json
import random
import string
from pathlib import Path

import polars as pl
import pytest

import corpora
import grpohub as gh
from corpora import assert_apart, load_index
from grpohub_sec_search import chunk_store, harness, prepared
from grpohub_sec_search import index as search_index
from grpohub_sec_search.ranking import best, terms

REAL_FILINGS = Path(__file__).parents[4] / "shared/data/sec_filings"


def contents(found):
    return [found.chunks[row] for row in range(len(found.chunks))], found.splits


@pytest.mark.parametrize(("level", "sizes"), [("laptop", {1}), ("full", set(range(1, 8)))])
def test_the_fictional_corpus_is_labelled_split_and_solvable(level, sizes):
    chunks, splits = contents(load_index(level=level))
    assert all("(fictional)" in chunk.title for chunk in chunks)
    assert {len(query.facts) for query in splits["train"]} == sizes
    assert_apart(splits)
    assert corpora.solve(level=level).reward > 0.95


def test_fictional_clues_have_near_misses_that_are_not_gold():
    chunks, splits = contents(load_index())
    query = next(query for query in splits["eval"] if "opened a plant" in query.text)
    *_, place, _, year = query.text.split()
    said = {
        c.text: c.id in query.gold for c in chunks if f"{place}" in c.text and "plant" in c.text
    }
    assert said[f"In {year} we closed a plant in {place}."] is False
    assert {text for text in said if year in text and "closed" not in text} == {
        t for t in said if said[t]
    }


def test_solve_curates_only_what_its_searches_showed():
    folder = corpora.prepared()
    corpora.jsonl(
        folder / "queries.jsonl", ({"_id": name, "text": "sued"} for name in corpora.QUERIES)
    )
    (episode,) = corpora.solve(corpus=str(folder)).episodes
    assert (episode.info["curated"], episode.metrics["tool_errors"]) == (["a_2"], 0)


@pytest.mark.parametrize(
    ("with_facts", "facts"),
    [(True, [["a_0", "a_1"], ["a_2"]]), (False, [["a_0"], ["a_1"], ["a_2"]])],
)
def test_prepared_and_beir_folders_are_read_and_kept_apart(with_facts, facts, caplog):
    splits = load_index(corpora.prepared(with_facts=with_facts)).splits
    assert [(query.id, query.facts) for query in splits["eval"]] == [("q2", facts)]
    assert [(query.id, query.facts) for query in splits["train"]] == [("q1", [["b_0"]])]
    assert "1 of 2 training queries are left out" in caplog.text


def test_files_saved_on_windows_give_the_same_corpus():
    clean, saved = (corpora.prepared(Path(name), with_facts=False) for name in ("clean", "saved"))
    for path in prepared.files(saved):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert contents(load_index(saved)) == contents(load_index(clean))


def test_the_columns_of_qrels_are_found_by_their_header():
    clean, moved = (corpora.prepared(Path(name), with_facts=False) for name in ("clean", "moved"))
    for path in moved.glob("qrels/*"):
        rows = [line.split("\t") for line in path.read_text().splitlines()]
        path.write_text("".join("\t".join(["note", *row[::-1]]) + "\n" for row in rows))
    assert contents(load_index(moved)) == contents(load_index(clean))


@pytest.mark.parametrize("suffix", [".tsv", ".csv"])
@pytest.mark.parametrize("title", ["", "Judgements of 2024\n\n", "Exported,,\n"])
@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("delimiter", ["\t", ",", ";", " "])
def test_qrels_may_have_another_delimiter_and_a_title(delimiter, has_header, title, suffix):
    clean = corpora.prepared(Path("clean"), with_facts=False)
    saved = corpora.prepared(Path("saved"), with_facts=False)
    for path in list(saved.glob("qrels/*")):
        lines = path.read_text().splitlines(keepends=True)[0 if has_header else 1 :]
        path.unlink()
        path.with_suffix(suffix).write_text(title + "".join(lines).replace("\t", delimiter))
    assert contents(load_index(saved)) == contents(load_index(clean))


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("corpus.jsonl", b'{"_id": "x", "text": "cut', "line 46: Invalid JSON"),
        ("corpus.jsonl", b'{"_id": "x"}', "line 46: text: Field required"),
        ("corpus.jsonl", b'{"_id": "a_1", "text": ""}', "line 46: the id 'a_1' is on line 2 too"),
        ("queries.jsonl", b"\xff", "line 4: not UTF-8"),
        ("qrels/dev.tsv", b"q2,a_0,1", "line 6: expected query-id"),
        ("qrels/dev.tsv", b"q2\ta_0\tNaN", "line 6: expected query-id"),
        ("qrels/dev.tsv", b"q2\tz_9\t1", "line 6: corpus.jsonl has no chunk 'z_9'"),
        ("qrels/train.tsv", b"q9\ta_0\t1", "line 5: queries.jsonl has no query 'q9'"),
    ],
)
def test_a_broken_file_is_named_with_its_line(name, line, message):
    folder = corpora.prepared(with_facts=False)
    (folder / name).write_bytes((folder / name).read_bytes() + line)
    with pytest.raises(gh.UsageError, match=f"{name}, {message}"):
        load_index(folder)


def test_a_large_corpus_is_indexed_once_and_again_when_it_changes(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(search_index, "LARGEST_IN_MEMORY", 10)
    monkeypatch.setattr(chunk_store, "CHUNKS_PER_BATCH", 7)

    def built():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*.npy")}

    folder = corpora.prepared()
    assert load_index(folder).ranker.name == "bm25s"
    first = built()
    assert load_index(folder).chunks.grep("number 39", True, 5) == [(44, 11)]
    assert built() == first != {}
    corpus = folder / "corpus.jsonl"
    corpus.write_text(corpus.read_text().replace("Oslo", "Rome"))
    assert load_index(folder).ranker.scores(["rome"]).argmax() == 3
    assert len(built()) == len(first) and not built().keys() & first.keys()


def test_one_index_serves_all_rollouts_and_the_run_records_its_ranker(llama, monkeypatch):
    opened, open_ = [], search_index._open
    monkeypatch.setattr(search_index, "_open", lambda *given: opened.append(1) or open_(*given))
    settings = {"env.corpus": str(corpora.prepared()), "sampling.max_tokens": 4}
    result = gh.train("sec-search", model=llama, steps=1, quiet=True, settings=settings)
    recorded = json.loads((result.path / "run.json").read_text())["environment"]
    assert (opened, recorded["ranker"], recorded["chunks"]) == ([1], "rank-bm25", 45)


def test_text_and_html_filings_give_the_same_chunks_and_queries():
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(800)]
    sentences = [f"{' '.join(rng.sample(words, 12)).capitalize()}." for _ in range(700)]
    paragraphs = "".join(
        f"<p><b>{s[:3]}</b>{s[3:].replace(' ', '&nbsp;', 1)}</p>" for s in sentences
    )
    for name, text in (
        ("txt", "\r\n".join(sentences)),
        ("htm", f"<script>x()</script>{paragraphs}"),
    ):
        Path(name).mkdir()
        Path(name, f"acme-10-k-2025-02-07.{name}").write_bytes(text.encode())
    chunks, splits = contents(load_index("txt"))
    assert (chunks, splits) == contents(load_index("htm"))
    assert " ".join(chunk.text for chunk in chunks) == " ".join(sentences)
    assert chunks[1][:2] == ("acme-10-k-2025-02-07_1", "ACME 10-K 2025-02-07")
    assert all(len(chunk.text) <= 2200 and chunk.text.endswith(".") for chunk in chunks)
    assert_apart(splits)
    assert corpora.solve(corpus="htm").reward > 0.95


@pytest.mark.skipif(not REAL_FILINGS.is_dir(), reason=f"no real filings in {REAL_FILINGS}")
@pytest.mark.long
def test_on_real_filings_solve_beats_curating_the_top_thirty():
    solved, found = corpora.solve(corpus=str(REAL_FILINGS)), load_index(REAL_FILINGS)
    assert_apart(found.splits)
    lazy = []
    for task in (episode.task for episode in solved.episodes):
        top = [
            found.chunks[row].id for row in best(found.ranker.scores(terms(task.data["query"])), 30)
        ]
        lazy.append(gh.get_reward("f-beta")(gh.Episode(task, [], info={"curated": top})))
    print(f"solve {solved.reward:.3f}, top 30 {sum(lazy) / len(lazy):.3f}")  # see it with -rP
    assert solved.reward > max(0.8, sum(lazy) / len(lazy) + 0.2)


@pytest.fixture
def harness_folder():
    """Twenty families of two queries, in the schema that the dataset's loaders describe."""
    for part in ("data", "corpora/sec/train"):
        Path("h", part).mkdir(parents=True)
    queries = [
        {
            "stage": stage,
            "dataset_name": source,
            "query_id": f"{family}_{variant}",
            "query": f"filing{family} part{10 + variant}",
            "answer": "x",
            "document_ids_json": json.dumps(
                [
                    {
                        "fact": "f",
                        "chunk_ids": [f"0-{family}_{10 + variant}"],
                        "is_final_answer": True,
                    }
                ]
            ),
        }
        for stage, source, families in (
            ("rl", "sec", range(20)),
            ("sft", "sec", [20]),
            ("rl", "web", [21]),
        )
        for family in families
        for variant in range(2)
    ]
    pl.DataFrame(queries).write_parquet("h/data/train-00000-of-00001.parquet")
    metadata = json.dumps({"ticker": "ACME", "form_type": "10-K", "filing_date": "2025-01-02"})
    for shard in range(2):
        rows = [
            {
                "chunk_id": f"0-{n}_{i}",
                "document_text": f"filing{n} part{i}",
                "metadata_json": metadata,
            }
            for n in range(shard, 22, 2)
            for i in range(30)
        ]
        pl.DataFrame(rows).write_parquet(f"h/corpora/sec/train/train-{shard:05d}.parquet")
    return Path("h")


def test_harness_1_is_read_whole_or_as_its_subset(harness_folder, monkeypatch):
    chunks, splits = contents(load_index(harness_folder, subset="all"))
    assert (len(chunks), chunks[0].title) == (660, "ACME 10-K 2025-01-02")
    assert (len(splits["train"]), len(splits["eval"])) == (32, 4)
    train, held_out = ({q.id.split("_")[0] for q in splits[name]} for name in ("train", "eval"))
    assert not train & held_out and train | held_out == set(map(str, range(20)))

    monkeypatch.setattr(harness, "TRAIN_QUERIES", 5)
    monkeypatch.setattr(harness, "DISTRACTORS", 7)
    chunks, splits = contents(load_index(harness_folder))
    gold = [query.facts[0][0].split("_") for query in splits["train"] + splits["eval"]]
    near = {f"{filing}_{int(index) + step}" for filing, index in gold for step in range(-4, 5)}
    assert (len(splits["train"]), len(chunks)) == (5, len(near) + 7)
    assert near <= {chunk.id for chunk in chunks}
    assert corpora.solve(corpus=str(harness_folder)).reward == 1


def test_a_damaged_shard_and_an_unreachable_hub_are_named(harness_folder, monkeypatch):
    (harness_folder / "corpora/sec/train/train-00001.parquet").write_bytes(b"half")
    with pytest.raises(gh.UsageError, match=r"train-00001\.parquet is not a Harness-1 file"):
        load_index(harness_folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    with pytest.raises(gh.UsageError, match="cannot download the dataset"):
        load_index("harness-1")
