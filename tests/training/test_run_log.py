"""A run's `log.txt`."""

import logging
import re
import threading
from pathlib import Path

import pytest

import grpohub as gh
from grpohub.app.log_levels import showing_log
from grpohub.app.run_log import RunLog
from grpohub.isolation.event_loop import submit
from letters import Letters

log = logging.getLogger("grpohub.test")
SMALL = {"batch.prompts": 1, "batch.group_size": 2, "eval.tasks": 1, "rollout.max_turns": 1}
KEY = "plum-4f9c2d7e1a8b"


class Keyed(Letters):
    class Config(gh.EnvConfig):
        api_key: str = ""


def test_a_quiet_run_logs_its_start_steps_and_error_without_secrets(train, caplog):
    def fail(metrics):
        log.warning("It sent %s to https://me:hunter2pass@host/?token=abcd1234efgh.", KEY)
        log.info("It said \x1b[2J\nthis.")
        raise ValueError(f"refused {KEY}")

    logging.getLogger("grpohub").setLevel(logging.NOTSET)
    settings = {**SMALL, "env.api_key": KEY}
    with pytest.raises(ValueError, match="refused"):
        train(Keyed, settings, out="run", steps=1, resume=True, callbacks=[fail])
    first = Path("run/log.txt").read_text()
    train(Keyed, settings, out="run", resume=True)
    text = Path("run/log.txt").read_text()

    assert text.startswith(first) and "step 1/1  reward" in text.removeprefix(first)
    expected = ("warning: There is no run in run", "step 0/1  held-out", "said \\x1b[2J\n    this.")
    assert all(line in first for line in (*expected, "ValueError: refused [hidden]"))
    assert not re.search(f"{KEY}|hunter2pass|abcd1234efgh|\x1b", text)
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:|    ", line) for line in text.splitlines()[1:])
    # The program's own handler, at WARNING, gets no more than it would without the file.
    assert {record.levelno for record in caplog.records} == {logging.WARNING}
    assert logging.getLogger("grpohub").level == logging.NOTSET


@pytest.mark.parametrize("content", ["mine", ""], ids=["notes", "redirected-output"])
def test_a_users_file_is_left_alone(content):
    Path("log.txt").write_text(content)
    for word in ("one", "two"):
        run_log = RunLog()
        with run_log.capturing():
            run_log.open(Path())
            log.info(word)
    assert Path("log.txt").read_text() == content
    assert re.findall("one|two", Path("log-2.txt").read_text()) == ["one", "two"]


def test_runs_on_two_threads_keep_their_logs_apart_and_a_warning_is_shown_once(capfd):
    logger = logging.getLogger("grpohub")
    logger.handlers, logger.propagate = [], False
    logger.setLevel(logging.NOTSET)
    both_run, second_may_end = threading.Barrier(2, timeout=30), threading.Event()

    async def on_the_loop(name):
        log.info("%s in an episode", name)

    def run(name):
        Path(name).mkdir()
        run_log = RunLog()
        with showing_log(logging.WARNING), run_log.capturing():
            run_log.open(Path(name))
            if name == "first":
                second.start()
            both_run.wait()
            submit(on_the_loop(name)).result()
            both_run.wait()
            if name == "second":
                second_may_end.wait(30)
            log.info("%s ends", name)
            log.warning("%s warns", name)

    second = threading.Thread(target=run, args=["second"])
    run("first")
    second_may_end.set()
    second.join()
    for name in ("first", "second"):
        lines = [line[26:] for line in Path(name, "log.txt").read_text().splitlines()[1:]]
        assert lines == [f"{name} in an episode", f"{name} ends", f"warning: {name} warns"]
    assert capfd.readouterr().err == "first warns\nsecond warns\n"
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)
