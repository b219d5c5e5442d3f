"""Comparing a resumed run's settings and inputs with those of its checkpoint."""

import logging
from dataclasses import dataclass
from pathlib import Path

from grpohub.config.dicts import flatten
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError
from grpohub.runs.changes import Change, read_changes, settings_before
from grpohub.runs.checkpoints import short_name
from grpohub.runs.inputs import Inputs
from grpohub.runs.reading import read_about
from grpohub.runs.resume.changeable import alters_score, check_allowed, describe_change, differences
from grpohub.runs.resume.inputs import changed_inputs, check_same_tasks
from grpohub.runs.resume.resumption import Resumption
from grpohub.runs.resume.unsaved import secret_keys, unsaved_keys

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    """What `changes.jsonl` holds once a run is resumed."""

    earlier: tuple[Change, ...] = ()
    """Those that the checkpoint has taken in."""
    new: Change | None = None

    @property
    def lines(self) -> tuple[Change, ...]:
        return self.earlier if self.new is None else (*self.earlier, self.new)

    def announce(self, steps: int) -> None:
        if self.new is None:
            return
        for key, value in self.new.settings.items():
            log.info("After step %d, %s.", self.new.step, describe_change(key, value))
        for key, changed in self.new.inputs.items():
            log.warning("After step %d, %s.", self.new.step, changed.describe(key))
        if self.new.step == steps:
            log.warning("The run has made all its %d steps. To train on, raise --steps.", steps)


def find_changes(resumption: Resumption, config: RunConfig, inputs: Inputs) -> Changes:
    """What has changed since the checkpoint was saved. What cannot change is refused."""
    if resumption.folder is None:
        return Changes()
    run = resumption.folder.path
    changes = _compare(run, resumption, config, inputs) if resumption.settings else Changes()
    if resumption.step > config.settings.steps:
        raise UsageError(f"{run} has made {resumption.step} steps; `steps` cannot be fewer.")
    return changes


def _compare(run: Path, resumption: Resumption, config: RunConfig, inputs: Inputs) -> Changes:
    saved = resumption.settings
    state = resumption.state
    given = config.request.flags
    # A change that came after the checkpoint is in `config.toml` already. It now holds from the
    # checkpoint's step on, since the steps after that one are run again.
    taken_in = state.training.changes if state else 0
    recorded = read_changes(run, resumption.from_step)
    old = settings_before(saved, recorded[taken_in:])
    new = flatten(config.as_saved)
    earlier = tuple(recorded[:taken_in])
    left_out = earlier[-1].unsaved if earlier else read_about(run).unsaved
    changed = differences(old, new, given, left_out)
    advice = "start anew in another --out."
    if checkpoint := resumption.checkpoint:
        advice = f"start a new run from its weights with --model {short_name(checkpoint)}"
    check_allowed(changed, run, advice)
    check_same_tasks(resumption.inputs, inputs, config.envs, run, advice)
    edited = changed_inputs(resumption.inputs, inputs, config.envs, changed)
    # The next resume must ask for a secret that is new, or that an older grpohub had saved.
    not_saved = {*unsaved_keys(config.as_saved, given), *(secret_keys(saved) - new.keys())}
    new_secrets = (secret_keys(given) | secret_keys(saved)) & (not_saved - set(left_out))
    if not (changed or edited or new_secrets):
        return Changes(earlier)
    is_score_edited = any(each.alters_score for each in edited.values())
    change = Change(
        step=resumption.step,
        settings=changed,
        inputs=edited,
        alters_score=alters_score(changed, old, new) or is_score_edited,
        unsaved=sorted(not_saved),
        before_evaluation=state is None or state.training.pending is not None,
    )
    return Changes(earlier, change)
