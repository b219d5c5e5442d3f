"""What `Env.load` builds lasts for one call: the next reads its files again, and frees the old."""

import gc
import weakref
from pathlib import Path

import pytest

import grpohub as gh


class Words(list):
    """A list that can have a weak reference."""


@pytest.fixture
def quiz():
    class Quiz(gh.SingleTurnEnv):
        rewards = {"exact-match": 1.0}
        loads = []

        @classmethod
        def load(cls, config):
            words = Words(Path("words.txt").read_text().split())
            cls.loads.append(weakref.ref(words))
            return words

        def tasks(self, split):
            return [gh.Task(word, f"Say {word}.", word) for word in self.shared]

        def solve(self):
            # An environment may build another, which must not make the running one load again.
            gh.make("reverse-text")
            return self.task.answer if self.task.answer in self.shared else ""

    Path("words.txt").write_text("one two three")
    return Quiz


def answers(env, **settings):
    episodes = gh.evaluate(env, solve=True, settings=settings).episodes
    return sorted(episode.reply for episode in episodes)


def test_each_call_loads_once_and_frees_what_it_loaded(quiz):
    assert answers(quiz) == ["one", "three", "two"]
    Path("words.txt").write_text("four five")
    assert answers(quiz) == ["five", "four"]
    gc.collect()
    assert [load() for load in quiz.loads] == [None, None]


def test_a_call_does_not_get_what_an_instance_loaded_before_it(quiz):
    earlier = quiz()
    assert len(earlier.tasks("eval")) == 3
    Path("words.txt").write_text("four")
    assert answers(quiz) == ["four"]
    assert len(earlier.tasks("eval")) == 3


def test_a_dataset_is_read_as_it_is_now():
    for answer in ("41", "42"):
        Path("quiz.csv").write_text(f"prompt,answer\n6 times 7?,{answer}\n")
        (task,) = gh.make("dataset", path="quiz.csv", held_out=1).tasks("eval")
        assert task.answer == answer
