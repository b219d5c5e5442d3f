"""The PIL images that a task holds, which are mutable and may not have been decoded yet."""

import copy
from typing import Any

import PIL.Image

from grpohub.errors import UsageError
from grpohub.types.images import load_pixels
from grpohub.types.task import Task


def pil_images_in(value: Any) -> list[PIL.Image.Image]:
    """Those in a task, or in nested lists and dicts."""
    images = []
    seen = set()
    pending = [value.prompt, value.answer, value.data] if isinstance(value, Task) else [value]
    while pending:
        item = pending.pop()
        if isinstance(item, PIL.Image.Image):
            images.append(item)
        elif isinstance(item, dict | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item
    return images


def copy_task(task: Task) -> Task:
    """A deep copy. Copying decodes a picture, so each is checked against the limits first."""
    copies: dict[int, Any] = {}
    for image in pil_images_in(task):
        try:
            load_pixels(image)
        except ValueError as error:
            raise UsageError(f"task {task.id!r}: {error}") from None
        # A deep copy of an opened file keeps its class but not the state that the class needs.
        copies[id(image)] = image.copy()
    return copy.deepcopy(task, copies)
