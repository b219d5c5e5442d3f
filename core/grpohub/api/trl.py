"""Reward functions written for TRL."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from grpohub.api.parts import attribute_of, group_reward
from grpohub.types.content import source_of, text_of
from grpohub.types.episode import Episode, assistant_indices, prompt_length
from grpohub.types.image_parts import image_parts, map_image_parts
from grpohub.types.images import Image

NONE_IS_NOT_APPLICABLE = "__grpohub_none_is_not_applicable__"
_TRL_LISTS = ("prompts", "completions", "completion_ids")


def from_trl(
    function: Callable[..., Any], conversational: bool | None = None
) -> Callable[..., Any]:
    """A group reward that calls `function(prompts, completions, completion_ids, **columns)`.

    The columns are `answer` and the keys of `task.data`. Prompts and completions are text or
    messages as the task's prompt is, unless `conversational` says which. A None from the function
    means "does not apply", as in TRL: the episode is unscored only if no other reward applies.
    Pictures are PIL images, and those of the prompt are also the columns `images` and `image`.
    """
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    names = {parameter.name for parameter in parameters}

    def call(episodes: Sequence[Episode]) -> Any:
        # The episodes of a group share their pictures, so each is decoded once.
        pixels_of = functools.cache(Image.decode)

        def decode(part: Any) -> dict[str, Any]:
            return {"type": "image", "image": pixels_of(Image.of(source_of(part)))}

        rows = [_row(episode, conversational, decode) for episode in episodes]
        given = {name: [row.get(name) for row in rows] for name in rows[0]} | _TRAINER_KWARGS
        return function(**{name: v for name, v in given.items() if takes_all or name in names})

    def score(episodes: Sequence[Episode]) -> list[Any]:
        return list(call(episodes))

    async def score_async(episodes: Sequence[Episode]) -> list[Any]:
        return list(await call(episodes))

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    adapted: Callable[..., Any] = score_async if is_async else score
    adapted.__name__ = attribute_of(function, "__name__") or type(function).__name__
    adapted.__doc__ = function.__doc__
    vars(adapted)[NONE_IS_NOT_APPLICABLE] = True
    return group_reward(adapted)


def is_written_for_trl(function: Callable[..., Any]) -> bool:
    """Whether it needs one of the lists that TRL passes to a reward function."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return False
    needed = [p for p in parameters if p.default is p.empty]
    return any(p.name in _TRL_LISTS for p in (*parameters[:1], *needed))


def _ignore_log(*arguments: Any, **options: Any) -> None:
    pass


_TRAINER_KWARGS: dict[str, Any] = {
    "trainer_state": None,
    "log_extra": _ignore_log,
    "log_metric": _ignore_log,
}


def _row(
    episode: Episode, conversational: bool | None, decode: Callable[[Any], Any]
) -> dict[str, Any]:
    # TRL leaves the thinking block in the text, and its format rewards look for it there.
    task = episode.task
    messages = map_image_parts(decode, episode.messages)
    first = prompt_length(episode)
    text = episode.raw_reply or episode.reply
    for last in assistant_indices(messages)[-1:] if text != episode.reply else ():
        messages[last] = {**messages[last], "content": text}
    prompt: Any
    completion: Any
    if conversational is None:
        conversational = not isinstance(task.prompt, str)
    if conversational:
        prompt = messages[:first]
        completion = messages[first:] or [{"role": "assistant", "content": ""}]
    else:
        prompt = (
            task.prompt if isinstance(task.prompt, str) else text_of(task.prompt[-1]["content"])
        )
        completion = text
    fixed = {"prompts": prompt, "completions": completion, "completion_ids": episode.completion_ids}
    images = [part["image"] for part in image_parts(messages[:first])]
    columns = {"images": images, "image": images[0]} if images else {}
    return {"answer": task.answer, **columns, **task.data, **fixed}
