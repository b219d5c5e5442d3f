"""Choosing the tasks to train and evaluate on."""

import bisect
import logging
from collections import Counter, deque
from collections.abc import Mapping, Sequence

import numpy as np

from grpohub.api.env import Env
from grpohub.errors import UsageError, blame
from grpohub.types.image_digests import by_content
from grpohub.types.seeds import derive
from grpohub.types.task import Task
from grpohub.types.text_limits import MAX_TEXT_BYTES, over_limit, text_bytes
from grpohub.types.trajectory import SeededTask

log = logging.getLogger(__name__)

LONGEST_EPOCH = 2**20
"""Each epoch over a larger split is a random sample of this size."""
OVERLAP_SAMPLE = 1000
"""So many training tasks are compared with the evaluation tasks."""


class BadTasks(UsageError):
    """An environment's `tasks` method failed, or returned something other than tasks."""


class Split:
    """One split of an environment's tasks. Only the tasks asked for are built."""

    def __init__(self, env: Env, name: str) -> None:
        self._call = f"{type(env).__name__}.tasks({name!r})"
        with blame(f"{self._call} failed", BadTasks):
            # `shared` is loaded here, where no time limit applies and an error stops the command.
            _ = env.shared
            self._tasks = env.tasks(name)
        if not (hasattr(self._tasks, "__len__") and hasattr(self._tasks, "__getitem__")):
            kind = type(self._tasks).__name__
            raise BadTasks(f"{self._call} must return a sequence, such as a list, not a {kind}.")
        if not len(self):
            advice = "; to train without evaluation, --set eval.every=0" if name == "eval" else ""
            raise BadTasks(f"{self._call} gave no tasks{advice}.")
        # Reading the first task checks its type and its size.
        _ = self[0]
        if isinstance(self._tasks, list | tuple):
            # These tasks are built already, so a huge one is found now and not in mid-run.
            for task in self._tasks:
                if isinstance(task, Task):
                    _check_size(task)

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: int) -> Task:
        with blame(f"{self._call}[{index}] failed", BadTasks):
            task = self._tasks[index]
        if not isinstance(task, Task):
            raise BadTasks(f"{self._call} must hold grpohub.Task values, not {task!r:.80}.")
        _check_size(task)
        return task


def _check_size(task: Task) -> None:
    if (size := text_bytes(task.prompt)) > MAX_TEXT_BYTES:
        raise BadTasks(over_limit(f"the prompt of task {task.id!r:.80}", size) + ".")


class Shuffle:
    """An endless order of indices: each epoch is a new shuffle, without repeats."""

    def __init__(self, size: int, seed: int, label: str) -> None:
        self._size = size
        self._seed_key = (seed, label, "order")
        self._length = min(size, LONGEST_EPOCH)
        self._epoch = -1
        self._order = np.empty(0, dtype=np.int64)

    def __getitem__(self, number: int) -> int:
        epoch, place = divmod(number, self._length)
        if epoch != self._epoch:
            rng = np.random.default_rng(derive(*self._seed_key, epoch))
            self._order = rng.choice(self._size, self._length, replace=False)
            self._epoch = epoch
        return int(self._order[place])


class TaskOrder:
    """The training tasks in the order of a run. `among` limits it to those indices of the split."""

    def __init__(
        self, split: Split, seed: int, label: str, among: Sequence[int] | None = None
    ) -> None:
        self.split = split
        self._seed_key = (seed, label, "train")
        self._among = range(len(split)) if among is None else among
        self._shuffle = Shuffle(len(self._among), seed, label)

    def __len__(self) -> int:
        """The number of tasks in an epoch."""
        return len(self._among)

    def task(self, number: int) -> SeededTask:
        task = self.split[self._among[self._shuffle[number]]]
        return SeededTask(task, (*self._seed_key, number), number)


class TaskSampler:
    """Chooses each next task from a mix of environments, by their labels.

    The choice is not random, so every stretch of a run gives each environment its share.
    """

    def __init__(self, orders: Mapping[str, TaskOrder], weights: Mapping[str, float]) -> None:
        self._orders = orders
        self._weights = weights
        self.labels = list(orders)
        self.sampled = Counter[str]()
        """How many tasks each environment has given."""
        self.unused: dict[str, list[int]] = {label: [] for label in orders}
        """The numbers of the tasks that were given, but that no step has taken yet."""
        self._to_repeat: dict[str, deque[int]] = {label: deque() for label in orders}
        self._given_before_weights = Counter[str]()
        self._retried: set[tuple[str, int]] = set()

    @property
    def retried(self) -> list[tuple[str, int]]:
        """The labels and numbers of the unused tasks that an outage has cost once."""
        return sorted(self._retried)

    def restore(
        self,
        sampled: Mapping[str, int],
        unused: Mapping[str, list[int]],
        given_before_weights: Mapping[str, int],
        retried: Sequence[tuple[str, int]],
    ) -> None:
        """Continue from a checkpoint. Its unused tasks come first."""
        self._retried = set(retried)
        self.sampled.update(sampled)
        self._given_before_weights.update(given_before_weights)
        for label, numbers in unused.items():
            self.unused[label] = list(numbers)
            self._to_repeat[label] = deque(numbers)

    def restart_shares(self) -> dict[str, int]:
        """Count shares from here, so that new weights do not make up for the steps before them.

        Returns the counts to `restore` later.
        """
        counts = {label: self._given(label) for label in self.sampled}
        self._given_before_weights = Counter(counts)
        return counts

    def sample(self, count: int, only: str | None = None) -> list[tuple[str, SeededTask]]:
        """The next tasks, each with its environment's label. `only` chooses the environment."""
        tasks = []
        for _ in range(count):
            label = only or min(self._orders, key=self._share_given)
            if self._to_repeat[label]:
                number = self._to_repeat[label].popleft()
            else:
                number = self.sampled[label]
                self.sampled[label] += 1
                self.unused[label].append(number)
            tasks.append((label, self._orders[label].task(number)))
        return tasks

    def mark_used(self, label: str, task: SeededTask) -> None:
        self.unused[label].remove(task.number)
        self._retried.discard((label, task.number))

    def put_back(self, label: str, task: SeededTask) -> None:
        """Give this task again before any new one, in the order that a resumed run would."""
        bisect.insort(self._to_repeat[label], task.number)

    def retry_later(self, label: str, task: SeededTask) -> None:
        """Put back a task that an outage cost. One that fails again may be at fault itself."""
        if (label, task.number) in self._retried:
            self.mark_used(label, task)
        else:
            self._retried.add((label, task.number))
            self.put_back(label, task)

    def _given(self, label: str) -> int:
        return self.sampled[label] - len(self._to_repeat.get(label, ()))

    def _share_given(self, label: str) -> float:
        """The environment with the lowest value is furthest behind its share (Sainte-Laguë)."""
        given = self._given(label) - self._given_before_weights[label]
        return (given + 0.5) / self._weights[label]


def held_out(split: Split, count: int, seed: int, label: str) -> list[SeededTask]:
    """A random sample, which is the same for every seed and step.

    A larger one need not hold the tasks of a smaller one, so evaluations are paired by task id.
    """
    sample = np.random.default_rng(0).choice(len(split), min(count, len(split)), replace=False)
    return [
        SeededTask(split[index], (seed, label, "eval", index), number)
        for number, index in enumerate(sorted(sample.tolist()))
    ]


def warn_of_overlap(train: Split, eval_tasks: Sequence[SeededTask]) -> None:
    """Catch an environment that ignores `split`, from the first of its training tasks."""
    if not eval_tasks:
        return
    first = (train[index] for index in range(min(len(train), OVERLAP_SAMPLE)))
    ids = {repr(seeded.task.id) for seeded in eval_tasks}
    seen = {_as_text(task) for task in first if repr(task.id) in ids}
    if shared := [seeded.task.id for seeded in eval_tasks if _as_text(seeded.task) in seen]:
        log.warning(
            "%d evaluation tasks, such as %r, are training tasks too, so the scores are not held "
            "out. Make tasks(split) return other tasks for 'eval'.",
            len(shared),
            shared[0],
        )


def _as_text(task: Task) -> str:
    return repr(by_content(vars(task)))
