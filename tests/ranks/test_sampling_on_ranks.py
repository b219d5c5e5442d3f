"""Under torchrun, every rank samples its share of the groups from the model that it trains."""

import itertools
import json
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest

import torchrun
from grpohub.backends.local.sampling.ranks_sampler import rank_of
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Request

SCRIPT = Path(__file__).with_name("sampling.py")


@pytest.mark.parametrize(
    ("prompts", "ranks", "ranks_of_a_group"),
    [(16, 8, 1), (4, 8, 2), (1, 4, 4), (9, 8, 3), (7, 2, 1)],
)
def test_a_group_is_split_only_if_ranks_would_idle(prompts, ranks, ranks_of_a_group):
    def rank(group, member):
        request = Request(ModelInput([0]), 1, 1.0, 0, frozenset(), group=group, member=member)
        return rank_of(request, prompts, ranks)

    groups = [[rank(group, member) for member in range(12)] for group in range(5, 5 + prompts)]
    assert {len(set(group)) for group in groups} == {ranks_of_a_group}
    fullest = max(Counter(itertools.chain(*groups)).values())
    assert 0.8 * fullest <= 12 * prompts / ranks
    # An evaluation has one episode for each task.
    assert {rank(group, 0) for group in range(ranks)} == set(range(ranks))


@pytest.mark.long
def test_each_rank_samples_half_of_what_one_process_does(llama, folder_of, read_lines, monkeypatch):
    teacher = str(folder_of("qwen3"))
    torchrun.finish(torchrun.start(SCRIPT, llama, teacher, "two"))
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), llama, teacher, "one"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    alone = json.loads(Path("one-0.json").read_text())
    assert alone["teacher"] == {"replies": 64, "models": 2}
    for rank in range(2):
        for name, counts in json.loads(Path(f"two-{rank}.json").read_text()).items():
            assert counts == alone[name] | {"replies": alone[name]["replies"] // 2}
    for name in ("teacher", "agent"):
        two, one = (read_lines(Path(out, name, "metrics.jsonl")) for out in ("two", "one"))
        for key in ("grad_norm", "reward/mean", "tokens/sampled", "teacher/kl"):
            expected = [row.get(key, 0) for row in one]
            assert [row.get(key, 0) for row in two] == pytest.approx(expected, rel=1e-4)
        assert all(row["grad_norm"] > 0 and row["staleness/kl"] < 1e-6 for row in two)
