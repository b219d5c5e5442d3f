"""Replies as models write them, and answers as datasets publish them. Scores are model-labelled."""

import functools
import json
import re
from pathlib import Path

import pytest

import grpohub as gh
from grpohub_rewards import answers

DATA = Path(__file__).parents[3] / "shared/data"
WORKED = "Half of 48 is 48/2 = <<48/2=24>>24.\n#### 1,072"

NUMBERS = [
    # The answer, the reply and its score, for both `numeric` and `math`.
    ("18", "So \\boxed{18}.\n\nAs a check, 18 / 2 = 9.", 1),
    ("9", "So \\boxed{18}.\n\nAs a check, 18 / 2 = 9.", 0),
    ("7", "First \\boxed{3}.\nIn all \\boxed{7}, so \\boxed{7}.", 1),
    ("8", "\\boxed{7} or \\boxed{8}", 0),
    ("8", "\\boxed{7 \\text{ or } 8}", 0),
    ("12", "\\boxed{x = 12}", 1),
    ("12", "\\boxed{\\textbf{12}}", 1),
    ("15", "\\boxed{15\\text{ cm}^2}", 1),
    ("30", "\\boxed{30^\\circ}", 1),
    ("36", "The floor is 36 m^2.", 1),
    ("2", "The floor is 36 m².", 0),
    ("25000", "\\boxed{25\\,000}", 1),
    ("25000", "\\boxed{25,\\!000}", 1),
    ("25000", "They are 25 000 in all.", 1),
    ("0", "\\boxed{25\\,000}", 0),
    ("-7", "结果是-7。", 1),
    ("7", "结果是-7。", 0),
    ("-7", "\N{MINUS SIGN}7", 1),
    ("0.25", "\\frac14", 1),
    ("-0.375", "\\boxed{-\\dfrac{3}{8}}", 1),
    ("3.5", "3\\frac{1}{2}", 1),
    ("3.5", "3½", 1),
    ("0.4", "2 / 5", 1),
    ("7000", "7 \\times 10^3", 1),
    ("0.007", "It is about 7 \N{MULTIPLICATION SIGN} 10⁻³", 1),
    ("3", "7 \\times 10^3", 0),
    ("0.02", "2e-2", 1),
    ("3", "\\boxed{\\sqrt{3}}", 0),
    ("3", "The length is \\sqrt{3}.", 0),
    ("3", "The length is 3\\pi.", 0),
    ("3", "\\boxed{3x}", 0),
    ("3", "\\boxed{x + 3}", 0),
    ("0.00000002", "\\boxed{0.00000005}", 0),
    ("0", "\\boxed{0.00000005}", 0),
    ("2e-20", "\\boxed{5 \\times 10^{-20}}", 0),
    ("2e-20", "\\boxed{2 \\times 10^{-20}}", 1),
    ("\\$4.50", "\\boxed{4.5}", 1),
    ("18", "She pays $2 each, and so makes $18.", 1),
    ("18", "With $x + 1 = 19$, she has **18** left.", 1),
    (WORKED, "1072", 1),
    (WORKED, "24", 0),
    (WORKED, "It takes 2 steps.\n#### 1072", 1),
    ("We find $x = \\boxed{5}$, not 6.", "5", 1),
    (("3", "4"), "4", 1),
]


@functools.cache
def reward(name, **options):
    return gh.get_reward(name, **options)


def score(name, answer, reply, **options):
    return reward(name, **options)(gh.Episode(gh.Task("t", "?", answer), [], reply=reply))


@pytest.mark.parametrize("name", ["numeric", "math"])
def test_a_number_is_read_however_it_is_written(name):
    assert [(a, reply, score(name, a, reply)) for a, reply, _ in NUMBERS] == NUMBERS


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ("18", "18 g of H2O", 1),
        ("2.25", "2 1/4", 1),
        ("0.25", "2 1/4", 0),
        ("1024", "2^{10}", 1),
        ("5000000", "It costs $5 million.", 1),
        ("150000", "Rs1,50,000", 1),
        ("5", "#### Conclusion\nIt is 5.", 1),
        ("1", "9^{99999999}", 0),
    ],
)
def test_numeric_reads_more_forms(answer, reply, expected):
    assert score("numeric", answer, reply) == expected


def test_a_tag_must_hold_one_number():
    replies = ["<a>6 * 7 = 42</a>", "<a>**42** apples</a>", "<a>41 or 42</a>", "<a>42, 41</a>"]
    for name in ("numeric", "math"):
        assert [score(name, 42, reply, tag="a") for reply in replies] == [1, 1, 0, 0], name


def test_math_finds_formulas_without_delimiters_and_compares_words_as_words():
    cases = [
        ("3\\sqrt{5}", "3\\sqrt{5}", 1),
        ("3\\sqrt{5}", "The side is then 3\\sqrt{5}.", 1),
        ("3\\sqrt{5}", "3√5", 1),
        ("3", "3\\sqrt{5}", 0),
        ("y^2-1", "Expanding gives y^2 - 1", 1),
        ("(2,4)", "The answer is (2, 4).", 1),
        ("1,-2", "\\boxed{-2} and \\boxed{1}", 1),
        ("\\frac{1}{3}", "0.333333", 1),
        ("(1, 0.0000002)", "\\boxed{(1, 0.0000003)}", 0),
        ("east", "\\boxed{seat}", 0),
        ("\\text{east}", "The answer is East.", 1),
        ("\\text{(C)}", "\\boxed{C}", 1),
        ("xy", "\\boxed{yx}", 1),
    ]
    assert [(a, reply, score("math", a, reply)) for a, reply, _ in cases] == cases


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ("17", "结果是17个", 1),
        ("Lima", "首都はLimaです", 1),
        ("17", "답은 17입니다", 1),
        ("ปารีส", "เมืองหลวงคือปารีสครับ", 1),
        ("17", "结果是-17", 0),
        ("17", "结果是\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH DIGIT SEVEN}", 1),
        ("-3", "x = \N{MINUS SIGN}3", 1),
        ("-3", "8-3", 0),
        ("d'Arc", "d\N{RIGHT SINGLE QUOTATION MARK}Arc", 1),
        ("Cape Town", "Cape\N{NO-BREAK SPACE}Town", 1),
        ("1000", "about 1,000 people", 1),
        ("1,000", "about 1000 people", 1),
        ("1000", "about 21,000 people", 0),
        (WORKED, "So it is 1072.", 1),
        (WORKED, "So it is 24.", 0),
    ],
)
def test_contains_in_any_script_and_typography(answer, reply, expected):
    assert score("contains", answer, reply) == expected


@pytest.mark.parametrize("name", ["exact-match", "similarity"])
def test_typography_and_worked_answers_in_the_other_text_rewards(name):
    assert score(name, "-1,000", "\N{MINUS SIGN}1000") == score(name, WORKED, "1072") == 1


@pytest.mark.parametrize(
    ("answer", "options", "item", "whole", "warns"),
    [
        (("1", "2"), {}, 1, 0, False),
        ({1, 2}, {}, 1, 0, False),
        (["1", "2"], {}, 1, 1, True),
        ([1, 2], {}, 0, 1, True),
        ([1, 2], {"any_of": True}, 1, 0, False),
        (["1", "2"], {"any_of": False}, 0, 1, False),
    ],
)
def test_a_list_is_several_answers_or_one(answer, options, item, whole, warns, caplog):
    answers._warn_of_list.cache_clear()
    scores = [score("exact-match", answer, reply, **options) for reply in ("2", str(answer))]
    assert (scores, caplog.text.count("any_of")) == ([item, whole], warns)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>Add.</think>4", 1),
        ("So <think>Add.</think>4", 0),
        ("<think>Add.", 0),
        ("<think></think>4", 0),
        ("4", 0),
    ],
)
def test_rewards_that_ask_for_a_thinking_block_see_it(reply, expected):
    class Thinks(gh.SingleTurnEnv):
        rewards = {
            "tag": gh.Reward("format", tag="think"),
            "pattern": gh.Reward("regex", pattern="^<think>.+</think>"),
        }

    episode = gh.play(Thinks, gh.Task("t", "?"), [reply])
    assert episode.rewards == {"tag": expected, "pattern": expected}


def test_a_thinking_block_that_the_template_opened_counts():
    episode = gh.Episode(gh.Task("t", "?"), [], "4", "Add.", raw_reply="Add.</think>4")
    assert reward("format", tag="think")(episode) == 1


def test_json_may_have_prose_around_its_code_block():
    replies = {
        'Sure:\n```json\n{"a": "```"}\n```\nAnything else?': 1,
        '```python\nx = 1\n```\ngives\n```\n{"a": 1}\n```': 1,
        'It is ```json {"a": 1}```.': 1,
        '{"a": "```x```"}': 1,
        "Sure:\n```json\n[1]\n```": 0,
    }
    schema = '{"type": "object"}'
    assert {r: score("json-schema", None, r, schema=schema) for r in replies} == replies


def test_a_markdown_table_is_no_repetition_but_repeated_rows_are():
    table = "| Item | Cost |\n|:------------|------------:|\n| tea | 2 |\n| rice | 5 |\n\n-------"
    assert score("repetition", None, table) == 0
    assert score("repetition", None, "| tea | 2 |\n" * 30) < -0.8
    assert score("repetition", None, "-" * 1000) < -0.8


def published(name):
    if not (DATA / name).exists():
        pytest.skip(f"the published file {name} is not beside the checkout")
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


@pytest.mark.parametrize("name", ["numeric", pytest.param("math", marks=pytest.mark.slow)])
def test_gsm8ks_final_number_scores_1_and_the_next_number_0(name):
    for row in published("gsm8k_test.jsonl"):
        written = row["answer"].rpartition("#### ")[2]
        wrong = int(written.replace(",", "")) + 1
        replies = [written, f"The answer is {written}.", f"The answer is {wrong}.", str(wrong)]
        assert [score(name, row["answer"], reply) for reply in replies] == [1, 1, 0, 0], written


@pytest.mark.slow
def test_math500s_own_solutions_score_1_with_math():
    rows = published("math500.jsonl")
    assert sum(score("math", row["answer"], row["solution"]) for row in rows) >= 498


def test_math500s_own_solutions_score_1_with_numeric_where_the_answer_is_a_number():
    rows = [r for r in published("math500.jsonl") if re.fullmatch(r"-?[\d.]+", r["answer"])]
    scores = [score("numeric", row["answer"], row["solution"]) for row in rows]
    assert sum(scores) >= 0.97 * len(scores) > 300
