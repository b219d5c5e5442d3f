"""Checks of the pictures in tasks."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

from grpohub.rollout.environments import training_order
from grpohub.tools.check.findings import Finding, Verdict, short
from grpohub.tools.check.scripted import JUNK, ScriptRunner, always
from grpohub.types.content import parse_content
from grpohub.types.image_parts import image_parts
from grpohub.types.task import Task
from grpohub.types.trajectory import SeededTask

DECODE_SECONDS = 20


def check_images(
    runner: ScriptRunner, read: Mapping[str, Sequence[Task]], verdict: Verdict
) -> bool:
    """Decode the pictures of as many prompts as is cheap, and return whether all are whole."""
    tasks = [task for task in _alternating(read) if image_parts(task.prompt)]
    deadline = time.monotonic() + DECODE_SECONDS
    bad = []
    for number, task in enumerate(tasks):
        if time.monotonic() > deadline:
            left = len(tasks) - number
            verdict.skipped.append(f"the pictures of {left:,} tasks, for lack of time")
            break
        if problem := _problem(runner, task):
            bad.append(f"task {short(task.id)}: {problem}")
    if bad:
        message = f"In {len(bad):,} of {len(tasks):,} tasks, a picture cannot be shown to a model."
        fix = "Replace those pictures, or remove their tasks."
        verdict.findings.append(Finding("bad-picture", message, "; ".join(bad[:5]), fix))
    return not bad


def adds_images(runner: ScriptRunner) -> bool:
    """Whether the environment shows pictures that its task's prompt does not hold."""
    task = training_order(runner.spec).task(0)
    ((episode,),) = runner.run([task], always(JUNK), scored=False)
    return len(image_parts(episode.messages)) > len(image_parts(task.task.prompt))


def _alternating(splits: Mapping[str, Sequence[Task]]) -> Iterator[Task]:
    """The splits take turns, so that a deadline cuts both alike."""
    return filter(None, itertools.chain(*itertools.zip_longest(*splits.values())))


def _problem(runner: ScriptRunner, task: Task) -> str | None:
    try:
        parse_content(image_parts(task.prompt))
    except ValueError as error:
        # An environment need not show a prompt as it is, and may complete a picture's path.
        ((episode,),) = runner.run([SeededTask(task, (0,))], always(JUNK), scored=False)
        return None if episode.messages else str(error)
    return None
