"""The docs' Python runs, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from grpohub.config.plan import gather, make_plan

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
RECIPES = sorted(ROOT.glob("docs/recipes/*.toml"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_exist(page):
    text = page.read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "gh.train(" not in code:  # that would download the default model
            Path("example.py").write_text(code, encoding="utf-8")
            runpy.run_path("example.py")
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_a_recipe_holds_only_known_settings(recipe):
    assert make_plan(None, gather(recipe)).label in recipe.name
