import pytest

import grpohub as gh


def score(name, reply, answer="abcd", **options):
    episode = gh.Episode(gh.Task("1", "?", answer), [{"role": "assistant", "content": reply}])
    return gh.get_reward(name, **options)(episode)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [(" abcd\n", 1), ("ab", 4 / 6), ("abxd", 6 / 8), ("", 0), ("ab" * 10**6, 0)],
    ids=range(5),
)
def test_similarity_is_twice_the_matches_over_both_lengths(reply, expected):
    assert score("similarity", reply) == pytest.approx(expected)


def test_exact_match_compares_text():
    assert score("exact-match", " 7 ", answer=7) == 1
    assert score("exact-match", "7", answer="007") == 0
    assert score("exact-match", "e\u0301", answer="é") == 1
    assert (score("exact-match", "ABCD"), score("exact-match", "ABCD", ignore_case=True)) == (0, 1)


@pytest.mark.parametrize(
    ("reply", "matches", "strictly"),
    [
        ("<answer> abcd </answer>", 1, 1),
        ("So: <answer>abcd</answer>.", 1, 0),
        ("abcd", 0, 0),
        ("<answer>abcd", 0, 0),
        ("</answer><answer>abcd", 0, 0),
        ("<answer> </answer>", 0, 0),
        ("<answer>abcd</answer><answer>dcba</answer>", 0, 0),
    ],
)
def test_an_answer_in_tags_needs_exactly_one_pair(reply, matches, strictly):
    assert score("exact-match", reply, tag="answer") == score("format", reply) == matches
    assert score("format", reply, strict=True) == strictly


def test_a_task_without_an_answer_cannot_be_scored():
    with pytest.raises(ValueError, match="has no answer"):
        score("similarity", "None", answer=None)
