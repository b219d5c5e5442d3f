"""The check fails an environment whose reference solution cannot earn the reward on some task."""

import pytest

import grpohub as gh

BAD = "eval-77"


class Sums(gh.SingleTurnEnv):
    def tasks(self, split):
        start = 100 if split == "train" else 300
        return [gh.Task(f"{split}-{n}", f"Double {start + n}.", 2 * (start + n)) for n in range(90)]


def right(episode):
    return float(episode.reply == str(episode.task.answer))


def except_on_one(value):
    return lambda episode: value if episode.task.id == BAD else right(episode)


def check(**rewards):
    tables = {label: gh.Reward(function) for label, function in rewards.items()}
    return gh.check(type("Variant", (Sums,), {"rewards": tables}))


@pytest.mark.parametrize(
    ("value", "finding"), [(None, "unscored"), (0.0, "unrewarded"), (1.0, "unrewarded")]
)
def test_one_bad_task_is_named_with_its_reward(value, finding):
    with pytest.raises(AssertionError, match=f"fault gold-{finding}") as error:
        check(correct=except_on_one(value))
    assert f"1 of 180 tasks ('{BAD}')" in str(error.value)
    assert "reward 'correct'" in str(error.value)


def test_a_reward_for_the_format_does_not_hide_a_missed_answer():
    with pytest.raises(AssertionError, match=f"reward 'correct' on .*{BAD}"):
        check(correct=except_on_one(0.0), digits=lambda episode: 0.1 * episode.reply.isdigit())


def test_the_default_solve_need_not_earn_a_reward_for_the_format():
    assert check(correct=right, tags=lambda episode: 0.1 * ("<a>" in episode.reply)).findings == []


def test_with_only_penalties_solve_must_escape_them_or_beat_junk():
    assert check(wrong=lambda episode: except_on_one(1.0)(episode) - 1).findings == []
    with pytest.raises(AssertionError, match="gold-unrewarded"):
        check(wrong=lambda episode: except_on_one(0.0)(episode) - 1)


def test_a_judges_mistake_is_only_a_warning():
    def judge(episode, model="judge"):
        return right(episode) * (episode.task.id != "eval-7")

    (finding,) = check(judge=judge).findings
    assert (finding.name, finding.severity) == ("gold-unrewarded", "warning")


def test_a_worked_solution_must_be_earned_by_its_final_value():
    class Worked(Sums):
        rewards = {"whole": gh.Reward(right)}

        def tasks(self, split):
            tasks = super().tasks(split)[:12]
            return [gh.Task(t.id, t.prompt, f"{t.prompt}\n#### {t.answer}") for t in tasks]

    def same_value(episode):
        return float(episode.reply.partition("####")[2] == episode.task.answer.partition("####")[2])

    with pytest.raises(AssertionError, match=r"gold-unrewarded.*'whole'"):
        gh.check(Worked)
    Worked.rewards = {"marked": gh.Reward(same_value)}
    assert gh.check(Worked).faults == []


def test_bad_luck_is_no_fault():
    class Lottery(Sums):
        rewards = {"env": 1.0}

        def step(self, action):
            won = action == str(self.task.answer) and self.np_random.random() < 0.4
            return "", float(won), True, False, {}

    assert gh.check(Lottery).faults == []


@pytest.mark.parametrize(
    ("answer", "reply"),
    [(("b", "a"), "b"), ({"b", "a"}, "a"), ({9, 10}, "10"), ((1, 2), "(1, 2)"), (set(), None)],
)
def test_the_default_solve_gives_the_first_of_several_accepted_answers(answer, reply):
    env = Sums()
    env.reset(options={"task": gh.Task("1", "?", answer)})
    assert env.solve() == reply
