"""A verifiers 0.4 taskset with weighted rewards, one that returns several, and one that fails."""

import verifiers.v1 as vf


class SpellingData(vf.TaskData):
    answer: str


class SpellingTask(vf.Task[SpellingData]):
    @vf.reward(weight=2.0)
    async def correct(self, trace):
        if self.data.answer == "outage":
            raise ConnectionError("the dictionary is down")
        return float(self.data.answer in trace.last_reply)

    @vf.reward(weight=0.5)
    async def style(self, trace):
        return {"short": 1 / (1 + len(trace.last_reply)), "calm": "!" not in trace.last_reply}

    @vf.metric
    async def letters(self, trace):
        return len(trace.last_reply)


class SpellingConfig(vf.TasksetConfig):
    words: list[str] = ["cat", "dog"]


class SpellingTaskset(vf.Taskset[SpellingTask, SpellingConfig]):
    def load(self):
        for word in self.config.words:
            yield SpellingTask(SpellingData(prompt=f"Spell {word}.", answer=word), self.config.task)


__all__ = ["SpellingTaskset"]
