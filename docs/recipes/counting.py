"""GRPO on pictures, on a CPU: HuggingFaceTB/SmolVLM-256M-Instruct learns to count shapes.

docs/pictures.md has the commands.
"""

import random
import re
from collections.abc import Sequence

from PIL import Image, ImageDraw

import grpohub as gh

SIDE = 512
MOST_SHAPES = 4
COLOURS = ("red", "green", "blue", "yellow")
NUMBERS = {"one": "1", "two": "2", "three": "3", "four": "4", "five": "5", "six": "6"}


def right_count(episode: gh.Episode) -> float:
    """1 if the reply has the right number and no other. Its wording earns nothing."""
    words = (NUMBERS.get(word, word) for word in re.findall(r"\w+", episode.reply.lower()))
    return float({word for word in words if word.isdigit()} == {str(episode.task.answer)})


def draw(count: int, rng: random.Random) -> Image.Image:
    """Shapes of one colour, in different cells of a grid of 3 x 3."""
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(picture)
    colour = rng.choice(COLOURS)
    for cell in rng.sample(range(9), count):
        x, y = (86 + 170 * place + rng.randint(-20, 20) for place in divmod(cell, 3))
        radius = rng.randint(35, 60)
        shape = rng.choice([pen.ellipse, pen.rectangle])
        shape((x - radius, y - radius, x + radius, y + radius), colour)
    return picture


class Counting(gh.SingleTurnEnv):
    """Count the shapes in a picture."""

    class Config(gh.EnvConfig):
        blank: bool = False
        """Whether every picture is white, which leaves the model only chance."""

    rewards = {"count": gh.Reward(right_count)}
    defaults = {
        "steps": 24,
        "batch.prompts": 8,
        "sampling.max_tokens": 10,
        "optimizer.lr": 3e-4,
        "vision.max_pixels": SIDE * SIDE,
        "eval.tasks": 64,
        "eval.every": 24,
    }

    def tasks(self, split: str) -> Sequence[gh.Task]:
        return [self.ask(f"{split}-{n}", count=1 + n % MOST_SHAPES) for n in range(64)]

    def ask(self, name: str, count: int) -> gh.Task:
        picture = draw(0 if self.config.blank else count, random.Random(name))
        content = [
            {"type": "image", "image": picture},
            {"type": "text", "text": "How many shapes are there?"},
        ]
        return gh.Task(name, [{"role": "user", "content": content}], answer=count)
