"""The note with which svg recommends its warm-up."""

import shlex
import tomllib
from pathlib import Path

import pytest

from grpohub_svg.env import WARM_UP_NOTE, Svg

RECIPES = Path(__file__).parents[2] / "docs/recipes"


@pytest.mark.parametrize(("level", "shown"), [("shape", True), ("layout", False)])
def test_loading_the_default_level_recommends_the_warm_up(caplog, level, shown):
    with caplog.at_level("INFO", logger="grpohub.svg"):
        Svg.load(Svg.Config(level=level))
    assert ("grpohub sft svg" in caplog.text) == shown


@pytest.mark.parametrize(("line", "name"), [(1, "svg-sft.toml"), (2, "svg-grpo.toml")])
def test_its_commands_train_as_the_measured_recipes_do(line, name):
    _, _, environment, *flags = shlex.split(WARM_UP_NOTE.splitlines()[line])
    pairs = list(zip(flags[::2], flags[1::2], strict=True))
    settings = [value for flag, value in pairs if flag == "--set"]
    settings.append(f"steps={dict(pairs)['--steps']}")
    recipe = tomllib.loads((RECIPES / name).read_text())
    del recipe["eval"]
    assert {"environment": environment, **tomllib.loads("\n".join(settings))} == recipe
