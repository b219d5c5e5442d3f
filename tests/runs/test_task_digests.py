"""The digest of a split's tasks: what it notices, what it ignores, and how many it builds."""

import uuid
from fractions import Fraction

import numpy as np
import pytest

import grpohub as gh
from grpohub.app import task_digests
from grpohub.rollout.tasks import Split


def record(env):
    return task_digests.tasks_record(env, "train", Split(env, "train"))


def record_of(make_tasks):
    class Given(gh.SingleTurnEnv):
        def tasks(self, split):
            return make_tasks()

    return record(Given())


def sums(count=500):
    return [gh.Task(str(n), f"{n} + 1?", str(n + 1), {"tests": [n]}) for n in range(count)]


@pytest.mark.parametrize("field", ["id", "prompt", "answer", "data"])
def test_one_changed_field_of_one_task_in_a_list_shows(field):
    tasks = sums()
    tasks[3] = gh.Task(**{**vars(tasks[3]), field: {"tests": []} if field == "data" else "other"})
    assert record_of(lambda: tasks) != record_of(sums)


def test_another_order_shows():
    assert record_of(lambda: sums()[::-1]) != record_of(sums)


def test_the_digest_is_the_one_that_stored_runs_have():
    data = {"set": {"b", "a"}, "bytes": b"1", "array": np.arange(2), "object": object()}
    tasks = [gh.Task("1", [{"role": "user", "content": "Half?"}], Fraction(1, 2), data)]
    assert record_of(lambda: tasks).digest == "4213e488231e1d435ba888a72f9487dc"


def test_values_that_json_cannot_hold_are_no_error_and_the_prompt_still_counts():
    loop = {1: "a number", "and": "a text as keys"}
    loop["itself"] = loop
    first = record_of(lambda: [gh.Task("1", "One?", data=loop)])
    assert first != record_of(lambda: [gh.Task("1", "Two?", data=loop)])


def test_a_billion_lazy_tasks_cost_a_sample():
    built = []

    def lazy(wording):
        def make(number):
            built.append(number)
            return gh.Task(str(number), wording.format(number))

        return record_of(lambda: gh.LazyTasks(10**9, make))

    first = lazy("Say {}.")
    assert len(built) < 100
    assert first == lazy("Say {}.") != lazy("Write {}.")


def test_a_large_object_that_all_tasks_hold_is_not_hashed_for_each(monkeypatch):
    monkeypatch.setattr(task_digests, "MAX_HASHED_BYTES", 10_000)
    reads = []

    class Corpus(set):
        def __iter__(self):
            reads.append(self)
            return iter(["x" * 1000])

    record_of(lambda: [gh.Task(str(n), "Find it.", data={"in": Corpus()}) for n in range(1000)])
    assert len(reads) < 20


def test_tasks_that_are_made_up_anew_for_each_call_are_not_recorded():
    assert record_of(lambda: [gh.Task(uuid.uuid4().hex, "Say something.")]) is None


def test_any_one_row_of_a_dataset_shows():
    rows = [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(200)]

    def both_splits(rows):
        env = gh.make("dataset", rows=rows)
        return [task_digests.tasks_record(env, s, Split(env, s)) for s in ("train", "eval")]

    original = both_splits(rows)
    assert both_splits([dict(row) for row in rows]) == original
    for n in range(100, 106):
        assert both_splits([*rows[:n], {**rows[n], "answer": "0"}, *rows[n + 1 :]]) != original
