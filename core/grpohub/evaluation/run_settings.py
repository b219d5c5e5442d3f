"""Telling the user when a run is evaluated with other settings than it was trained with."""

import logging
import shlex
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from grpohub.config.dicts import SettingsDict, flatten, merge
from grpohub.config.request import object_keys
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.config.saving import to_toml
from grpohub.errors import UsageError
from grpohub.runs.migrations import read_settings
from grpohub.runs.names import run_of

log = logging.getLogger(__name__)

EPISODE_KEYS = ("env.*", "rewards.*.weight", "sampling.max_tokens", "rollout.max_turns")
"""Patterns of the settings that decide an episode's task, length or reward.

They belong to the evaluation, so a model does not bring them along as it does its chat settings.
"""


def warn_of_other_settings(run_config: RunConfig, model: Path) -> None:
    """If the model is a run's checkpoint, name the run's settings that defaults replace here."""
    if (run := run_of(model)) is None:
        return
    config = run / "config.toml"
    try:
        saved = read_settings(config)
    except UsageError as error:
        log.warning("The settings of the run %s cannot be checked: %s", run, error)
        return
    changes = [
        change
        for spec in run_config.envs
        for change in _changes(spec, flatten(_saved_for(spec, saved)))
    ]
    if not changes:
        return
    advice = f"To evaluate with the run's settings: --config {shlex.quote(str(config))}"
    if object_keys(saved):
        advice = (
            "It was made from Python objects, so give rows and rewards as files, with --set "
            "env.path=FILE and --reward FILE.py:FUNCTION, and other settings with --set."
        )
    log.warning(
        "The run %s was trained with other settings than it gets here: %s. %s",
        run,
        "; ".join(changes),
        advice,
    )


def _saved_for(spec: EnvSpec, saved: SettingsDict) -> SettingsDict:
    """The run's settings for this environment. There are none if the run did not have it."""
    name = spec.settings.environment
    if saved.get("environment") == name:
        return saved
    tables = {
        label: table for label, table in saved.get("envs", {}).items() if table.get("name") == name
    }
    table = tables.get(spec.label) or next(iter(tables.values()), None)
    return {} if table is None else merge(saved, table)


def _changes(spec: EnvSpec, saved: SettingsDict) -> Iterator[str]:
    # The settings pass through TOML, so that paths and tuples compare as they were saved.
    current = flatten(tomllib.loads(to_toml(spec.settings)))
    chosen = flatten(spec.explicit)
    for key, value in saved.items():
        shapes_episodes = any(fnmatchcase(key, pattern) for pattern in EPISODE_KEYS)
        rewards_were_chosen = key.startswith("rewards.") and not spec.settings.default_rewards
        was_chosen = key in chosen or rewards_were_chosen
        if shapes_episodes and not was_chosen and current.get(key) != value:
            here = f"{current[key]!r:.60}" if key in current else "not set"
            yield f"{spec.prefix}{key} = {value!r:.60} (here {here})"
