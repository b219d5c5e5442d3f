"""Keeping the defaults that a study began with, so that an upgrade does not split its runs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from grpohub.config.dicts import SettingsDict, flatten, merge, nest
from grpohub.config.mix import without_env_prefix
from grpohub.config.request import RunRequest
from grpohub.config.resolve import resolve
from grpohub.rollout.environments import closing
from grpohub.runs.changes import read_changes, settings_before
from grpohub.runs.migrations import read_settings
from grpohub.runs.resume.changeable import is_safe
from grpohub.tools.study.arms import Arms
from grpohub.tools.study.design import Design

_FROM_THE_MODEL = ("model", "lora", "quantization", "backend", "tinker")


def old_defaults(design: Design, arms: Arms, out: Path) -> dict[str, SettingsDict]:
    """For each arm, the settings whose defaults have changed since the study's runs began."""
    configs = {arm: sorted((out / arm).glob("seed-*/config.toml")) for arm in design.arms}
    if not any(configs.values()):
        return {}
    requests = {arm: arms.request(arm, design.seeds[0]) for arm in design.arms}
    today = {arm: _resolved(requests[arm]) for arm in design.arms}
    changed = {
        arm: dict(_changed(found[0], today[arm], requests[arm]))
        for arm, found in configs.items()
        if found
    }
    defaults = {}
    for arm in design.arms:
        # An arm that has not begun follows the others, wherever it has the same default today.
        sources = [arm] if arm in changed else changed
        defaults[arm] = nest(
            {
                key: value
                for source in sources
                for key, value in changed[source].items()
                if today[arm].get(key) == today[source][key] and not _is_given(key, requests[arm])
            }
        )
    return defaults


def with_defaults(request: RunRequest, defaults: SettingsDict) -> RunRequest:
    return replace(request, file=merge(defaults, request.file))


def _resolved(request: RunRequest) -> SettingsDict:
    run_config = resolve(request)
    with closing(*run_config.envs):
        return flatten(run_config.as_saved)


def _changed(
    config: Path, today: SettingsDict, request: RunRequest
) -> Iterator[tuple[str, object]]:
    saved = settings_before(read_settings(config), read_changes(config.parent))
    # A run saves `epochs` as `steps`.
    no_defaults = (*_FROM_THE_MODEL, "steps") if "epochs" in today else _FROM_THE_MODEL
    for key, value in saved.items():
        # A dataset's name may have dots, which a dotted key cannot tell from its tables'.
        if key.partition(".")[0] in no_defaults or ".commits." in key or _is_given(key, request):
            continue
        is_compared = key.startswith("eval.") or not is_safe(key)
        if is_compared and value is not None and today.get(key, value) != value:
            yield key, value


def _is_given(key: str, request: RunRequest) -> bool:
    """A mix's environments take a setting that is given for all of them."""
    keys = flatten(request.values)
    return key in keys or without_env_prefix(key) in keys
