"""Under torchrun, every rank samples its share of the groups from the model that it trains."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import torchrun

SCRIPT = Path(__file__).with_name("sampling.py")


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
