import pytest
from gymnasium.utils.env_checker import check_env

import corpora
import grpohub as gh
from grpohub_sec_search import chunk_store
from grpohub_sec_search.ranking import best, terms

call = gh.ToolEnv.write_call
EVERYTHING = call("bm25_search", query="Acme Bolt") + call("grep_corpus", pattern="cog", k=25)


@pytest.fixture(params=["rank-bm25", "bm25s"])
def run_replies(request):
    env = gh.make("sec-search", corpus=str(corpora.prepared()), ranker=request.param)
    return lambda *replies: gh.play(env, env.tasks("eval")[0], replies)


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.mark.filterwarnings("ignore:.*(spec|space)")
def test_it_keeps_gymnasiums_contract():
    check_env(gh.make("sec-search"))


@pytest.mark.parametrize(
    ("curated", "precision", "recall", "f4"),
    [
        (["a_0", "a_2"], 1, 1, 1),
        (["a_0", "a_1"], 1, 1 / 2, 17 / 33),
        (["a_0", "b_0", "b_1", "c_0"], 1 / 4, 1 / 2, 17 / 36),
        (["a_1", "a_2", "b_0"], 2 / 3, 1, 34 / 35),
        (["b_0"], 0, 0, 0),
    ],
)
def test_f4_equals_values_worked_by_hand(curated, precision, recall, f4, run_replies):
    episode = run_replies(EVERYTHING, call("curate", document_ids=curated) + call("finish"))
    assert episode.reward == pytest.approx(f4)
    assert [episode.metrics[name] for name in ("precision", "recall", "curated")] == pytest.approx(
        [precision, recall, len(curated)]
    )
    assert gh.get_reward("f-beta", beta=1)(episode) == pytest.approx(
        2 * precision * recall / (precision + recall or 1)
    )


def test_an_empty_set_is_penalised_and_an_unfinished_episode_is_graded(run_replies):
    keep, drop = call("curate", document_ids=["a_2"]), call("drop_curated", document_ids=["a_2"])
    assert run_replies(call("finish")).reward == run_replies(EVERYTHING, keep, drop).reward == -0.2
    assert (run_replies(EVERYTHING, keep).stop, run_replies(EVERYTHING, keep).reward) == (
        "max_turns",
        pytest.approx(17 / 33),
    )


def test_results_show_id_title_score_and_a_snippet_around_the_match(run_replies):
    search, grep = (
        call("bm25_search", query="zürich makes", k=25),
        call("grep_corpus", pattern=r"MAKES( \d{1,3}(,\d{3})*)?"),
    )
    exact = call("grep_corpus", pattern="MAKES", case_sensitive=True)
    found, grepped, none, read = results(
        run_replies(search + grep + exact + call("read_document", document_id="a_1"))
    )
    hits = {line.split(" | ")[0]: line.split(" | ") for line in found.splitlines()}
    assert set(hits) == {"a_0", "a_1"} and hits["a_1"][1] == "10-K" and float(hits["a_1"][2]) > 0
    assert "Zürich plant makes" in hits["a_1"][3] and len(hits["a_1"][3]) <= 220
    assert grepped.startswith("a_1 | 10-K | ") and "plant makes anvils" in grepped
    assert (none, read) == ("No documents found.", "a_1 | 10-K\n" + corpora.CHUNKS["a_1"][:4000])


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (call("read_document", document_id="c_39"), "no search has shown"),
        (call("curate", document_ids=["a_0", "c_39"]), "no search has shown"),
        (call("curate", document_ids=["a_0", "a_0"]), "listed twice"),
        (call("curate", document_ids=["a_2"]), "curated already"),
        (call("drop_curated", document_ids=["a_0"]), "not curated"),
        (call("grep_corpus", pattern="(a+)+$"), "repeat inside a repeated group"),
        (call("grep_corpus", pattern="(.*a){25}b"), "repeat inside a repeated group"),
        (call("grep_corpus", pattern=r"(a|aa)+\1$"), "cannot be used"),
        (call("grep_corpus", pattern="("), "cannot be used"),
        (call("grep_corpus", pattern=r"(a.{90}){90}"), "at most 250"),
        (call("grep_corpus", pattern="x" * 161), "160"),
        (call("bm25_search", query=""), "words to search for"),
        (call("bm25_search", query="the ?"), "words to search for"),
        (call("bm25_search", query="plant", k=26), "25"),
        (call("bm25_search", query="plant " * 200_000), "characters long"),
    ],
    ids=range(15),
)
def test_a_bad_call_gets_a_tool_error_and_the_episode_goes_on(bad, complaint, run_replies):
    episode = run_replies(
        EVERYTHING + call("curate", document_ids=["a_2"]), bad, call("curate", document_ids=["a_0"])
    )
    assert results(episode)[3].startswith("Error: ") and complaint in results(episode)[3]
    assert (episode.reward, episode.metrics["tool_errors"]) == (1, 1)


def test_at_most_thirty_are_kept(run_replies):
    ids = [name for name in corpora.CHUNKS if name < "d"][:31]
    episode = run_replies(
        EVERYTHING + call("grep_corpus", pattern="number 25"), call("curate", document_ids=ids)
    )
    assert "at most 30" in results(episode)[-1] and episode.metrics["curated"] == 0


def test_a_grep_past_its_time_limit_is_a_tool_error(run_replies, monkeypatch):
    monkeypatch.setattr(chunk_store, "GREP_SECONDS", -1)
    assert "took over" in results(run_replies(call("grep_corpus", pattern="x")))[0]


def test_both_rankers_give_the_same_scores_and_order():
    small, large = (corpora.load_index(ranker=name).ranker for name in ("auto", "bm25s"))
    assert (small.name, large.name) == ("rank-bm25", "bm25s")
    for query in corpora.load_index().splits["eval"][:20]:
        first, second = (ranker.scores(terms(query.text)) for ranker in (small, large))
        assert first == pytest.approx(second, abs=1e-4)
        assert first[best(first, 10)] == pytest.approx(sorted(second, reverse=True)[:10], abs=2e-4)
