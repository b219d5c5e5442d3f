import pytest

from judging import judge_server


@pytest.fixture
def server():
    with judge_server() as httpd:
        yield httpd
