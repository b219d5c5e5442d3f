"""A tool that ran out of time cannot change its episode, even if it ignores the interruption."""

import asyncio
import contextlib
import threading
import time

import pytest

import grpohub as gh

call = gh.ToolEnv.write_call


class Stubborn(gh.ToolEnv):
    defaults = {"rollout.timeout": 0.5}

    def __init__(self, config=None):
        super().__init__(config)
        self.notes = []
        self.closed = threading.Event()

    @gh.tool
    def note(self, text: str) -> None:
        self.notes.append(text)
        self.info["notes"] = self.notes

    @gh.tool
    def slow(self) -> None:
        with contextlib.suppress(BaseException):
            while True:
                time.sleep(0.01)
        self.change_everything()

    def change_everything(self):
        self.notes.append("late")
        self.task.data["late"] = True
        self.metrics["late"] = 1
        self.attach("late", b"", "text/plain")

    def close(self):
        self.closed.set()


class AsyncStubborn(Stubborn):
    @gh.tool
    async def slow(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        self.change_everything()


@pytest.mark.parametrize("later_call", ["", call("note", text="never")])
@pytest.mark.parametrize("cls", [Stubborn, AsyncStubborn])
def test_the_episode_stays_as_it_was_before_the_call(cls, later_call):
    env = cls()
    replies = [call("note", text="early"), call("slow") + later_call]
    episode = gh.play(env, gh.Task("1", "?"), replies)
    assert env.closed.wait(30)
    assert env.notes == ["early", "late"]
    assert (episode.stop, episode.reward) == ("timeout", None)
    assert (episode.info, episode.task.data) == ({"notes": ["early"]}, {})
    assert (episode.metrics, episode.attachments) == ({}, {})
    assert episode.messages[-1]["role"] == "assistant"
