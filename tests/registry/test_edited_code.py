"""Code that is edited while the process lives: it is imported again, and its digest changes."""

import functools
import importlib
import os
import sys
from pathlib import Path

import pytest

import grpohub as gh
from grpohub.registry.code_digests import SCRIPT, code_digests
from grpohub.registry.reloading import holding_inputs
from grpohub.registry.scope import Scope

EPISODE = gh.Episode(gh.Task("1", "?"), [{"role": "assistant", "content": "!"}])


@pytest.fixture(autouse=True)
def forget_modules(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in ("rates", "limits", "own_rewards"):
        sys.modules.pop(name, None)


def write(name, text):
    """Every version has the same time, as quick edits do, so Python's bytecode looks fresh."""
    Path(name).write_text(text)
    os.utime(name, (1e9, 1e9))


def paid():
    return gh.get_reward("pay.py:pay")(EPISODE)


def digests():
    return code_digests(Scope().find("rewards", "pay.py:pay"))


def test_an_edited_file_is_imported_again_and_an_unchanged_one_is_not():
    write("pay.py", "def pay(episode):\n    return 1\n")
    first = Scope().find("rewards", "pay.py:pay")
    assert Scope().find("rewards", "pay.py:pay") is first
    write("pay.py", "def pay(episode):\n    return 2\n")
    assert paid() == 2


def test_an_edited_environment_gives_its_new_tasks():
    text = (
        "import grpohub as gh\nclass Quiz(gh.SingleTurnEnv):\n"
        "    def tasks(self, split):\n        return [gh.Task('1', {!r})]\n"
    )
    for prompt in ("Old?", "New?"):
        write("quiz.py", text.format(prompt))
        assert gh.make("quiz.py:Quiz").tasks("train")[0].prompt == prompt


@pytest.mark.parametrize(
    "text",
    [
        "from rates import RATE\ndef pay(episode):\n    return RATE\n",
        "def pay(episode):\n    import rates\n    return rates.RATE\n",
    ],
)
def test_a_file_that_it_imports_through_another_counts_too(text):
    write("pay.py", text)
    write("rates.py", "from limits import TOP\nRATE = TOP\n")
    write("limits.py", "TOP = 1\n")
    before = digests()
    assert paid() == 1
    write("limits.py", "TOP = 2\n")
    after = digests()
    assert paid() == 2
    assert [name for name in after if after[name] != before[name]] == ["limits.py"]


def test_comments_and_layout_do_not_change_the_digest():
    write("pay.py", "def pay(episode):\n    return len('a')\n")
    before = digests()
    write("pay.py", '# It pays.\ndef pay( episode ):\n\n    return len("a")\n')
    assert digests() == before


def test_nothing_is_imported_again_during_a_run():
    write("pay.py", "def pay(episode):\n    return 1\n")
    before = digests()
    with holding_inputs():
        write("pay.py", "def pay(episode):\n    return 2\n")
        assert (paid(), digests()) == (1, before)
    assert paid() == 2


def test_a_module_that_the_user_imported_changes_when_it_is_reloaded(monkeypatch, tmp_path):
    write("own_rewards.py", "def pay(episode):\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_rewards")
    before = code_digests(module.pay)
    write("own_rewards.py", "def pay(episode):\n    return 1000\n")
    assert code_digests(module.pay) == before
    assert code_digests(importlib.reload(module).pay) != before


def test_an_installed_package_counts_without_those_that_it_depends_on(monkeypatch, tmp_path):
    site = tmp_path / "site-packages"
    (site / "own_rewards").mkdir(parents=True)
    write(site / "limits.py", "")
    write(site / "own_rewards/rules.py", "")
    write(site / "own_rewards/__init__.py", "import limits\nfrom . import rules\ndef pay(e): ...")
    monkeypatch.syspath_prepend(site)
    files = code_digests(importlib.import_module("own_rewards").pay)
    del sys.modules["own_rewards.rules"]
    assert list(files) == ["own_rewards/__init__.py", "own_rewards/rules.py"]


NOTEBOOK = """
import grpohub as gh
BANNED = {"sorry", "maybe"}
limit = 10
seen = []
steps = 5

def is_short(text):
    return len(text) < limit

def pay(episode, bonus=0.5):
    seen.append(episode)
    return bonus * is_short(episode.reply) * (episode.reply not in BANNED)

def for_trl(completions):
    return [is_short(text) for text in completions]

class Quiz(gh.SingleTurnEnv):
    def step(self, action):
        return "", float(is_short(action)), True, False, {}
"""


def notebook(old="", new=""):
    assert old in NOTEBOOK
    cells = {"__name__": "__main__"}
    exec(NOTEBOOK.replace(old, new), cells)
    return cells


@pytest.mark.parametrize(
    ("old", "new"), [("< limit", "> limit"), ("= 10", "= 11"), ("sorry", "no"), ("0.5", "0.6")]
)
def test_in_a_notebook_all_that_the_reward_uses_counts(old, new):
    assert code_digests(notebook(old, new)["pay"]) != code_digests(notebook()["pay"])


def test_the_arguments_of_a_partial_count():
    pay = notebook()["pay"]
    one, two = (code_digests(functools.partial(pay, bonus=bonus)) for bonus in (1, 2))
    assert one != two


def test_in_a_notebook_the_rest_and_a_rewards_own_log_do_not_count():
    cells = notebook("steps = 5", "\n\nsteps = 50")
    cells["pay"](EPISODE)
    assert list(code_digests(cells["pay"])) == [SCRIPT]
    assert code_digests(cells["pay"]) == code_digests(notebook()["pay"])


@pytest.mark.parametrize(
    "part",
    [
        lambda cells: cells["Quiz"],
        lambda cells: gh.from_trl(cells["for_trl"]),
        lambda cells: functools.partial(cells["pay"], bonus=1),
        lambda cells: gh.isolated(cells["pay"]),
    ],
)
def test_a_notebooks_code_is_found_in_classes_and_behind_adapters(part):
    assert code_digests(part(notebook())) == code_digests(part(notebook()))
    assert code_digests(part(notebook())) != code_digests(part(notebook("< limit", "> limit")))
