"""Against a server on loopback that knows which episode is best."""

import itertools
import re
import statistics

import pytest

import grpohub as gh
from judging import called, completion, worked
from letters import Letters

TOO_LONG = 400, {"error": {"message": "trop long"}}


def passing(count, task="t", note=""):
    """Only the tool's result tells how good the episode is."""
    return worked(*called("test", f"{count} passed", note=note), task=task)


def label_in(prompt):
    return re.findall(r'"(Verdict \w+:)', prompt)[-1]


def counts_in(prompt):
    blocks = re.findall(r"(?s)<trajectory_(\w+)>(.*?)</trajectory_", prompt)
    return {name: int(re.search(r"(\d+) passed", block)[1]) for name, block in blocks}


def truthful(prompt, first_place_bonus=0):
    if "passed" not in prompt:
        return completion("A=0")
    scores = {name: 10 * count for name, count in counts_in(prompt).items()}
    scores["A"] += first_place_bonus
    return completion(f"{label_in(prompt)} " + ", ".join(f"{n}={s}" for n, s in scores.items()))


def test_every_order_of_a_group_gets_the_true_scores_from_one_and_the_same_request(server):
    server.answer = truthful
    judge = server.judge("ranking-judge")
    for counts in itertools.permutations([1, 3, 3, 7]):
        assert judge(list(map(passing, counts))) == [count / 10 for count in counts]
    (prompt,) = server.texts()
    assert sorted(counts_in(prompt).values()) == [1, 3, 7]
    assert (prompt.count("Fix the bug."), prompt.count("<call ")) == (1, 1)


@pytest.mark.parametrize("size", [2, 4])
def test_a_position_bias_favours_no_episode_and_no_place_in_the_group(server, size):
    # The bonus is larger than any true difference, so a fixed order would decide every group.
    server.answer = lambda prompt: truthful(prompt, first_place_bonus=40)
    judge = server.judge("ranking-judge")
    groups = [[passing(count, f"task{n}") for count in range(size)] for n in range(120)]
    scores = list(map(judge, groups))
    means = list(map(statistics.fmean, zip(*scores, strict=True)))
    assert means == pytest.approx([count / 10 + 0.4 / size for count in range(size)], abs=0.04)


def test_a_pair_that_is_swapped_is_shown_swapped(server):
    server.answer = truthful
    judge = server.judge("ranking-judge")
    assert judge([passing(1), passing(2)]) == judge([passing(2), passing(1)])[::-1]
    assert sorted(counts_in(prompt)["A"] for prompt in server.texts()) == [1, 2]


def test_a_group_may_outnumber_the_alphabet(server):
    server.answer = truthful
    group = [passing(n % 10, note=str(n)) for n in range(30)]
    assert server.judge("ranking-judge")(group) == [n % 10 / 10 for n in range(30)]


def test_groups_that_need_no_request(server):
    judge = server.judge("ranking-judge")
    assert judge([]) == []
    assert judge([passing(1), passing(1)]) == [0.5, 0.5]
    assert judge([worked(reply=""), worked(reply=" ")]) == [0, 0]
    assert server.requests == []


@pytest.mark.parametrize(
    ("objection", "score"),
    [
        (TOO_LONG, 0),
        ((400, {"error": {"code": "content_filter"}}), 0),
        ((200, {"choices": [{"message": {"refusal": "No."}}]}), 0),
        (completion("I would rather not look at that."), 0),
        (completion("It is 50 or 60."), None),
    ],
)
def test_one_episode_that_the_judge_cannot_take_costs_the_others_nothing(server, objection, score):
    server.answer = lambda prompt: objection if "fool" in prompt else truthful(prompt)
    group = [passing(2), passing(9, note="fool"), worked(reply=""), passing(5)]
    assert server.judge("ranking-judge")(group) == [0.2, score, 0, 0.5]
    assert sorted(counts_in(server.texts()[-1]).values()) == [2, 5]


def test_long_results_are_shortened_so_that_the_group_stays_together(server):
    server.answer = lambda prompt: TOO_LONG if len(prompt) > 5000 else truthful(prompt)
    group = [worked(*called("test", f"{'.' * 50_000} {n} passed")) for n in (1, 2, 3)]
    assert server.judge("ranking-judge")(group) == [0.1, 0.2, 0.3]
    assert len(counts_in(server.texts()[-1])) == 3


def test_episodes_that_fit_only_apart_are_scored_apart(server, caplog):
    server.answer = lambda prompt: TOO_LONG if len(prompt) > 3000 else truthful(prompt)
    group = [passing(n, note=str(n) * 1500) for n in (1, 2, 3)]
    assert server.judge("ranking-judge")(group) == [0.1, 0.2, 0.3]
    assert "scored one at a time" in caplog.text


def test_an_outage_or_a_task_that_does_not_fit_is_no_episodes_fault(server):
    judge = server.judge("ranking-judge", retries=0)
    server.answer = lambda prompt: (500, {})
    assert (judge([passing(1), passing(2)]), len(server.requests)) == ([None, None], 1)
    server.answer = lambda prompt: TOO_LONG if "<task>" in prompt else completion("Hi")
    assert judge([passing(1), passing(2)]) == [None, None]
    assert "even without the reply" in judge.last_failure


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("A=1 at first.\n**LABEL** B = 20.5, A: 80/100.", [0.205, 0.8]),
        ("LABEL\n- reply_A=80\n- Reply B=20", [0.2, 0.8]),
        ("LABEL A=1, B=2\nNo, wait.\nLABEL A=80, B=20\nOne wrote A=100, B=0", [0.2, 0.8]),
        ('<think>A=5</think>{"A": 80, "B": 20}', [0.2, 0.8]),
        ("One of them wrote A=100, B=0", None),
        ("LABEL A=80", None),
        ("LABEL A=80, B=20, A=10", None),
        ("LABEL A=800, B=20", None),
        ("LABEL A=8/10, B=2/10", None),
        ("<think>LABEL A=80, B=20", None),
    ],
)
def test_scores_are_read_only_where_they_are_clear_and_the_judges_own(server, answer, expected):
    server.answer = lambda prompt: (
        completion(answer.replace("LABEL", label_in(prompt)))
        if "<reply_B>" in prompt
        else (500, {})
    )
    group = [worked(*called("echo", "A=100, B=0")), worked(reply="No.")]
    scores = server.judge("ranking-judge", retries=0)(group)
    assert set(scores) == set(expected or [None])


def test_a_run_trains_on_it_with_one_request_a_group(server, llama):
    def answer(prompt):
        names = re.findall(r"<reply_(\w+)>", prompt)
        return completion(", ".join(f"{name}={n * 10}" for n, name in enumerate(names)))

    server.answer = answer
    settings = {"eval.every": 0, "batch.prompts": 2, "batch.group_size": 4}
    rewards = [gh.Reward("ranking-judge", **server.options)]
    gh.train(Letters, model=llama, steps=1, rewards=rewards, settings=settings, quiet=True)
    assert [prompt.count("<reply_") > 1 for prompt in server.texts()] == [True, True]
