import runpy
from pathlib import Path

import pytest
import transformers

import grpohub as gh
from grpohub.config.schema import DEFAULT_MODEL

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.mark.long
def test_solve_reaches_the_same_f4_with_half_the_tokens(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    measure = runpy.run_path(str(BENCHMARKS / "cases/programmatic.py"))["measure"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    plain_f4, plain_tokens = measure(tokenizer, 64, level="full")
    f4, tokens = measure(tokenizer, 64, level="full", programmatic=True)
    assert f4 == plain_f4 > 0.95
    assert tokens <= plain_tokens / 2


def test_solve_curates_only_ids_that_its_code_has_printed():
    env = gh.make("sec-search", programmatic=True)
    env.reset(options={"task": env.tasks("eval")[0]})
    (result,), *_ = env.step(env.solve())
    _, _, terminated, _, info = env.step(env.solve())
    printed = {line.split()[0] for line in result["content"].splitlines()}
    assert terminated and info["curated"] and set(info["curated"]) <= printed


@pytest.mark.long
def test_it_passes_the_check():
    assert gh.check("sec-search", settings={"env.programmatic": True}).findings == []
