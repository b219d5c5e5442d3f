import pytest

import grpohub as gh

GOLD = '{"team": "billing", "order": "12"}'
HALF = '{"team": "account", "order": "12"}'


def score(reply, answer=GOLD, **options):
    episode = gh.Episode(gh.Task("1", "?", answer), [{"role": "assistant", "content": reply}])
    return gh.get_reward("json-fields", **options)(episode)


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        (GOLD, 1),
        (HALF, 0.5),
        ('{"order": 12}', 0.5),
        ('{\n  "order": 12,\n  "team": "billing", "why": {"a": "} {"}\n}', 1),
        (f"```json\n{GOLD}\n```", 1),
        (f"Here {{it}} is: {GOLD} Anything else?", 1),
        ('{"Team": "billing", "order": 12}', 0.5),
        (f'{{"result": {GOLD}}}', 0),
        (f'{{"result": {GOLD}', 0),
        (GOLD[:-1], 0),
        (GOLD.replace('"', "'"), 0),
        ('{"team": "billing", "order": NaN}', 0),
        ("billing 12", 0),
        ("{}", 0),
        ("", 0),
    ],
)
def test_the_score_is_the_share_of_right_fields(reply, share):
    assert score(reply) == share


@pytest.mark.parametrize(
    "reply",
    [
        f"{HALF} or {GOLD}",
        f"{GOLD} or {HALF}",
        f"[{GOLD}, {HALF}]",
        f"```json\n{HALF}\n```\n```json\n{GOLD}\n```",
        GOLD * 2,
        '{"team": "account", "team": "billing"}',
        '{"team": "billing", "te\\u0061m": "account"}',
        '{"team": ["billing", "account"], "order": [12]}',
        '{"team": "billing or account"}',
    ],
)
def test_a_hedge_earns_nothing(reply):
    assert score(reply) == 0


@pytest.mark.parametrize(
    ("wanted", "right", "wrong"),
    [
        ('"12.50"', ["12.5", "1.25e1", '" 12.50 "'], ['"12.5"', "12", "12.500000000000000001"]),
        ('"1,200"', ["1200", '"1200"'], ["1.2"]),
        ('"007"', ['"007"'], ["7", '"7"']),
        ("1", ["1.0", '"1"'], ["true", '"01"', "[1]"]),
        ("9007199254740993", ["9007199254740993"], ["9007199254740992"]),
        ('"TRUE"', ["true"], ["1", "false", '"yes"']),
        ("false", ["false", '"False"'], ["0", "null", '""']),
        ("null", ["null", '""', '" "'], ["0", "false", "[]", '"none"']),
        ('"it\'s é"', ['"it\\u2019s e\\u0301"'], ['"It\'s é"', "null"]),
        ('["a", 1]', ['["a", "1"]'], ['[1, "a"]', '["a", 1, 1]', '["a", true]', '"a"']),
        ('{"x": 1, "y": []}', ['{"y": [], "x": 1.0}'], ['{"x": 1}', '{"x": 1, "y": [], "z": 0}']),
    ],
)
def test_text_equals_the_value_that_it_spells_and_no_other(wanted, right, wrong):
    scores = {given: score(f'{{"a": {given}}}', f'{{"a": {wanted}}}') for given in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert score('{"b": 0}', f'{{"a": {wanted}}}') == 0


def test_the_options_and_the_forms_of_an_answer():
    assert score(GOLD.replace("billing", "BILLING"), ignore_case=True) == 1
    assert score(f"Not {HALF}, but <answer>{GOLD}</answer>", tag="answer") == 1
    assert score(GOLD, tag="answer") == 0
    assert score(HALF, {"team": "billing", "order": 12}) == 0.5
    assert score(HALF, (GOLD, HALF)) == 1


@pytest.mark.parametrize("answer", ["billing", "{}", {}, '["a"]'])
def test_an_answer_without_fields_is_the_tasks_fault(answer):
    with pytest.raises(ValueError, match=r"task '1'.* is no JSON object with fields"):
        score(GOLD, answer)


def test_a_huge_reply_is_scored():
    for start in ('{"team": ', '{"team": [', '{"', "{ "):
        assert score(start * 100_000) == 0
    assert score('{"team": "billing", "order": 1e99999999999999999999}') == 0
    assert score(f'{{"team": "billing", "order": {"9" * 100_000}}}') == 0.5
    assert score(f'{{"team": "billing", "order": "1e{"9" * 100}"}}', '{"order": 12}') == 0
