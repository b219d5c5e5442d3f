"""The argument `rewards` of the Python functions, as tables of settings."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from grpohub.api.parts import Reward, mark_of
from grpohub.api.trl import from_trl, is_written_for_trl
from grpohub.config.dicts import SettingsDict
from grpohub.errors import UsageError
from grpohub.registry.files import label_of
from grpohub.registry.scope import object_name

# A function whose first parameter has such a name expects text, and would misread an episode.
_TEXT_PARAMETERS = (
    *("completion", "prompt", "reply", "response", "output", "text", "answer"),
    *("data_source", "solution_str"),
)
_FORMS = "[my_function, 'numeric'] or {my_function: 1.0, 'numeric': 0.5}"


def reward_tables(rewards: Any) -> tuple[SettingsDict, dict[str, Any]]:
    """Each reward's table by label, and the functions by the names that the tables give them.

    A function's label is its own name, numbered if that is taken.
    """
    entries = [_entry(key, value) for key, value in _pairs(rewards)]
    chosen_labels = {label for label, _ in entries}
    tables: SettingsDict = {}
    functions = {}
    for label, reward in entries:
        source = reward.source
        if label is None:
            label = _free_label(source, {*chosen_labels, *tables})
        if not isinstance(source, str):
            functions[object_name(label)] = _as_reward(source, label)
            source = object_name(label)
        elif label in tables:
            raise UsageError(
                f"--reward names {label!r} twice; to use one reward twice, give it two labels: "
                f"--set rewards.LABEL.name={source}"
            )
        name = {} if source == label else {"name": source}
        tables[label] = {**name, "weight": reward.weight, **reward.options}
    return tables, functions


def _pairs(rewards: Any) -> list[tuple[Any, Any]]:
    if isinstance(rewards, Mapping):
        return list(rewards.items())
    if rewards is None:
        return []
    is_one = isinstance(rewards, str) or callable(rewards) or not isinstance(rewards, Iterable)
    items = [rewards] if is_one else rewards
    return [_split_weight(item) if isinstance(item, str) else (item, 1.0) for item in items]


def _split_weight(flag: str) -> tuple[str, str | float]:
    """The name and the weight of NAME[=WEIGHT]."""
    name, equals, weight = flag.rpartition("=")
    return (name, weight) if equals else (flag, 1.0)


def _entry(key: Any, value: Any) -> tuple[str | None, Reward]:
    """The reward, and its label. A function has none unless the user chose one."""
    label = None
    if isinstance(key, str) and (callable(value) or isinstance(value, Reward)):
        label = key or None
        reward = value if isinstance(value, Reward) else Reward(value)
    elif isinstance(key, Reward):
        if value != 1.0:
            raise UsageError(f"give the weight of {key!r} inside it, and put it in a list.")
        reward = key
    else:
        reward = Reward(key, value)
    if not (isinstance(reward.source, str) or callable(reward.source)):
        raise UsageError(
            f"`rewards` takes functions and names, as in {_FORMS}, not {reward.source!r:.80}."
        )
    if label is None and isinstance(reward.source, str):
        label = label_of(reward.source)
    return label, reward


def _free_label(function: Any, taken: Collection[str | None]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    stem = re.sub(r"[^\w-]", "", name) or "reward"
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(label for label in candidates if label not in taken)


def _as_reward(function: Callable[..., Any], label: str) -> Callable[..., Any]:
    """The function, adapted if it is written for TRL. Refused if it cannot take an episode."""
    if mark_of(function) or inspect.isclass(function):
        return function
    if hasattr(function, "state_dict") and hasattr(function, "config"):
        raise UsageError(
            f"the reward {label!r} is a model; pass a function that scores `episode.reply` with it."
        )
    if is_written_for_trl(function):
        return from_trl(function)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        raise UsageError(f"the reward {label!r} must be a function of an episode.") from None
    first = next(iter(parameters), None)
    if first is not None and first.name == "episodes":
        raise UsageError(
            f"the reward {label!r} takes `episodes`; to get a group's episodes, mark it with "
            "@gh.group_reward."
        )
    if first is None or not _takes_episode(first):
        raise UsageError(
            f"the reward {label!r} takes ({', '.join(p.name for p in parameters)}), but a reward "
            "takes an `episode`, and reads `episode.reply` and `episode.task.answer`. A function "
            "of TRL's lists must name `completions`, or be wrapped in gh.from_trl."
        )
    return function


def _takes_episode(parameter: inspect.Parameter) -> bool:
    is_positional = parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
    expects_text = parameter.name in _TEXT_PARAMETERS or parameter.annotation in (str, "str")
    return is_positional and not expects_text
