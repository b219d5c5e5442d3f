"""Migrating a stored run's settings, so that a new default does not change what the run does.

A run saves every setting that is not None, so one that its `config.toml` lacks is newer than the
run. A new setting whose default changes behaviour gets an entry here with the value that keeps
the old behaviour. Its default must not be None, or new runs would lack it too.
"""

from pathlib import Path
from typing import Any

from grpohub.config.layers import Layer, merge, nest, read_file

RUN_WIDE: Layer = {"sft.version": 1}
"""The old values of the settings that a mix's environments share, by dotted key."""

BY_ENVIRONMENT: dict[str, Layer] = {
    "dataset": {"env.version": 1},
    "reverse-text": {"env.favour_long": False, "env.length_reward": False},
    "sec-search": {"env.examples": False},
    "svg": {"env.examples": False},
}
"""The old values of options, and of other `mix.PER_ENV_KEYS`, by environment and dotted key."""


def read_settings(path: Path) -> Layer:
    """A settings file. A run's `config.toml` is migrated, and any other gets today's defaults."""
    values = read_file(path)
    is_of_a_run = path.name == "config.toml" and path.expanduser().with_name("run.json").is_file()
    return migrated(values) if is_of_a_run else values


def migrated(saved: Layer) -> Layer:
    """A run's saved settings, with the old value of each setting that is newer than the run."""
    values = merge(nest(RUN_WIDE), _with_old_values(saved, "environment"))
    if isinstance(envs := saved.get("envs"), dict):
        values["envs"] = {label: _with_old_values(table, "name") for label, table in envs.items()}
    return values


def _with_old_values(table: Any, name_key: str) -> Any:
    if not isinstance(table, dict):  # The validation of the settings reports this.
        return table
    # A bundled environment that a plugin shadows is saved under its full name.
    name = str(table.get(name_key)).removeprefix("grpohub/")
    return merge(nest(BY_ENVIRONMENT.get(name, {})), table)
