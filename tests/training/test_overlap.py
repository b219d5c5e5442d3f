import asyncio
import statistics
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import grpohub as gh
import tiny
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.backends.local.sampling.engine import Engine
from grpohub.backends.local.sampling.local import LocalSampler
from letters import Letters

OVERLAP = {"sampling.overlap": True, "sampling.max_kl": 9, "eval.every": 0}
PATIENCE = 30


def tasks_of(run, read_lines):
    files = sorted(Path(run).glob("episodes/*"))
    return [[line["task_id"] for line in read_lines(file)[::8]] for file in files]


async def until(event):
    while not event.is_set():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.long
def test_reward_rises_with_overlap(device, train):
    # Timing decides which weights sample a batch, so each run takes another course.
    result = train(steps=70, settings={**OVERLAP, "device": device, "eval.every": 15})
    rewards = [row["reward/mean"] for row in result.metrics[1:]]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.3


@pytest.mark.parametrize(("lag", "minibatches"), [(None, 1), (3, 1), (5, 2)])
def test_the_lag_is_a_bound_and_each_reply_names_its_weights(lag, minibatches, train, read_lines):
    settings = {**OVERLAP, "algorithm.minibatches": minibatches, "rollout.lockstep": False}
    result = train(steps=8, settings=settings | ({"sampling.lag": lag} if lag else {}))
    for row in result.metrics:
        episodes = read_lines(result.path / f"episodes/step-{row['step']:06d}.jsonl")
        assert all(
            len(e["versions"]) == 2 and sorted(e["versions"]) == e["versions"] for e in episodes
        )
        oldest = min(episode["versions"][0] for episode in episodes)
        assert row["staleness/lag"] == (row["step"] - 1) * minibatches - oldest <= (lag or 1)
        assert max(row["time/learner_wait"], row["time/sampler_wait"]) < row["time/step"]
    assert max(row["staleness/lag"] for row in result.metrics) > 0


def test_a_step_ends_beside_a_long_reply_whose_line_has_each_tokens_version(
    train, monkeypatch, read_lines
):
    """The second batch's replies get a few tokens, and no more until the first update is synced."""
    step, submit, backward = LocalSampler._step, LocalSampler.submit, GradientAccumulator.backward
    long_replies_began = threading.Event()

    class OneTurn(Letters):
        max_turns = 1

    def longer_after_the_first_batch(self, requests):
        lengths = [2 if request.group < 2 else 20 for request in requests]
        pairs = zip(requests, lengths, strict=True)
        return submit(self, [replace(r, max_tokens=n, stop_ids=frozenset()) for r, n in pairs])

    def halting_step(self):
        lengths = {row.request.max_tokens for row in self._in_engine}
        if self.version == 0 and lengths == {20} and long_replies_began.is_set():
            time.sleep(0.001)
            return
        step(self)
        if 20 in lengths:
            long_replies_began.set()

    def later_backward(self, *arguments):
        assert long_replies_began.wait(PATIENCE)
        return backward(self, *arguments)

    monkeypatch.setattr(LocalSampler, "submit", longer_after_the_first_batch)
    monkeypatch.setattr(LocalSampler, "_step", halting_step)
    monkeypatch.setattr(GradientAccumulator, "backward", later_backward)
    settings = {**OVERLAP, "batch.prompts": 2, "lora.rank": 0, "sampling.max_tokens": 20}
    result = train(OneTurn, steps=2, settings=settings)
    first, second = (read_lines(file) for file in sorted(result.path.glob("episodes/*")))
    assert all(line["versions"] == [0] and "version_tokens" not in line for line in first)
    mixed = [line for line in second if "version_tokens" in line]
    assert mixed and [row["staleness/lag"] for row in result.metrics] == [0, 1]
    for line in mixed:
        (((old, before), (new, after)),) = line["version_tokens"]
        assert (line["versions"], old, new, before + after) == ([0], 0, 1, 20)


def test_the_next_batch_is_rolled_out_during_an_update(train, monkeypatch, read_lines):
    learning, stepped, backward = threading.Event(), threading.Event(), GradientAccumulator.backward
    second = []

    class Waiting(Letters):
        async def step(self, action):
            if self.task.id in second:
                await until(learning)
                stepped.set()
            return super().step(action)

    def waiting_backward(self, *arguments):
        learning.set()
        assert stepped.wait(PATIENCE)
        return backward(self, *arguments)

    plain = tasks_of(train(Waiting, steps=2, settings={"eval.every": 0}).path, read_lines)
    second += plain[1]
    monkeypatch.setattr(GradientAccumulator, "backward", waiting_backward)
    assert tasks_of(train(Waiting, steps=2, settings=OVERLAP).path, read_lines) == plain


def test_without_lockstep_a_stuck_episode_holds_up_no_turn_score_environment_or_batch(train):
    """It goes on only when every group but its own has been scored."""
    others_scored, scored, stuck = threading.Event(), [], []

    @gh.group_reward
    def count(episodes):
        scored.append(1)
        if len(scored) == 7:
            others_scored.set()
        return list(range(len(episodes)))

    class Slow(Letters):
        rewards = {"count": gh.Reward(count)}

        async def step(self, action):
            if not stuck:
                stuck.append(self)
                await until(others_scored)
            return super().step(action)

    class Quick(Letters):
        rewards = Slow.rewards

    settings = {**OVERLAP, "rollout.lockstep": False, "rollout.timeout": PATIENCE}
    result = train([Slow, Quick], steps=2, settings=settings)
    assert [row["reward/unscored"] for row in result.metrics] == [0, 0]


def test_the_limit_on_episodes_in_flight_holds_across_batches(train):
    running, counts = set(), []

    class Counted(Letters):
        def reset(self, **arguments):
            running.add(self)
            counts.append(len(running))
            return super().reset(**arguments)

        def close(self):
            running.discard(self)

    train(Counted, steps=4, settings={**OVERLAP, "sampling.lag": 3, "rollout.concurrency": 12})
    assert (len(counts), max(counts), running) == (1 + 4 * 32, 12, set())


@pytest.mark.parametrize("refill", [False, True])
@pytest.mark.long
def test_a_stop_closes_what_is_in_flight_and_resuming_skips_and_repeats_no_task(
    refill, train, monkeypatch, read_lines
):
    running, calls, backward = set(), [], GradientAccumulator.backward

    class Many(Letters):
        def tasks(self, split):
            return [gh.Task(str(n), "hello") for n in range(200)]

        def reset(self, **arguments):
            running.add(self)
            return super().reset(**arguments)

        def step(self, action):
            time.sleep(0.05)
            observation, reward, *rest = super().step(action)
            return observation, reward * bool(int(self.task.id) % 3), *rest

        def close(self):
            running.discard(self)

    def interrupted(self, *arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return backward(self, *arguments)

    settings = {**OVERLAP, "sampling.lag": 2, "batch.refill": refill}
    monkeypatch.setattr(GradientAccumulator, "backward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(Many, steps=5, out="run", settings=settings)
    assert not running and not any("sampler" in thread.name for thread in threading.enumerate())
    train(Many, steps=5, out="run", resume=True, settings=settings)
    trained_on = [task for step in tasks_of("run", read_lines) for task in step]
    plain = train(Many, steps=1, settings={"eval.every": 0, "batch.prompts": len(trained_on)})
    assert sorted(trained_on) == sorted(tasks_of(plain.path, read_lines)[0])


def test_a_fault_of_the_sampler_on_another_thread_stops_the_run(train, monkeypatch):
    def fails(self):
        raise gh.RunError("the logits are not finite")

    monkeypatch.setattr(Engine, "step", fails)
    with pytest.raises(gh.RunError, match="not finite"):
        train(settings=OVERLAP)


def test_a_lag_that_leaves_no_room_to_overlap_is_refused(train):
    with pytest.raises(gh.UsageError, match="make it 2 or more"):
        train(settings={**OVERLAP, "sampling.lag": 1, "algorithm.epochs": 2})
