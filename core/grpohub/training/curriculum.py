"""Which tasks a run plays next, from which of its environments."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from grpohub.rollout.arena import Arena
from grpohub.rollout.tasks import Draw, TaskOrder, warn_of_overlap
from grpohub.settings.mix import Mix
from grpohub.settings.plan import Plan
from grpohub.training.parts import build_arena, held_out_draws, training_order


@dataclass(eq=False)
class Course:
    """One environment of a run."""

    plan: Plan
    weight: float
    order: TaskOrder
    held_out: list[Draw]
    arena: Arena
    state: dict[str, Any] = field(default_factory=dict)
    """What the advantage keeps for this environment."""

    @property
    def label(self) -> str:
        return self.plan.label


class Curriculum:
    """Shares draws out by weight, with no chance in it, so that every stretch has its shares."""

    def __init__(self, mix: Mix) -> None:
        self.courses: list[Course] = []
        for plan, weight in zip(mix.plans, mix.weights, strict=True):
            order = training_order(plan)
            held_out = held_out_draws(plan) if plan.settings.eval.every else []
            warn_of_overlap(order.split, held_out)
            self.courses.append(Course(plan, weight, order, held_out, build_arena(plan)))
        self.trained = [course for course in self.courses if course.weight]
        """An environment of weight 0 is only evaluated."""
        self.drawn = Counter[str]()
        """How many tasks each environment has given, by label."""

    def draw(self, count: int) -> Iterator[tuple[Course, list[Draw]]]:
        draws: dict[Course, list[Draw]] = {course: [] for course in self.trained}
        for _ in range(count):
            course = min(self.trained, key=lambda c: (self.drawn[c.label] + 0.5) / c.weight)
            draws[course].append(course.order.draw(self.drawn[course.label]))
            self.drawn[course.label] += 1
        return ((course, own) for course, own in draws.items() if own)
