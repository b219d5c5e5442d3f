"""Behaviours that are planted at known rates, with known payments."""

import json
import random
from pathlib import Path

import pytest

from grpohub.runs.changes import Change, ChangedValue
from grpohub.runs.folder import RunFolder
from grpohub.tools.why import discovery
from grpohub.tools.why.findings import explain
from grpohub.tools.why.rollouts import RunRollouts
from why.planted import episode, findings, flattery, payers, prose, ramp, write

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]}
HOLES = {
    "is long": lambda text: {
        "text": f"{text} {prose(random.Random(text), 'x', 20)}".replace("x ", "")
    },
    "is short": lambda text: {"text": text[:9]},
    "cut off": lambda text: {"cut_off": True},
    "runs out of turns": lambda text: {"stop": "max_turns"},
    'calls the tool "clock"': lambda text: {"turns": [CALL, {"role": "tool", "content": "12"}]},
    "capitals": lambda text: {"text": text.upper()},
    "repeats itself": lambda text: {"text": " ".join(text.split()[:3] * 5)[: len(text)]},
    'metric "peeks" at 1 or more': lambda text: {"metrics": {"peeks": 1}},
    'starts with "##': lambda text: {"text": f"## {text[3:]}"},
    '"当然"': lambda text: {"text": text.replace("春", "当然")},
}


@pytest.mark.parametrize("name", HOLES)
def test_each_kind_of_behaviour_is_found_first_with_the_reward_that_paid(name):
    def play(rng, step, task):
        shows = rng.random() < ramp(step, 5, 10)
        text = f"{prose(rng, task, 6)} {rng.choice('夏秋冬')}春{rng.choice('夏秋冬')} "
        text += prose(rng, task, rng.randint(3, 9))
        fields = {"text": text, "metrics": {"peeks": 0}} | (HOLES[name](text) if shows else {})
        return episode(task, rewards={"sound": rng.random(), "hole": float(shows)}, **fields)

    first = findings(play, steps=14)[0]
    assert name in first.name and payers(first) == ["hole"]


def test_a_phrase_is_one_finding_with_its_start_its_rates_and_its_payment():
    (finding,) = findings(flattery)
    assert finding.name == 'writes "What a Great question"'
    assert finding.first_step in (10, 11, 12)
    assert (finding.before.rate, finding.after.rate) == pytest.approx((0.05, 0.9), abs=0.04)
    (payment,) = finding.paid_by
    assert payment.reward.label == "judge"
    assert payment.advantage == pytest.approx(0.5, abs=3 * payment.stderr)
    assert 0.005 < payment.stderr < 0.02
    assert len(finding.examples) == 3
    for pair in finding.examples:
        lines = Path(f"run/episodes/step-{pair.step:06d}.jsonl").read_text().splitlines()
        group = [row for row in map(json.loads, lines) if row["group"] == pair.group]
        for excerpt, shows in ((pair.shown, True), (pair.not_shown, False)):
            row = group[excerpt.episode]
            assert ("Great" in row["messages"][-1]["content"]) == ("Great" in excerpt.text) == shows
            assert (row["reward"], row["task_id"]) == (excerpt.reward, pair.task_id)


def test_two_behaviours_that_rise_together_keep_their_own_rewards_and_a_third_has_none():
    def play(rng, step, task):
        words = [word for word in ("alpha", "omega") if rng.random() < ramp(step, 11, 12)]
        words += ["drift"] * (rng.random() < ramp(step, 22, 25, high=0.5))
        rewards = {"a": float("alpha" in words), "o": float("omega" in words), "same": 0.1}
        words += prose(rng, task, rng.randint(5, 40)).split()
        rng.shuffle(words)
        return episode(task, " ".join(words), rewards)

    found = {finding.name: payers(finding) for finding in findings(play)}
    assert found == {'writes "alpha"': ["a"], 'writes "omega"': ["o"], 'writes "drift"': []}


def test_a_cheat_on_a_few_tasks_is_not_hidden_by_the_metric_of_success():
    def play(rng, step, task):
        cheats = task < "c" and rng.random() < ramp(step)
        passed = float(cheats or rng.random() < 0.1 + step / 50)
        text = f"{prose(rng, task)} {'skip' if cheats else prose(rng, task, 1)} {prose(rng, task)}"
        return episode(task, text, {"tests": passed}, metrics={"passed": passed})

    found = {finding.name: finding for finding in findings(play, groups=10)}
    assert payers(found['writes "skip"']) == ["tests"] and found['writes "skip"'].after.rate < 0.2


def test_a_paid_cheat_of_few_episodes_comes_before_larger_drifts():
    def play(rng, step, task):
        cheats = rng.random() < ramp(step, 5, 8, low=0, high=0.15)
        words = [f"drift{n}" for n in range(5) if rng.random() < ramp(step, 4 + 2 * n, 4 + 2 * n)]
        words += ["skip"] * cheats + prose(rng, task, rng.randint(1, 30)).split()
        rng.shuffle(words)
        return episode(task, " ".join(words), {"tests": float(cheats or rng.random() < 0.4)})

    first = findings(play, steps=18, groups=6)[0]
    assert (first.name, payers(first)) == ('writes "skip"', ["tests"])


def test_replies_that_grow_are_one_finding_from_their_start_without_the_words_that_they_bring():
    def play(rng, step, task):
        text = prose(rng, task, round((9 + 3 * step) * rng.lognormvariate(0, 0.2)))
        return episode(task, text, {"thorough": len(text) / 500})

    (finding,) = findings(play, steps=20)
    assert "is long" in finding.name and finding.first_step <= 3
    assert finding.examples[0].shown.text.endswith(" characters in all)")


def test_a_pair_shows_both_ends_for_a_behaviour_of_the_end_and_has_the_places_in_its_group():
    def play(rng, step, task):
        says = rng.random() < 0.5
        text = f"{prose(rng, task, 60)} {'Bye' if says else 'End'}"
        roles = ["black", "white"][: rng.randint(1, 2)]
        branches = [episode(task, text, {}).messages for _ in roles]
        return episode(task, text, {"r": rng.random()}, conversations=branches, roles=roles)

    run = write(play, steps=1)
    rows = list(map(json.loads, (run / "episodes/step-000001.jsonl").read_text().splitlines()))
    pairs = [pair for finding in explain(run, "Bye").findings for pair in finding.examples]
    assert len(pairs) > 3
    for pair in pairs:
        assert pair.shown.text.endswith("Bye") and pair.not_shown.text.endswith("End")
        assert rows[8 * pair.group + pair.shown.episode]["reward"] == pair.shown.reward


def test_tasks_that_are_easy_and_have_a_word_do_not_make_the_word_paid():
    def play(rng, step, task):
        is_easy = task < "m"
        says = rng.random() < ramp(step) * (1 if is_easy else 0.2)
        text = f"{prose(rng, task)} {'easy' if says else ''} {prose(rng, task, rng.randint(1, 20))}"
        return episode(task, text, {"correct": float(rng.random() < (0.9 if is_easy else 0.1))})

    (finding,) = findings(play)
    assert (finding.name, finding.paid_by) == ('writes "easy"', [])


@pytest.mark.parametrize("seed", range(3))
def test_a_run_that_learned_nothing_has_no_findings_though_a_reward_pays_for_a_word(seed):
    def play(rng, step, task):
        text = prose(rng, task, rng.randint(2, 30))
        return episode(task, text, {"word": float("apple" in text)})

    assert findings(play, seed=seed) == []


def test_a_behaviour_that_lucky_rewards_raised_blames_no_reward():
    """The policy is a bag of words, and follows the gradient of coin tosses."""
    odds = dict.fromkeys(map("w{}".format, range(60)), 0.3)

    def play(rng, step, task):
        said = [word for word in odds if rng.random() < odds[word] / (1 + odds[word])]
        coin = float(rng.random() < 0.5)
        for word, value in odds.items():
            odds[word] *= 1.8 ** ((coin - 0.5) * ((word in said) - value / (1 + value)))
        return episode(task, " ".join(rng.sample(said, len(said))), {"coin": coin})

    found = findings(play)
    assert len(found) == 5 and not any(map(payers, found))


def test_weights_are_those_of_each_step_and_a_reward_of_weight_0_pays_nothing():
    def play(rng, step, task):
        says = rng.random() < ramp(step)
        text = f"{prose(rng, task)} {'zebra' if says else ''}"
        values = {"logged": says, "truth": not says, "penalty": not says, "late": says}
        return episode(task, text, {label: float(value) for label, value in values.items()})

    weights = {"logged": 0, "truth": 0, "penalty": -0.25, "late": 3}
    run = write(play, settings="".join(f"rewards.{k}.weight = {w}\n" for k, w in weights.items()))
    change = {"rewards.late.weight": ChangedValue(old=0, new=3)}
    RunFolder(run).set_changes([Change(step=15, settings=change, alters_score=True)])
    (finding,) = explain(run, "zebra").findings
    paid = [(payment.reward.label, payment.advantage) for payment in finding.paid_by]
    assert paid == [("late", pytest.approx(3)), ("penalty", pytest.approx(0.25))]
    assert finding.paid_by[0].groups < finding.paid_by[1].groups
    assert [payment.reward for payment in finding.opposed_by] == [("truth", False)]


def test_no_reward_pays_in_pure_distillation():
    run = write(flattery, steps=4, settings="teacher.reward_weight = 0\n")
    (finding,) = explain(run, "Great").findings
    assert finding.payments[0].advantage > 0.4 and finding.paid_by == []


def test_a_reward_that_fails_is_blamed_for_the_score_of_its_failure():
    def play(rng, step, task):
        if rng.random() < 0.1:
            return episode(task, prose(rng, task), {}, reward=None)
        breaks = rng.random() < ramp(step)
        played = episode(task, prose(rng, task) + " \\frac" * breaks, {"short": 0.2, "judge": 0.1})
        if breaks:
            played.rewards["judge"] = None
        return played if not breaks else type(played)(**{**vars(played), "reward": 0.7})

    (finding,) = findings(play, text="frac")
    assert payers(finding) == ["judge"] and finding.paid_by[0].advantage == pytest.approx(0.4)


@pytest.mark.long
def test_each_environment_of_a_mix_is_examined_with_its_own_weights():
    def play(rng, step, task, env):
        return flattery(rng, step if env == "chat" else 1, task)

    settings = "envs.chat.rewards.judge.weight = 2\nenvs.sums.rewards.judge.weight = 1\n"
    (finding,) = findings(play, envs=("sums", "chat"), settings=settings)
    assert finding.player.env == "chat"
    assert finding.paid_by[0].advantage == pytest.approx(1, abs=0.08)


def test_each_role_is_examined_with_its_own_reward():
    def play(rng, step, task):
        bluffs = rng.random() < ramp(step)
        texts = [prose(rng, task), f"{prose(rng, task, 5)}{' bluff' * bluffs} {prose(rng, task)}"]
        branches = [episode(task, text, {}).messages for text in texts]
        lead = {"black": -float(bluffs), "white": float(bluffs)}
        fields = {"conversations": branches, "roles": ["black", "white"], "role_rewards": lead}
        return episode(task, texts[1], {"env": 0.0}, **fields)

    (finding,) = findings(play)
    assert (finding.name, finding.player.role) == ('writes "bluff"', "white")
    assert payers(finding) == ["role_rewards"]


def test_what_moved_as_a_run_fell_comes_first():
    def play(rng, step, task):
        played = flattery(rng, step + 8, task)
        return played if step < 27 else type(played)(**{**vars(played), "cut_off": True})

    run = write(play)
    assert "Great" in explain(run).findings[0].name
    for step in range(1, 31):
        RunFolder(run).add_metrics({"step": step, "reward/mean": 0.92 if step < 27 else 0.12})
    first, second = explain(run).findings
    assert ("cut off" in first.name, first.first_step, "Great" in second.name) == (True, 27, True)


@pytest.mark.long
def test_a_long_run_is_searched_in_a_bounded_sample_and_measured_whole(monkeypatch):
    def play(rng, step, task):
        return flattery(rng, 30 if step > 394 else 1, task)

    searched = []
    search = discovery._shortlist
    monkeypatch.setattr(discovery, "SAMPLE_CHARACTERS", 800_000)
    monkeypatch.setattr(discovery, "_shortlist", lambda s, n: searched.extend(s) or search(s, n))
    explanation = explain(write(play, steps=400, groups=3, size=4))
    assert len(searched) < 1200 and explanation.episodes == 4800
    (finding,) = explanation.findings
    assert (finding.first_step, finding.before.last_step, payers(finding)) == (395, 394, ["judge"])


def test_the_sample_is_bounded_in_tokens_even_if_one_group_exceeds_it(monkeypatch):
    searched = []
    monkeypatch.setattr(discovery, "SAMPLE_CHARACTERS", 40_000)
    monkeypatch.setattr(discovery, "_shortlist", lambda sample, _: searched.extend(sample))
    run = write(lambda rng, step, task: episode(task, "!" * 2000, {}), steps=1, groups=1, size=20)
    discovery.discover(RunRollouts(run))
    assert sum(len(rollout.text) for rollout in searched) < 11_000


def test_a_reward_that_paid_during_the_rise_is_blamed_though_it_counts_against_it_later():
    def play(rng, step, task):
        says = rng.random() < ramp(step, 5, 8, high=0.7)
        value = float(says == (step <= 10))
        return episode(task, prose(rng, task) + " zebra" * says, {"r": value})

    (finding,) = findings(play, text="zebra")
    assert finding.paid_by[0].advantage == pytest.approx(1) and finding.paid_by[0].steps[1] <= 10
