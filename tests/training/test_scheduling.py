"""Which episodes share the sampler's batches, and which wait for each other."""

import threading

import pytest

import grpohub as gh
import tiny
from grpohub.backends.local.sampling.engine import Engine
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Request
from letters import Letters

NO_EVAL = {"eval.every": 0}


@pytest.fixture
def submitted(monkeypatch):
    """The size of each batch of requests that the sampler is given."""
    sizes = []
    submit = LocalSampler.submit

    def counted(self, requests):
        sizes.append(len(requests))
        return submit(self, requests)

    monkeypatch.setattr(LocalSampler, "submit", counted)
    return sizes


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "no-cache"])
def test_a_short_request_that_arrives_late_equals_one_sampled_alone(name, folder_of):
    sampler = LocalSampler(tiny.load_policy(name, folder_of))
    long = Request(ModelInput([5, 6, 7]), 30, 1.0, 0, frozenset())
    first = Request(ModelInput([8, 9, 10]), 2, 1.0, 1, frozenset())
    late = Request(ModelInput([5, 6, 11, 12]), 3, 1.0, 2, frozenset())
    expected = [sampler.sample([request])[0].ids for request in (long, late)]
    sampler.release_memory()

    long_future, first_future = sampler.submit([long, first])
    assert not first_future.done()
    sampler.wait(first_future)
    assert not long_future.done()
    (late_future,) = sampler.submit([late])
    late_ids = sampler.wait(late_future).ids
    # Only a model without any usable cache makes a new request wait for the running batch.
    assert long_future.done() == (name == "no-cache")
    assert [sampler.wait(long_future).ids, late_ids] == expected


def test_without_overlap_a_weight_sync_lets_requests_finish_under_the_old_weights(folder_of):
    policy = tiny.load_policy("llama", folder_of)
    sampler = LocalSampler(policy)
    request = Request(ModelInput([5, 6, 7]), 10, 1.0, 0, frozenset())
    (expected,) = sampler.sample([request])
    (running,) = sampler.submit([request])
    tiny.nudge(policy, 0.5)
    policy.version = 1
    sampler.sync_weights(policy.weights())
    assert (running.result(0).ids, running.result(0).versions) == (expected.ids, [0] * 10)
    assert sampler.sample([request])[0].versions == [1] * 10


def test_the_environments_of_a_mix_share_each_batch_in_training_and_evaluation(train, submitted):
    train([Letters, type("Other", (Letters,), {})], steps=1)
    assert submitted == [8, 8, 32, 32, 8, 8]


def test_outside_lockstep_a_short_reply_does_not_wait_for_a_long_one(train, monkeypatch):
    """The sampler goes on with the long replies only once a short episode has ended."""
    short_episode_ended = threading.Event()
    step = Engine.step

    class Short(Letters):
        max_turns = 1

        def close(self):
            if hasattr(self, "has_stepped"):
                short_episode_ended.set()

        def step(self, action):
            self.has_stepped = True
            return super().step(action)

    class Long(Letters):
        max_turns = 1
        defaults = {**Letters.defaults, "sampling.max_tokens": 50}

    def pausing_step(engine):
        finished = step(engine)
        if any(len(row.logprobs) == 50 for row in finished):
            assert short_episode_ended.wait(30)
        return finished

    monkeypatch.setattr(Engine, "step", pausing_step)
    result = train([Short, Long], steps=1, settings={**NO_EVAL, "rollout.lockstep": False})
    assert result.metrics[0]["env/Long/episodes/tokens"] > 25


class OneInSix(Letters):
    """Only every sixth task has rewards that differ."""

    max_turns = 1

    def tasks(self, split):
        return [gh.Task(str(n), "hello") for n in range(3000)]

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, sum(map(ord, action)) * (int(self.task.id) % 6 == 0), *rest


@pytest.mark.parametrize("lockstep", [True, False])
def test_a_refill_takes_tasks_in_order_until_the_batch_is_full_in_few_waves(
    lockstep, train, submitted, read_lines
):
    settings = {**NO_EVAL, "rollout.lockstep": lockstep, "sampling.max_rows": 256}
    batch = {"prompts": 6, "group_size": 2, "refill": True, "max_refills": 50}
    result = train(OneInSix, steps=4, settings={**settings, "batch": batch})
    waves = len(submitted)
    steps = [
        [line["task_id"] for line in read_lines(file)[::2]]
        for file in sorted(result.path.glob("episodes/*"))
    ]
    used = [task for tasks in steps for task in tasks]
    batch = {"prompts": len(used), "group_size": 2}
    plain = train(OneInSix, steps=1, settings={**settings, "batch": batch})
    in_order = read_lines(plain.path / "episodes/step-000001.jsonl")[::2]
    assert used == [line["task_id"] for line in in_order]
    for tasks in steps:
        assert sum(int(task) % 6 == 0 for task in tasks) == 6 and int(tasks[-1]) % 6 == 0
    assert sum(row["groups/surplus"] for row in result.metrics) > 0
    # Replacing only the dropped groups takes about 14 waves a step at this keep rate.
    assert not lockstep or waves <= 4 * 5


def test_a_run_with_surplus_groups_resumes_exactly(train):
    settings = {**NO_EVAL, "batch": {"group_size": 2, "refill": True, "max_refills": 50}}
    whole = train(OneInSix, steps=6, settings=settings)
    stop = next(row["step"] for row in whole.metrics[:-1] if row["groups/surplus"])
    train(OneInSix, steps=stop, out="run", settings=settings)
    resumed = train(OneInSix, steps=6, out="run", resume=True)
    weights = [(r.checkpoint / "adapter_model.safetensors").read_bytes() for r in (whole, resumed)]
    assert weights[0] == weights[1]
