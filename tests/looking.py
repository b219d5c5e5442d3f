"""An environment with pictures that a tiny random model can train on."""

import vision
from grpohub import Task
from letters import Letters


class Looking(Letters):
    """Every task has the same text and a picture of its own. The next turn shows two more."""

    defaults = Letters.defaults | {"batch.prompts": 2, "batch.group_size": 4, "eval.every": 0}

    def tasks(self, split):
        return [Task(str(n), [vision.user(vision.picture(n), "What?")]) for n in range(8)]

    def step(self, action):
        _, *others = super().step(action)
        pictures = vision.picture(int(self.task.id) + 10, 16, 56), vision.picture(20, 12, 12)
        return [vision.user("And", *pictures)], *others
