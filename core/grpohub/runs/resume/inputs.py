"""Comparing the inputs that a resumed run has now with those that its checkpoint recorded."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from grpohub.config.run_config import EnvSpec
from grpohub.errors import UsageError
from grpohub.runs.changes import ChangedInput
from grpohub.runs.inputs import Inputs, TasksRecord
from grpohub.runs.pinned_weights import pin, pin_to
from grpohub.types.model_source import Source

_SPLIT_NOUNS = {"train": "training", "eval": "held-out"}
_FILES_OF_TASKS = ("sft.data", "difficulty.file")


def check_same_tasks(
    old: Inputs, new: Inputs, specs: Sequence[EnvSpec], run: Path, advice: str
) -> None:
    """Refuse other tasks, unless a new release of a bundled environment may have made them."""
    differences = [
        f"the file of {key} has changed"
        for key in _differing(old.files, new.files)
        if key.endswith(_FILES_OF_TASKS)
    ]
    for spec in specs:
        key = spec.key
        if key not in old.code or old.code[key].bundled == new.code[key].bundled:
            differences += _task_differences(old, new, spec.label)
    if differences:
        raise UsageError(
            f"{run} cannot be resumed, because its tasks are not those that it began with: "
            f"{'; '.join(differences)}. Its place in the order of tasks and its scores belong to "
            f"the old ones. Put them back, or {advice}"
        )


def changed_inputs(
    old: Inputs, new: Inputs, specs: Sequence[EnvSpec], changed_settings: Collection[str]
) -> dict[str, ChangedInput]:
    """The changes that a run can go on with, by their place in the settings."""
    scored = {"chat.template", *(spec.key for spec in specs)}
    for spec in specs:
        rewards = spec.settings.rewards.items()
        scored |= {f"{spec.prefix}rewards.{label}" for label, table in rewards if table.weight}
    causes = {key: ["its file"] for key in _differing(old.files, new.files)}
    for key in _differing(old.code, new.code):
        causes[key] = [f"its code in {name}" for name in _edited_files(old, new, key)]
        if old.code[key].bundled != new.code[key].bundled:
            causes[key].append("its code in grpohub")
    for spec in specs:
        if any(_task_differences(old, new, spec.label)):
            causes[spec.key].append("its tasks")
    edited = {key for key in causes if key not in new.code or _edited_files(old, new, key)}
    return {
        key: ChangedInput(changed=changed, alters_score=key in scored, is_upgrade=key not in edited)
        for key, changed in causes.items()
        # A setting that names another part is a change of its own.
        if changed and key not in changed_settings and f"{key}.name" not in changed_settings
    }


def pinned_teachers(sources: Mapping[str, Source], old: Inputs) -> dict[str, Source]:
    """Each teacher that the run had before is held to the weights that it had then."""
    pinned = {}
    for name, source in sources.items():
        if name in old.teachers:
            refusal = (
                f"the teacher {name} has other weights than it had in this run. Put the old ones "
                "back, or to change teachers, give teacher.model the new ones under another name."
            )
            source = pin_to(source, old.teachers[name], refusal)
        pinned[name] = pin(source)
    return pinned


def carried_over(old: Inputs, new: Inputs) -> Inputs:
    """The new records, with those of held-out tasks that are not read while evaluation is off."""
    tasks = {label: old.tasks.get(label, {}) | splits for label, splits in new.tasks.items()}
    return new.model_copy(update={"tasks": tasks})


def _task_differences(old: Inputs, new: Inputs, label: str) -> Iterator[str]:
    before = old.tasks.get(label, {})
    after = new.tasks[label]
    for split, record in after.items():
        if split in before and not before[split].matches(record):
            yield f"the {_SPLIT_NOUNS[split]} tasks of {label} {_how(before[split], record)}"


def _how(old: TasksRecord, new: TasksRecord) -> str:
    if old.count == new.count:
        return "have another content or order"
    return f"were {old.count:,} and are now {new.count:,}"


def _edited_files(old: Inputs, new: Inputs, key: str) -> list[str]:
    """A file that was added or removed shows as a change in the file that imports it."""
    return _differing(old.code[key].files, new.code[key].files)


def _differing(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [key for key in new if key in old and old[key] != new[key]]
