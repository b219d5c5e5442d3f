import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def with_extra_gpu(tmp_path_factory):
    """The variables with which a child process finds the packages of the extra `gpu`.

    They are installed apart, because transformers would import them in every other test.
    """
    folder = tmp_path_factory.mktemp("extra-gpu")
    options = ["--quiet", "--no-deps", "--target", folder, "--constraint", ROOT / "constraints.txt"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "fla-core", "einops"], check=True
    )
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "tests")])}
