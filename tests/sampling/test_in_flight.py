"""With overlap, the local sampler's replies go on across a weight sync."""

import itertools
import threading
import time
from contextlib import closing, contextmanager

import pytest

import tiny
import vision
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.model.snapshot import Snapshot
from in_flight import Versions, letters_then_digits, request
from vision_episodes import TURNS, Conversation

PATIENCE = 30


@contextmanager
def halting(policy, *steps, **options):
    """A sampler that halts after these decode steps until it is sent more, and a wait for that."""
    with closing(LocalSampler(policy, overlap=True, **options)) as sampler:
        halted = threading.Semaphore(0)
        counts = itertools.count(1)
        step = sampler.engine.step

        def halting_step():
            finished = step()
            if next(counts) in steps:
                halted.release()
                deadline = time.monotonic() + PATIENCE
                while sampler._inbox.empty() and time.monotonic() < deadline:
                    time.sleep(0.001)
            return finished

        sampler.engine.step = halting_step
        yield sampler, lambda: halted.acquire(timeout=PATIENCE)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    ("name", "rank"), [("llama", 0), ("llama", 4), ("qwen3.5", 0), ("no-cache", 0)]
)
def test_a_sync_does_not_wait_for_a_reply_ten_times_as_long_as_the_rest(
    name, rank, device, folder_of
):
    policy = tiny.load_policy(name, folder_of, rank, device)
    versions = Versions(policy)
    requests = [request(3, seed) for seed in range(3)]
    requests += [request(30), request(30, 1), request(30, grammar=letters_then_digits(policy))]
    with halting(policy, 4, 9) as (sampler, wait_for_halt):
        futures = sampler.submit(requests)
        for _ in range(2):
            assert wait_for_halt()
            sampler.sync_weights(versions.update())
        # Its prompt was cached under the first weights.
        requests.append(request(3))
        completions = [future.result() for future in futures] + sampler.sample(requests[-1:])
    sampled_by = [set(completion.versions) for completion in completions]
    assert sampled_by == 3 * [{0}] + 3 * [{0, 1, 2}] + [{2}]
    for asked, completion in zip(requests, completions, strict=True):
        versions.check(asked, completion)


def test_a_reply_to_a_picture_goes_on_under_all_new_weights(tmp_path):
    folder = vision.save_model("qwen3-vl", tmp_path / "model")
    policy = tiny.load_policy("qwen3-vl", lambda _: folder, rank=0)
    versions = Versions(policy)
    asked = request(12, prompt=Conversation(policy).prompt(TURNS[0]))
    with halting(policy, 3) as (sampler, wait_for_halt):
        (future,) = sampler.submit([asked])
        assert wait_for_halt()
        sampler.sync_weights(versions.update())
        assert set(future.result().versions) == {0, 1}
    versions.check(asked, future.result())


def test_a_sync_keeps_the_random_numbers_and_the_order_and_drops_what_was_cancelled(folder_of):
    policy = tiny.load_policy("llama", folder_of)
    # Rows that are queued together start in the order of their prompts.
    requests = [request(8, prompt=request(1).prompt.extended([n])) for n in (30, 20, 10, 40)]
    expected = LocalSampler(policy).sample(requests[:3])
    ended = []
    with halting(policy, 1, 2, 3, 4, max_rows=1) as (sampler, wait_for_halt):
        futures = []
        for asked in requests:
            futures += sampler.submit([asked])
            futures[-1].add_done_callback(ended.append)
            assert wait_for_halt()
        futures[-1].cancel()
        policy.version += 1
        sampler.sync_weights(policy.weights())
        completions = [future.result() for future in futures[:3]]
        sampler.release_memory()
    assert [c.ids for c in completions] == [c.ids for c in expected]
    assert [set(c.versions) for c in completions] == [{0, 1}, {1}, {1}]
    assert ended == [futures[3], *futures[:3]]


def test_no_reply_goes_on_after_weights_have_failed_to_load(folder_of, monkeypatch):
    def fail(self, weights):
        raise MemoryError

    policy = tiny.load_policy("llama", folder_of)
    with halting(policy, 2) as (sampler, wait_for_halt):
        (future,) = sampler.submit([request(30)])
        assert wait_for_halt()
        monkeypatch.setattr(Snapshot, "load", fail)
        with pytest.raises(MemoryError):
            sampler.sync_weights(policy.weights())
        assert isinstance(future.exception(), MemoryError)
