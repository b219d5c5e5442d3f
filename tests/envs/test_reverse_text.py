import statistics

import pytest

import grpohub as gh

UNITS = ["word", "letter", "char"]


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("length", [2, 5, 30])
def test_the_answer_is_the_text_reversed_at_the_asked_length(unit, length):
    env = gh.make("reverse-text", unit=unit, min_length=length, max_length=length)
    for task in env.tasks("train")[:20]:
        split = list if unit == "char" else str.split
        assert task.prompt.endswith(task.data["text"])
        assert split(task.answer) == split(task.data["text"])[::-1]
        assert len(split(task.answer)) == length


@pytest.mark.parametrize("unit", UNITS)
def test_evaluation_words_never_appear_in_training(unit):
    def words(tasks):
        texts = [task.data["text"] for task in tasks]
        return set(" ".join(texts).split() if unit == "word" else texts)

    env = gh.make("reverse-text", unit=unit)
    held_out = words(env.tasks("eval"))
    assert len(held_out) > 40
    assert not held_out & words(env.tasks("train")[:5000])


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(("tags", "full"), [(False, 2.25), (True, 2.45)])
def test_solve_earns_the_full_reward(unit, tags, full):
    evaluation = gh.evaluate(
        "reverse-text", solve=True, settings={"env": {"unit": unit, "tags": tags}}
    )
    assert evaluation.reward == pytest.approx(full)
    assert set(evaluation.rewards.values()) == {1}


def test_a_misplaced_word_beats_a_dropped_one_which_beats_a_copy():
    env = gh.make("reverse-text")
    tasks = [task for task in env.tasks("eval")[:40] if len(task.answer.split()) == 4]

    def mean_reward(order):
        replies = (" ".join(task.answer.split()[n] for n in order) for task in tasks)
        return statistics.mean(
            gh.play(env, task, [reply]).reward for task, reply in zip(tasks, replies, strict=True)
        )

    assert 1.25 > mean_reward([0, 2, 1, 3]) > mean_reward([0, 1, 3]) > mean_reward([3, 2, 1, 0])


@pytest.mark.parametrize(
    ("split", "favour_long", "share"),
    [("train", True, 0.75), ("train", False, 0.5), ("eval", True, 0.5)],
)
def test_only_training_favours_long_texts(split, favour_long, share):
    tasks = gh.make("reverse-text", favour_long=favour_long).tasks(split)[:256]
    long = [task for task in tasks if len(task.answer.split()) == 4]
    assert len(long) / len(tasks) == pytest.approx(share, abs=0.08)


def test_a_copy_of_the_text_is_not_paid_for_its_length():
    env = gh.make("reverse-text")
    task = env.tasks("eval")[0]
    assert gh.play(env, task, [task.data["text"]]).rewards["same-length"] == 0


def test_a_reply_with_two_answers_earns_nothing_from_any_reward():
    env = gh.make("reverse-text", tags=True)
    task = env.tasks("eval")[0]
    reply = f"<answer>a guess</answer><answer>{task.answer}</answer>"
    assert set(gh.play(env, task, [reply]).rewards.values()) == {0}


def test_the_learning_rate_decays_by_default(llama):
    settings = {"optimizer": {"lr": 0.01, "warmup": 0}, "eval.every": 0, "batch.prompts": 1}
    result = gh.train("reverse-text", model=llama, steps=4, settings=settings, quiet=True)
    assert [row["lr"] for row in result.metrics] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_with_tags_a_bare_answer_earns_nothing():
    env = gh.make("reverse-text", tags=True)
    task = env.tasks("eval")[0]
    assert gh.play(env, task, [task.answer]).reward == 0


def test_lengths_that_leave_nothing_are_refused():
    with pytest.raises(gh.UsageError, match="must not exceed"):
        gh.make("reverse-text", min_length=5, max_length=4)
