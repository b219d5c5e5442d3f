"""Checks of the tasks alone."""

import functools
import os
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from grpohub.api.env import Env, EnvConfig
from grpohub.rollout.tasks import Split
from grpohub.tools.check.findings import Finding, short
from grpohub.types.image_digests import by_content
from grpohub.types.image_parts import image_parts
from grpohub.types.task import Task

READ_SECONDS = 0.5
MIN_TASKS = 16


def first_tasks(split: Split) -> list[Task]:
    """Read tasks until a deadline, because a lazily generated split may be huge."""
    tasks = list[Task]()
    deadline = time.monotonic() + READ_SECONDS
    while len(tasks) < len(split) and (len(tasks) < MIN_TASKS or time.monotonic() < deadline):
        tasks.append(split[len(tasks)])
        # Comparing tasks reads their pictures, so that time counts too.
        for part in image_parts(tasks[-1].prompt):
            by_content(part)
    return tasks


def check_ids(train: Sequence[Task], held_out: Sequence[Task]) -> Iterator[Finding]:
    fix = "Give each task an id of its own, such as f'{split}-{number}'."
    for name, tasks in (("train", train), ("eval", held_out)):
        for repeated, count in Counter(str(task.id) for task in tasks).most_common(1):
            if count > 1:
                example = f"{count} tasks have the id {short(repeated)}"
                yield Finding("duplicate-ids", f"Ids repeat in the {name} split.", example, fix)
    contents = {str(task.id): _content(task) for task in train}
    for task in held_out:
        if contents.get(str(task.id), _content(task)) != _content(task):
            message = "An id names one task in training and another in evaluation."
            yield Finding("ids-in-both-splits", message, short(task.id), fix, "warning")
            return


def check_held_out(
    train: Sequence[Task], held_out: Sequence[Task], shows_data: bool
) -> Iterator[Finding]:
    content = functools.partial(_content, with_data=shows_data)
    seen = {content(task): task for task in train}
    if len(seen) == 1 and train[0].answer is None:  # The tasks differ only by their seeds.
        ids = {task.id: task for task in train}
        pairs = [(task, ids[task.id]) for task in held_out if task.id in ids]
    else:
        pairs = [(task, seen[content(task)]) for task in held_out if content(task) in seen]
    if pairs:
        task, duplicate = pairs[0]
        prompt = short(by_content(task.prompt))
        yield Finding(
            "eval-in-train",
            f"{len(pairs)} of {len(held_out)} evaluation tasks are training tasks too.",
            f"eval {short(task.id)} and train {short(duplicate.id)} both ask {prompt}",
            "Divide the tasks by their content, as by zlib.crc32 of the prompt, and use `split`.",
        )


@contextmanager
def outline_in_subprocess(env: Env) -> Iterator[Future[dict[str, list[Any]]]]:
    """Build the first tasks in the background, in a process with a different hash seed."""
    import loky

    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    worker = loky.ProcessPoolExecutor(1, env={"PYTHONHASHSEED": seed})
    try:
        yield worker.submit(outline_anew, type(env), env.config)
    finally:
        worker.shutdown(kill_workers=True)


def outline_anew(cls: type[Env], config: EnvConfig) -> dict[str, list[Any]]:
    env = cls(config)
    return outline({name: Split(env, name) for name in ("train", "eval")})


def outline(splits: Mapping[str, Split | Sequence[Task]]) -> dict[str, list[Any]]:
    """The first tasks' ids, prompts and plain answers. Other values may compare by identity."""
    return {
        name: [
            (
                t.id,
                by_content(t.prompt),
                t.answer if isinstance(t.answer, str | int | float) else None,
            )
            for t in (tasks[index] for index in range(min(MIN_TASKS, len(tasks))))
        ]
        for name, tasks in splits.items()
    }


def check_stable(local: dict[str, list[Any]], remote: dict[str, list[Any]]) -> Iterator[Finding]:
    for name in local:
        for one, other in zip_longest(local[name], remote[name]):
            if one != other:
                yield Finding(
                    "unstable-tasks",
                    "Another instance or process has other tasks, so a run cannot be repeated, and "
                    "a later evaluation may use its training tasks.",
                    f"{short(one)} became {short(other)}",
                    "Use a generator of their own, such as random.Random(split), sort sets, and "
                    "take zlib.crc32 in place of hash().",
                )
                return


def _content(task: Task, with_data: bool = False) -> Hashable:
    data = task.data if with_data or task.answer is None else None
    prompt = " ".join(str(by_content(task.prompt)).split())
    return prompt, str(by_content(task.answer)), str(by_content(data))
