import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grpohub as gh

PERSON = {
    "type": "object",
    "properties": {"age": {"type": "number"}, "name": {"pattern": "^(a+)+$"}},
    "required": ["age"],
}


def episode(reply, answer=None, data=(), **fields):
    return gh.Episode(gh.Task("t", "?", answer, dict(data)), [], reply=reply, **fields)


def score(name, reply, answer=None, **options):
    return gh.get_reward(name, **options)(episode(reply, answer))


@pytest.mark.parametrize(
    ("reply", "answer", "options", "expected"),
    [
        ("It is 12.", 12, {}, 1),
        ("It is 123", 12, {}, 0),
        ("It is 12.5", 12, {}, 0),
        ("It is 3.12", 12, {}, 0),
        ("-12, .12, 1/12 or 12/5", 12, {}, 0),
        ("pages 3-12", 12, {}, 1),
        ("It is 123", 12, {"whole_words": False}, 1),
        ("in PARIS, I think", "Paris", {}, 0),
        ("in PARIS, I think", "Paris", {"ignore_case": True}, 1),
        ("Use C++, then", "C++", {}, 1),
        ("首都は東京です", "東京", {}, 1),
        ("please stop", None, {"text": "please"}, 1),
        ("12 <a>13</a>", 12, {"tag": "a"}, 0),
    ],
)
def test_contains(reply, answer, options, expected):
    assert score("contains", reply, answer, **options) == expected


def test_regex():
    assert score("regex", "call 555-1234 now", pattern=r"\d{3}-\d{4}") == 1
    assert score("regex", "call 555-1234 now", pattern=r"\d{3}-\d{4}", full=True) == 0
    assert score("regex", "<a>YES</a>", pattern="yes", full=True, tag="a", ignore_case=True) == 1
    assert score("regex", "a" * 200 + "b", pattern=r"(a|aa)+$") == 0
    with pytest.raises(gh.UsageError, match=r"'\(' is not valid"):
        gh.get_reward("regex", pattern="(")


@pytest.mark.parametrize(
    ("reply", "answer", "options", "expected"),
    [
        ("3 + 4 = 7.", 7, {}, 1),
        ("7, or perhaps 8", 7, {}, 0),
        ("$1,234.50", "1234.5", {}, 1),
        ("1,2,3", 3, {}, 1),
        ("3/4", 0.75, {}, 1),
        (r"\frac{1}{2}", 0.5, {}, 1),
        (r"\boxed{1{,}000}", 1000, {}, 1),
        ("\N{EN DASH}5", -5, {}, 1),
        ("1e-7", 1e-7, {}, 1),
        (".5", "1/2", {}, 1),
        ("x = \N{MINUS SIGN}5", -5, {}, 1),
        ("-$5", -5, {}, 1),
        ("x = -5", 5, {}, 0),
        ("pages 3-5", 5, {}, 1),
        ("50%", "50%", {}, 1),
        ("100000000000000000001", 10**20, {}, 0),
        ("3.14", 3.15, {"tolerance": 0.01}, 1),
        ("102", 100, {"relative": 0.01}, 0),
        ("101", 100, {"relative": 0.01}, 1),
        ("<a>1</a> 2", 1, {"tag": "a"}, 1),
        *((reply, 1, {}, 0) for reply in ("1/0", "1e999999999", "9" * 10_000, "one", "")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_numeric(reply, answer, options, expected):
    assert score("numeric", reply, answer, **options) == expected


@pytest.mark.parametrize("name", ["numeric", "contains", "math"])
def test_a_task_without_an_answer_is_an_error_and_not_a_zero(name):
    with pytest.raises(ValueError, match="has no answer"):
        score(name, "1")


def test_math():
    equal = gh.get_reward("math", seconds=2)
    cases = [
        (r"So $\boxed{\frac{1}{2}}$.", "0.5", 1),
        ("$9^{9^{9^9}} + 1$", "1", 0),
        ("It is $(x+1)^2$", "x^2+2x+1", 1),
        ("The answer is 3", 4, 0),
        ("", 4, 0),
        ("$0.00001$", 1e-5, 1),
        ("The answer is 4", 4, 1),
    ]
    assert [equal(episode(reply, answer)) for reply, answer, _ in cases] == [c[2] for c in cases]


def test_json_schema():
    fits = gh.get_reward("json-schema", schema=PERSON)
    cases = {
        '{"age": 3}': 1,
        '{"age": "3"}': 0,
        '{"age": NaN}': 0,
        '{"age": 3': 0,
        'Here: {"age": 3}': 0,
        "[" * 100_000: 0,
        f'{{"age": 3, "name": "{"a" * 80}b"}}': 0,
        '```json\n{"age": 3}\n```': 1,
    }
    assert [fits(episode(reply)) for reply in cases] == list(cases.values())


def test_json_schema_takes_the_tasks_schema_and_names_a_bad_one():
    fits = gh.get_reward("json-schema")
    assert fits(episode("[]", data={"schema": '{"type": "array"}'})) == 1
    with pytest.raises(LookupError, match=r"'other\.json' is not in the schema"):
        fits(episode("[]", data={"schema": {"$ref": "other.json"}}))
    with pytest.raises(gh.UsageError, match="'lst' is not valid"):
        gh.get_reward("json-schema", schema={"type": "lst"})


def test_length_is_dapos_soft_overlong_penalty():
    penalty = gh.get_reward("length", limit=100, buffer=40)
    lengths = ([10], [60], [70], [5, 90], [100], [300], [])
    found = [penalty(episode("", turn_tokens=tokens)) for tokens in lengths]
    assert found == [0, 0, -0.25, -0.75, -1, -1, 0]
    assert gh.get_reward("length")(episode("", turn_tokens=[45], token_limit=50)) == -0.5


def test_repetition():
    assert score("repetition", "one two three four five") == 0
    assert score("repetition", "a b c a b c a") == pytest.approx(-2 / 5)
    assert score("repetition", "no no yes", n=1) == pytest.approx(-1 / 3)
    assert score("repetition", "ha" * 600) < -0.9
    assert score("repetition", "好" * 100) < -0.9


@pytest.mark.parametrize(
    "text",
    [
        "First, I'll draw a (large) red circle; then a well-placed square.",
        "The radius is 40, so x = 50 - 40 and the left edge lies at 10px.",
        "Сначала нарисую красный круг, потом квадрат.",
        "先画一个红色的圆。然后画一个蓝色的方块。",
    ],
)
def test_words_are_legible(text):
    assert score("legibility", text) > 0.9


@pytest.mark.parametrize(
    "text",
    ["⟦§¤⟧ ∆∆ →→ ▓▓ }{][ ~~", "xkcdq zzzzzz q9$k2#x brtkl", "1 + 2 = 3 4 5", "the " * 40, ""],
)
def test_symbols_and_stammering_are_not(text):
    assert score("legibility", text) < 0.2


def test_legibility_reads_the_reasoning_and_not_the_answer():
    assert gh.get_reward("legibility")(episode("▓▓", reasoning="Plain words.")) == 1
    assert score("legibility", "Plain words. <svg ▓▓", before="<svg") == 1
    assert score("legibility", "```xml\n<svg words", before="<svg", empty=None) is None


@settings(max_examples=60)
@given(st.text(), st.sampled_from([1, 3000]))
def test_any_reply_gets_a_number(text, times):
    for name in ("contains", "numeric", "repetition", "legibility"):
        assert math.isfinite(score(name, text * times, answer=7))
