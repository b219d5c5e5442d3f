import pytest

import grpohub as gh
from letters import Letters


@pytest.fixture
def train(llama):
    def run(env=Letters, settings=(), **arguments):
        arguments = {"model": llama, "quiet": True, **arguments}
        return gh.train(env, settings={"device": "cpu", **dict(settings)}, **arguments)

    return run
