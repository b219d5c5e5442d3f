"""Which checkpoints a run saves and keeps."""

import itertools
import math
import random

import pytest

from grpohub.config.schema import Settings
from grpohub.runs.retention import Retention, at_doubling_distances


@pytest.mark.parametrize("every", [1, 7, 10, 50])
def test_pruning_after_each_save_leaves_few_checkpoints_and_no_gap(every):
    """Bests and stops are saved at any step. The newest best is kept besides."""
    rng = random.Random(every)
    saved, kept, best = [], [], None
    for step in range(1, 3001):
        is_irregular = rng.random() < 0.03
        if step % every and not is_irregular:
            continue
        best = step if is_irregular and rng.random() < 0.3 else best
        saved.append(step)
        chosen = at_doubling_distances([*kept, step], every)
        kept = [each for each in (*kept, step) if each in chosen or each == best]
        assert kept[-1] == step
        assert len(chosen) <= 2 * math.log2(step / every + 1) + 2
        # Going back to before any step costs at most as much again as that step lies back.
        for older, newer in itertools.pairwise([0, *kept]):
            assert newer - older <= step - newer + every
    assert chosen == at_doubling_distances(saved, every)


def test_an_80_step_run_keeps_an_early_checkpoint():
    assert at_doubling_distances(range(10, 81, 10), 10) == {10, 40, 60, 70, 80}


@pytest.mark.parametrize(
    ("rank", "table", "expected"),
    [
        (16, {}, (10, None)),
        (0, {}, (50, 2)),
        (16, {"every": 50, "keep": 2}, (50, 2)),
        (16, {"every": 0}, (0, None)),
        (0, {"every": 3, "keep": 7}, (3, 7)),
    ],
)
def test_only_lora_keeps_more_by_default_and_numbers_hold(rank, table, expected):
    assert Retention.of(Settings(lora={"rank": rank}, checkpoint=table)) == expected
