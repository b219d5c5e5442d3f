"""The docs' Python runs, and their links lead somewhere."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

import grpohub as gh
from configs import spec_of
from grpohub.config.schema import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PLUGIN_PAGES = sorted(ROOT.glob("plugins/*/README.md"))
RECIPES = sorted(ROOT.glob("docs/recipes/*.toml"))
STEPS = 2


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(*, with_model):
    """The Python blocks that load a model, or those that do not."""
    for page in PAGES:
        if page.name == "from-trl.md":  # tests/objects/test_from_trl.py gives these their data.
            continue
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        for number, code in enumerate(blocks, 1):
            if bool(re.search(r"gh\.(train|sft|evaluate)\(", code)) == with_model:
                yield pytest.param(code, id=f"{page.name}-{number}")


def run(code):
    # A block that begins with a file's name is a file that another example needs.
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", text, re.DOTALL):
            Path(name).write_text(source, encoding="utf-8")
    Path("example.py").write_text(code, encoding="utf-8")
    runpy.run_path("example.py")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path if path else page), anchor


@pytest.mark.parametrize("code", list(examples(with_model=False)))
def test_an_example_runs(code):
    run(code)


@pytest.mark.long
@pytest.mark.parametrize("code", list(examples(with_model=True)))
def test_an_example_trains_with_a_tiny_model(code, llama, monkeypatch):
    shutil.copytree(llama, DEFAULT_MODEL)  # A folder wins over the hub's model of that name.
    results = []

    def shortened(function):
        def call(*arguments, **keywords):
            results.append(function(*arguments, **keywords | {"steps": STEPS}))
            return results[-1]

        return call

    monkeypatch.setattr(gh, "train", shortened(gh.train))
    monkeypatch.setattr(gh, "sft", shortened(gh.sft))
    run(code)
    assert len(results) == len(re.findall(r"gh\.(train|sft)\(", code))
    for result in results:
        assert result.metrics[-1]["step"] == STEPS
        assert result.checkpoint.is_dir()
        assert result.after.unscored == 0


@pytest.mark.parametrize("page", [*PAGES, *PLUGIN_PAGES], ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {target for target, _ in links(ROOT / "README.md")}


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`([\w/]+\.py)`", prose(ROOT / "docs/architecture.md"))
    assert paths
    for path in paths:
        assert (ROOT / "core/grpohub" / path.removeprefix("core/grpohub/")).exists(), path


def test_the_pages_that_the_source_names_exist():
    for folder in ("core", "envs", "rewards"):
        for file in (ROOT / folder).rglob("*.py"):
            for page in re.findall(r"\bdocs/[\w-]+\.md", file.read_text(encoding="utf-8")):
                assert (ROOT / page).exists(), f"{file} names {page}"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_a_recipe_holds_only_known_settings(recipe):
    assert spec_of(None, config=recipe).label in recipe.name
