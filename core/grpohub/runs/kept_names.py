"""Keeping `RUN:best` at the checkpoint that it meant when a run or a study began."""

import logging
from dataclasses import replace
from pathlib import Path

from grpohub.config.dicts import SettingsDict, flatten, merge, nest
from grpohub.config.mix import without_env_prefix
from grpohub.config.request import RunRequest
from grpohub.runs.names import BEST, RunStep, split_tag

log = logging.getLogger(__name__)


def with_kept_names(request: RunRequest, saved: SettingsDict) -> RunRequest:
    """The request with the saved checkpoints in place of the names that they were found by.

    The same command can then be given again, though that run's best has moved or is gone.
    """
    saved_values = flatten(saved)
    kept = {}
    for key, name in flatten(request.values).items():
        if not (isinstance(name, str) and key.rpartition(".")[2] in ("model", "template")):
            continue
        run, tag = split_tag(name)
        # A resume may change any other model, and a run's plain name asks for its newest weights.
        if tag is None and key != "model":
            continue
        for saved_key, value in saved_values.items():
            is_same_setting = key in (saved_key, without_env_prefix(saved_key))
            step = _step_in(run, str(value)) if is_same_setting else None
            if step is not None and _may_mean(tag, step):
                kept[key] = value
                log.info("%s = %s stays step %d, which it was at the start.", key, name, step)
                break
    texts = {key: text for key, text in request.flag_texts.items() if key not in kept}
    return replace(request, flags=merge(request.flags, nest(kept)), flag_texts=texts)


def _step_in(run: Path, lasting_name: str) -> int | None:
    """The step of this run that has that name. Neither need exist any more."""
    digits = lasting_name.rpartition("step-")[2]
    step = int(digits) if digits.isdecimal() else 0
    return step if RunStep(run, step).lasting_name == lasting_name else None


def _may_mean(tag: str | None, step: int) -> bool:
    return tag is None or tag == BEST or (tag.isdecimal() and int(tag) == step)
