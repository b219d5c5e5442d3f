"""Reversing words or letters."""

import random
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import pydantic

import grpohub as gh
from grpohub_reverse_text.rewards import same_length
from grpohub_reverse_text.words import WORDS

Length = Annotated[int, pydantic.Field(ge=2, le=64)]

TASKS = {"train": 100_000, "eval": 256}
LENGTHS = {"word": (3, 4), "letter": (3, 6), "char": (3, 6)}
INSTRUCTIONS = {
    "word": "Reverse the order of these words",
    "letter": "Reverse the order of these letters",
    "char": "Write this backwards, character by character",
}


class ReverseText(gh.SingleTurnEnv):
    """Write a text backwards: its words, its spaced letters, or its characters.

    Evaluation uses only words that training never sees.
    """

    class Config(gh.EnvConfig):
        unit: Literal["word", "letter", "char"] = "word"
        """What to reverse: `word` (the order of words), `letter` (spaced letters) or `char`."""
        min_length: Length | None = None
        """The fewest units in a text. 3, if not given."""
        max_length: Length | None = None
        """The most units in a text. If not given, 4 words or 6 letters."""
        favour_long: bool = True
        """Whether training draws long texts more often, since short ones are soon solved."""
        tags: bool = False
        """Whether the answer must stand in <answer> tags, which adds the reward `format`."""
        length_reward: bool = True
        """Whether the reward `same-length` pays a reply with the right start and length."""

        @property
        def lengths(self) -> range:
            low, high = LENGTHS[self.unit]
            low = self.min_length or min(low, self.max_length or low)
            return range(low, (self.max_length or max(low, high)) + 1)

        @pydantic.model_validator(mode="after")
        def _has_a_length(self) -> Self:
            if not self.lengths:
                raise ValueError("min_length must not exceed max_length")
            return self

    config: Config

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        tags = self.config.tags
        longest = self.config.lengths[-1]
        tag = "answer" if tags else ""
        # Similarity leads a model towards the answer, but it pays a dropped word almost in full,
        # and more than a word out of place. The other two rewards make up for that.
        rewards = {
            "similarity": gh.Reward("similarity", tag=tag),
            "exact-match": gh.Reward("exact-match", tag=tag),
        }
        if self.config.length_reward:
            rewards["same-length"] = gh.Reward(same_length, 0.25, unit=self.config.unit, tag=tag)
        if tags:
            rewards["format"] = gh.Reward("format", weight=0.2)
        self.rewards = rewards
        tokens_per_unit = 2 if self.config.unit == "word" else 1
        tag_tokens = 10 if tags else 0
        self.defaults = {
            "steps": 80,
            "batch.prompts": 6,
            "batch.group_size": 6,
            "algorithm.advantage": "dr-grpo",
            "optimizer.lr": 7e-4,
            "optimizer.warmup": 3,
            "sampling.max_tokens": 4 + longest * tokens_per_unit + tag_tokens,
            "eval.every": 20,
        }

    def tasks(self, split: str) -> Sequence[gh.Task]:
        return gh.LazyTasks(TASKS[split], lambda number: self._task(f"{split}-{number}", split))

    def solve(self) -> str:
        return f"<answer>{self.task.answer}</answer>" if self.config.tags else self.task.answer

    def _task(self, name: str, split: str) -> gh.Task:
        unit = self.config.unit
        units = self._units(random.Random(name), split)
        separator = "" if unit == "char" else " "
        text = separator.join(units)
        prompt = f"{INSTRUCTIONS[unit]}: {text}"
        if self.config.tags:
            prompt += "\nPut the answer between <answer> and </answer>."
        return gh.Task(name, prompt, separator.join(reversed(units)), {"text": text})

    def _units(self, rng: random.Random, split: str) -> list[str]:
        words = WORDS[split]
        length = rng.choice(self.config.lengths)
        if split == "train" and self.config.favour_long:
            length = max(length, rng.choice(self.config.lengths))
        if self.config.unit == "word":
            return rng.sample(words, length)
        if fitting := [word for word in words if len(word) == length]:
            return list(rng.choice(fitting))
        # No word of this split is as long or as short, so words are run together and cut.
        return list("".join(rng.sample(words, length))[:length])
