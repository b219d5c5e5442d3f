"""GRPO on pictures, on a CPU: SmolVLM learns to say at which side of a picture a shape is.

grpohub train docs/recipes/sides.py:Sides --model HuggingFaceTB/SmolVLM-256M-Instruct --out run
grpohub eval run --set env.blank=true
"""

import random
import re
from collections.abc import Sequence

from PIL import Image, ImageDraw

import grpohub as gh

SIZE = 512
CENTRES = {"left": (100, 256), "right": (412, 256), "top": (256, 100), "bottom": (256, 412)}
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "Where is the shape: left, right, top or bottom?"


def names_the_side(episode: gh.Episode) -> float:
    """1 if the reply names the right side and no other, in whatever words."""
    named = set(re.findall("|".join(CENTRES), episode.reply.lower()))
    return float(named == {episode.task.answer})


class Sides(gh.SingleTurnEnv):
    """Say at which side of the picture the shape is."""

    class Config(gh.EnvConfig):
        blank: bool = False
        """Whether every picture is white, which leaves only chance."""

    rewards = {"side": gh.Reward(names_the_side)}
    defaults = {
        "steps": 24,
        "batch.prompts": 8,
        "sampling.max_tokens": 10,
        "optimizer.lr": 2e-4,
        "vision.max_pixels": SIZE * SIZE,
        "eval.tasks": 64,
        "eval.every": 24,
    }

    def tasks(self, split: str) -> Sequence[gh.Task]:
        return gh.LazyTasks(64, lambda number: self.draw(f"{split}-{number}", number))

    def draw(self, name: str, number: int) -> gh.Task:
        rng = random.Random(name)
        side = list(CENTRES)[number % len(CENTRES)]
        x, y = (centre + rng.randint(-40, 40) for centre in CENTRES[side])
        radius = rng.randint(30, 60)
        picture = Image.new("RGB", (SIZE, SIZE), "white")
        if not self.config.blank:
            pen = ImageDraw.Draw(picture)
            shape = rng.choice([pen.ellipse, pen.rectangle])
            shape((x - radius, y - radius, x + radius, y + radius), rng.choice(COLOURS))
        content = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
        return gh.Task(name, [{"role": "user", "content": content}], answer=side)
