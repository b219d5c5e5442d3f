import pytest

import grpohub as gh
from countup import Countup
from grpohub.rollout.tasks import Split, TaskOrder, held_out, warn_of_overlap


def offering(tasks):
    return type("Variant", (Countup,), {"tasks": lambda self, split: tasks})()


def order(seed, count):
    tasks = TaskOrder(Split(Countup(), "train"), seed, "countup")
    return [int(tasks.task(number).task.id) for number in range(count)]


def test_each_epoch_is_a_new_shuffle_of_every_task():
    ids = order(0, 160)
    assert sorted(ids[:80]) == sorted(ids[80:]) == list(range(80))
    assert ids[:80] != ids[80:]
    assert ids == order(0, 160) != order(1, 160)


def test_a_huge_lazy_split_is_never_listed():
    class Endless:
        def __len__(self):
            return 10**15

        def __getitem__(self, index):
            return gh.Task(str(index), "?")

    split = Split(offering(Endless()), "train")
    assert int(TaskOrder(split, 0, "x").task(0).task.id) > 10**9
    assert len(held_out(split, 5, 0, "x")) == 5


def test_held_out_tasks_do_not_depend_on_the_seed():
    first, second = (held_out(Split(Countup(), "eval"), 5, seed, "x") for seed in (0, 1))
    assert [draw.task for draw in first] == [draw.task for draw in second]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [([], "eval.every=0"), (iter([]), "must return a sequence"), (["text"], "grpohub.Task values")],
)
def test_bad_tasks_are_refused(tasks, message):
    with pytest.raises(gh.UsageError, match=message):
        Split(offering(tasks), "eval")


def test_evaluating_on_training_tasks_is_warned_of(caplog):
    warn_of_overlap(Split(Countup(), "train"), held_out(Split(Countup(), "eval"), 5, 0, "x"))
    assert not caplog.text
    warn_of_overlap(Split(Countup(), "train"), held_out(Split(Countup(), "train"), 5, 0, "x"))
    assert "5 evaluation tasks" in caplog.text
