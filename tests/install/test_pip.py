"""Real pip installs into a new virtual environment, run from outside the checkout."""

import json
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import countup

ROOT = Path(__file__).parents[2]
COUNTUP_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "countup"
version = "1"
dependencies = ["grpohub"]
[project.entry-points."grpohub.envs"]
countup = "countup:Countup"
[project.entry-points."grpohub.rewards"]
terse = "countup:terse"
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Venv:
    """It borrows the installed dependencies, but not the checkout's own editable install."""

    def __init__(self, path):
        run(sys.executable, "-m", "venv", "--without-pip", path)
        self.bin, borrowed = path / "bin", path / "borrowed"
        borrowed.mkdir()
        for item in Path(site.getsitepackages()[0]).iterdir():
            if "grpohub" not in item.name:
                (borrowed / item.name).symlink_to(item)
        packages = Path(sysconfig.get_path("purelib", vars={"base": path}))
        (packages / "borrowed.pth").write_text(str(borrowed))

    def pip(self, command, *arguments):
        run(
            self.bin / "python",
            "-m",
            "pip",
            command,
            "--no-index",
            "--no-build-isolation",
            *arguments,
        )

    def train(self, env, model, *more):
        options = ["--model", model, "--steps", 2, "--set", "eval.tasks=2", "--out", env]
        run(self.bin / "grpohub", "train", env, *options, *more)
        return json.loads(Path(env, "metrics.jsonl").read_text().splitlines()[-1])


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, so that what git ignores is missing here too."""
    path = tmp_path_factory.mktemp("repository")
    for name in ("core", "envs", "rewards", "plugins"):
        shutil.copytree(ROOT / name, path / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, path)
    git = ["git", "-C", path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "--no-gpg-sign", "-m", "all")
    return path


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    venv, wheels = Venv(tmp_path_factory.mktemp("venv")), tmp_path_factory.mktemp("wheels")
    venv.pip("wheel", "--no-deps", "--wheel-dir", wheels, repository)
    venv.pip("install", *wheels.iterdir())
    return venv


def test_the_wheel_trains_reverse_text(from_wheel, llama):
    place = run(from_wheel.bin / "python", "-c", "import grpohub; print(grpohub.__file__)")
    assert place.startswith(str(from_wheel.bin.parent))
    assert from_wheel.train("reverse-text", llama)["grad_norm"] > 0


@pytest.mark.long
def test_an_install_from_git_trains_reverse_text(repository, tmp_path, llama):
    venv = Venv(tmp_path / "venv")
    venv.pip("install", f"git+{repository.as_uri()}")
    assert venv.train("reverse-text", llama)["grad_norm"] > 0


@pytest.mark.long
def test_the_example_plugin_trains_by_name(from_wheel, repository, llama):
    from_wheel.pip("install", repository / "plugins/countdown")
    assert from_wheel.train("countdown", llama)["rewards/reaches-target"] is not None
    solved = run(from_wheel.bin / "grpohub", "eval", "countdown", "--solve", "--json")
    assert json.loads(solved)["reward"] == 1


@pytest.mark.long
def test_countup_trains_by_name(from_wheel, tmp_path, llama):
    project = tmp_path / "project"
    (project / "countup").mkdir(parents=True)
    shutil.copy(countup.__file__, project / "countup/__init__.py")
    (project / "pyproject.toml").write_text(COUNTUP_PROJECT)
    from_wheel.pip("install", project)
    assert from_wheel.train("countup", llama).keys() >= {"rewards/env", "rewards/terse"}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["single-turn", "multi-turn", "tools", "agent", "reward"])
def test_a_new_package_installs_passes_its_test_and_trains(kind, from_wheel, llama):
    run(from_wheel.bin / "grpohub", "new", name := f"my-{kind}", "--kind", kind, "--out", "new")
    from_wheel.pip("install", "./new")
    assert "passed" in run(from_wheel.bin / "python", "-m", "pytest", "new")
    if kind == "reward":
        assert from_wheel.train("reverse-text", llama, "--reward", name)[f"rewards/{name}"] > 0
    else:
        assert from_wheel.train(name, llama)["reward/unscored"] == 0


@pytest.mark.long
def test_the_tutorial_ends_in_an_installed_checked_and_trained_plugin(from_wheel, llama):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    blocks = re.findall(r"(?:`([\w./]+)`:\n\n)?```(\w+)\n(.*?)```", page, re.DOTALL)
    for file, _, text in (block for block in blocks if block[0]):
        Path(file).write_text(text, encoding="utf-8")
    lines = [x for _, language, text in blocks if language == "sh" for x in text.splitlines()]
    for program, *arguments in (shlex.split(line, comments=True) for line in lines):
        if program == "pip":
            from_wheel.pip("install", ".")
        elif program == "grpohub":
            arguments = [llama if word.startswith("HuggingFaceTB/") else word for word in arguments]
            small = ["--model", llama, "--steps", 2] * (arguments[0] == "train")
            run(from_wheel.bin / "grpohub", *arguments, *small)
        elif program == "pytest":
            run(from_wheel.bin / "python", "-m", "pytest")
    assert Path("runs/first/checkpoints/step-000002").is_dir()
    assert len(Path("last_word.py").read_text().splitlines()) <= 15


@pytest.mark.long
def test_the_reasoning_gym_plugin_trains_by_name(from_wheel, repository, llama):
    from_wheel.pip("install", repository / "plugins/reasoning-gym")
    last = from_wheel.train("reasoning-gym:gcd", llama, "--set", "sampling.max_tokens=4")
    assert last["reward/unscored"] == 0 and "eval/score" in last
