import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import countup
import grpohub as gh

COUNTUP = Path(countup.__file__).read_text()
SHORT = "[grpohub.envs]\ncountup = {0}:Countup\n[grpohub.rewards]\nterse = {0}:terse\n"
HOOKS = """
    import grpohub as gh

    @gh.hookimpl
    def grpohub_envs():
        return {"up:": family, "lazy": "not_there:Env"}

    def family(rest):
        from first import Countup
        return type("Up", (Countup,), {"max_turns": int(rest)})
"""
EPISODE = gh.Episode(gh.Task("1", "?"), [{"role": "assistant", "content": "four"}])


def test_the_short_form_registers_by_entry_point(install, cli):
    install("first", SHORT.format("first"), first=COUNTUP)
    assert gh.make("countup", stride=2).config.stride == 2
    assert (gh.get_reward("terse")(EPISODE), gh.get_reward("terse", limit=3)(EPISODE)) == (1, 0)
    row = {"name": "countup", "distribution": "first", "target": "first:Countup", "error": None}
    row["shadowed_by"] = []
    assert row in json.loads(cli("list", "--json").out)["envs"]


def test_the_full_form_has_families_and_imports_strings_only_when_used(install, cli):
    install("first", "[grpohub]\nmine = hooks\n", first=COUNTUP, hooks=HOOKS)
    assert gh.make("up:7").max_turns == gh.make("first/up:7").max_turns == 7
    assert cli("list").code == 0
    checked = cli("list", "--check")
    assert (checked.code, "not_there" in checked.out) == (1, True)
    with pytest.raises(gh.UsageError, match=r"failed to load: ModuleNotFoundError.*not_there"):
        gh.make("lazy")


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import missing_dependency", "No module named 'missing_dependency'"),
        ("raise SystemExit('no licence')", "no licence"),
        ("print('noise')\ndef broken(:", "SyntaxError"),
        ("import grpohub as gh\n@gh.hookimpl\ndef grpohub_envs(): print('noise')", "return a dict"),
        ("import grpohub as gh\n@gh.hookimpl\ndef grpohub_env(): ...", "mean 'grpohub_envs'"),
    ],
)
def test_a_broken_hook_module_fails_only_what_needs_it(source, error, install, cli):
    install("bad", "[grpohub]\nrewards = bad\n", bad=source)
    assert cli("eval", "reverse-text", "--solve").code == 0
    (failure,) = json.loads(cli("list", "--json").out)["failures"]
    assert (failure["distribution"], error in failure["error"]) == ("bad", True)
    picked = cli("train", "its-env")
    assert (picked.code, error in picked.err, "Traceback" in picked.err) == (2, True, False)


def test_one_name_from_two_packages_is_an_error_that_offers_both(install, cli):
    install("first", SHORT.format("first"), first=COUNTUP)
    install("Second_One", SHORT.format("second"), second=COUNTUP)
    clash = cli("train", "countup")
    assert clash.code == 2
    assert "'first/countup' or 'second-one/countup'" in clash.err
    assert type(gh.make("second-one/countup")).__module__ == "second"
    assert "'first/terse' or" in cli("eval", "first/countup", "--solve").err
    assert cli("eval", "first/countup", "--solve", "--reward", "first/terse").code == 0


def test_a_file_needs_no_install_and_lends_its_other_parts(tmp_path):
    (tmp_path / "mine.py").write_text(COUNTUP + "\nsimilarity = distinct\n")
    evaluation = gh.evaluate("mine.py:Countup", solve=True, rewards=["terse=2", "similarity"])
    assert (evaluation.rewards, evaluation.reward) == ({"terse": 1, "similarity": 1}, 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("revers-text", "did you mean 'reverse-text'"),
        ("mine.py", "write mine.py:Name"),
        ("absent.py:Env", "there is no file"),
        ("mine.py:CountUp", "did you mean 'Countup'"),
        ("mine.py:terse", "not the environment"),
        ("broken.py:Env", r"ZeroDivisionError.*broken.py, line 2"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(name, message, tmp_path):
    (tmp_path / "mine.py").write_text(COUNTUP)
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    with pytest.raises(gh.UsageError, match=message):
        gh.make(name)


def test_an_installed_environment_keeps_the_reward_defined_beside_it(install):
    source = COUNTUP.replace("terse", "format")
    install("first", "[grpohub.envs]\ncountup = first:Countup\n", first=source)
    assert gh.evaluate("countup", solve=True).rewards["format"] == 1


def test_every_public_name_is_the_one_that_type_checkers_see_and_listing_needs_no_gymnasium():
    imports = re.findall(r"from (grpohub\S+) import (.*)", Path(gh.__file__).read_text())
    homes = {name: module for module, names in imports for name in names.split(", ")}
    assert sorted(homes) == sorted(gh.__all__)
    assert all(getattr(gh, n) is pkgutil.resolve_name(f"{m}:{n}") for n, m in homes.items())
    code = "import sys; from grpohub.cli import main, listing; listing.catalogue(False); "
    code += "sys.exit('gymnasium' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_plugins_name_wins_and_a_bundled_environment_keeps_its_rewards(install, cli, caplog):
    source = "import grpohub as gh\n@gh.reward\ndef seven(episode): return 7.0\n"
    install("mine", "[grpohub.rewards]\nsimilarity = mine:seven\n", mine=source)

    def reward(*rewards):
        settings = {"eval.tasks": 1}
        return gh.evaluate("reverse-text", solve=True, rewards=rewards, settings=settings).reward

    assert (reward(), reward("grpohub/similarity")) == (2.25, 1)
    assert "The bundled one" not in caplog.text
    assert reward("similarity") == 7
    assert "'similarity' is that of mine. The bundled one is 'grpohub/similarity'" in caplog.text
    listed = cli("list")
    assert "grpohub  shadowed by mine; say 'grpohub/similarity'" in listed.out
    assert "another package" not in listed.out
