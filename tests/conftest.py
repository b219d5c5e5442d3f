import functools
import gc
import json
import logging
import os
import sys
import textwrap
import tomllib
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest

from grpohub.cli.main import main
from grpohub.registry.registry import registry
from grpohub.secrets import redaction

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    import torch

    # Triton reads this when it is first imported, which transformers may cause.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    # Imported modules live to the end, so full garbage collections need not visit their objects.
    gc.freeze()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of the tiny model with this name."""
    import tiny

    return functools.cache(lambda name: tiny.save_model(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def vision_folder_of(tmp_path_factory):
    """The folder of the tiny vision-language model with this name."""
    import vision

    return functools.cache(lambda name: vision.save_model(name, tmp_path_factory.mktemp("model")))


@pytest.fixture
def llama(folder_of):
    return str(folder_of("llama"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Every test runs in an empty folder, with logging as it was and no secret known."""
    monkeypatch.setattr(redaction, "_known", {})
    redaction._remember_variable.cache_clear()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    logger = logging.getLogger("grpohub")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))


@pytest.fixture
def cli(capfd, monkeypatch):
    """Run the command line in this process. An exception other than an exit fails the test."""

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["grpohub", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(code=exit.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution on the path as an installer would."""
    site, modules = tmp_path / "site", []
    site.mkdir()

    def lay_out(name, entry_points, **sources):
        info = site / f"{name.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)
        for module, source in sources.items():
            (site / f"{module}.py").write_text(textwrap.dedent(source))
            modules.append(module)
        monkeypatch.syspath_prepend(site)
        registry.cache_clear()

    yield lay_out
    registry.cache_clear()
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def read_lines():
    return lambda path: [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def trained_on(monkeypatch):
    """Every sample that reaches the learner."""
    from grpohub.backends.local.learning.gradients import GradientAccumulator

    samples, backward = [], GradientAccumulator.backward

    def spy(self, groups, *others):
        samples.extend(sample for group in groups for sample in group)
        return backward(self, groups, *others)

    monkeypatch.setattr(GradientAccumulator, "backward", spy)
    return samples


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Indexes go to a temporary folder. Downloaded models stay where they are."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def hrm(install, monkeypatch):
    """plugins/hrm, under the entry points of its own pyproject.toml."""
    folder = Path(__file__).parents[1] / "plugins/hrm"
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    lines = (f"{name} = {module}" for name, module in project["entry-points"]["grpohub"].items())
    monkeypatch.syspath_prepend(folder)
    install(project["name"], "\n".join(["[grpohub]", *lines]))
