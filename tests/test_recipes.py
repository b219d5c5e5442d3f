"""The full-size recipes run with a tiny model, and fit at their real shapes."""

import json
import tomllib
from pathlib import Path

import pytest

import recipes
import torchrun


@pytest.mark.long
def test_the_math_recipe_runs_on_two_ranks(read_lines):
    flags = [f"--config={recipes.MATH}", "--out=run", "--steps=2", *recipes.tiny_math()]
    torchrun.finish(torchrun.start("-m", "grpohub", "train", *flags))
    last = read_lines(Path("run/metrics.jsonl"))[-1]
    assert last["step"] == 2 and last["grad_norm"] > 0 and last["staleness/kl"] < 1e-6
    episode = read_lines(Path("run/episodes/step-000002.jsonl"))[0]
    assert set(episode["rewards"]) == {"numeric", "noise"}
    assert [message["role"] for message in episode["messages"]] == ["system", "user", "assistant"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "tasks", "nodes", "ranks"),
    [(recipes.MATH, recipes.math_tasks, 1, 8), (recipes.SEARCH, recipes.search_tasks, 2, 4)],
    ids=["math", "search"],
)
def test_a_recipe_fits_at_its_real_shape_as_it_is(recipe, tasks, nodes, ranks, cli, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from random_models import SHAPES

    shape = SHAPES[tomllib.loads(recipe.read_text())["model"].removeprefix("Qwen/")]
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(shape | {"max_position_embeddings": 40960}))
    cards = ["--gpus=8", f"--nodes={nodes}", "--gpu-gb=80"]
    result = cli("plan", f"--config={recipe}", "--model=model", tasks(), *cards, "--json")
    assert result.code == 0, result.err
    plan = json.loads(result.out)
    assert plan["fits"] and plan["total_gb"] < 0.9 * 80
    assert plan["command"].count("--set") == 1, "the plan has changed a setting"
    assert all(f"--nproc-per-node {ranks} " in x for x in (plan["command"], recipe.read_text()))
