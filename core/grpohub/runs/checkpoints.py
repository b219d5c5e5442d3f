"""Saving and finding a run's checkpoints."""

import secrets
import shlex
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

import pydantic

from grpohub.config.schema import HELD_OUT_REWARD
from grpohub.errors import RunError, UsageError, describe
from grpohub.runs import disk, tinker_checkpoint
from grpohub.runs.checksums import Checksum, checksums_of, folder_damage
from grpohub.runs.inputs import Inputs, WeightsRecord
from grpohub.runs.reading import FORMAT, check_format, read_record

STATE = "state.json"
TENSORS = "training.safetensors"


class Best(pydantic.BaseModel):
    step: int
    reward: float
    """The held-out reward of that step, whichever metric picked it."""
    metric: str = HELD_OUT_REWARD
    value: float | None = None
    """The metric's value, if that is not the reward."""

    @property
    def score(self) -> float:
        return self.reward if self.value is None else self.value


class Training(pydantic.BaseModel):
    """What resuming needs, besides tensors."""

    updates: int = 0
    drawn: dict[str, int] = {}
    """How many tasks have been sampled so far, by environment."""
    drawn_before_weights: dict[str, int] = {}
    """How many of those were given before the weights of the mix last changed."""
    examples: int | None = None
    """The sum of the steps' batch sizes, which is the place in `sft.data`. Older ones lack it."""
    unlearned: dict[str, list[int]] = {}
    """The numbers of tasks sampled but not yet trained on, which a resumed run rolls out again."""
    retried: list[tuple[str, int]] = []
    """The environments and numbers of those that an outage has cost their first try."""
    advantages: dict[str, dict[str, Any]] = {}
    """The advantage's state, by environment."""
    lagged: list[int] = []
    """The versions of the weights that are kept for `sampling.lag`."""
    pending: dict[str, Any] | None = None
    """The step's metrics, if the run stopped before their line was written."""
    evaluations: list[dict[str, Any]] = []
    """The first and the latest evaluation, without their episodes."""
    best: Best | None = None
    """The evaluation with the highest `checkpoint.metric`. Step 0 can be it, with no checkpoint."""
    evaluations_since_best: int = 0
    scored_since: int = 0
    """The step after which a resume last altered the held-out reward. The three fields above
    count only evaluations since then."""
    earlier_bests: list[Best] = []
    """The best evaluation before each such change, whose checkpoint is kept."""
    opponent_step: int | None = None
    """The step whose held-out episodes the win rates so far were measured against."""
    changes: int = 0
    """How many lines of `changes.jsonl` this state has taken in."""

    def track_best(self, candidate: Best) -> bool:
        """Take in an evaluation, and return whether it is a new best. Step 0's counts too."""
        if self.best is not None and candidate.score <= self.best.score:
            self.evaluations_since_best += 1
            return False
        self.best = candidate
        self.evaluations_since_best = 0
        return True


class State(pydantic.BaseModel):
    """What a checkpoint's weights belong to."""

    format: int = FORMAT
    step: int
    base: str
    """The model that the run began with: its name on the hub, its folder, or its plugin."""
    base_weights: WeightsRecord | None = None
    """The weights that `base` stood for. Older checkpoints do not say."""
    plugin_seed: int | None = None
    """If the base is a plugin, the seed that it was built with."""
    plugin_weights: Path | None = None
    """The trained weights that the plugin's model had before this run, if any."""
    lora_targets: str | list[str] | None = None
    quantization: Literal["none", "nf4"] = "none"
    """How the base was quantised under the adapter."""
    training: Training = Training()
    inputs: Inputs = Inputs()
    checksums: dict[str, Checksum] | None = None
    """Of each other file in the checkpoint. Older checkpoints have none."""


def path_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def name_of(run: Path, tag: int | str) -> str:
    """`RUN:STEP` or `RUN:best`, as it is typed in a shell."""
    return shlex.quote(f"{run}:{tag}")


def short_name(checkpoint: Path) -> str:
    return name_of(checkpoint.parents[1], step_of(checkpoint))


def run_of(folder: Path) -> Path | None:
    """The run that this folder is a checkpoint of, if it is one."""
    run = folder.parent.parent
    return run if (folder / STATE).is_file() and (run / "run.json").is_file() else None


def save(
    run: Path,
    state: State,
    write_tensors: Callable[[Path], None],
    check_folder: Callable[[], None] = lambda: None,
) -> Path:
    """Save a checkpoint atomically: its folder gets its name only once it is complete.

    `check_folder` is called just before that, and raises if `run` is no longer this run's.
    """
    final = path_of(run, state.step)
    with disk.writing(run):
        if final.exists():  # a step's tensors never change
            try:
                checksums = read_state(final).checksums
            except UsageError as error:
                raise RunError(f"cannot write {final}: {error}") from error
            disk.write_whole(final / STATE, _as_json(state, checksums))
        else:
            _write(final, state, write_tensors, check_folder)
    return final


def _write(
    final: Path,
    state: State,
    write_tensors: Callable[[Path], None],
    check_folder: Callable[[], None],
) -> None:
    try:
        # Should another run take the folder's name meanwhile, its draft has another name.
        with disk.writing_folder(final, tag=f"-{secrets.token_hex(4)}") as draft:
            write_tensors(draft)
            (draft / STATE).write_text(_as_json(state, checksums_of(draft)), encoding="utf-8")
            check_folder()
    except Exception as error:  # safetensors and tokenizers have their own errors for a full disk
        check_folder()
        raise RunError(f"cannot write {final}: {describe(error)}") from error


def _as_json(state: State, checksums: dict[str, Checksum] | None) -> str:
    return state.model_copy(update={"checksums": checksums}).model_dump_json(indent=2) + "\n"


def find_damage(checkpoint: Path, weights_only: bool = False) -> str | None:
    """A sentence about its first damaged file. `weights_only` skips what only a resume reads."""
    try:
        state = read_record(State, checkpoint / STATE)
    except UsageError as error:
        return str(error)
    # A newer format is no damage, so it is refused and no older checkpoint takes its place.
    check_format(checkpoint / STATE, state.format)
    checksums = state.checksums or {}
    names = _expected_files(checkpoint, state) if state.checksums is None else checksums
    needed = (name for name in names if not (weights_only and name == TENSORS))
    return folder_damage(checkpoint, {name: checksums.get(name) for name in needed})


def _expected_files(checkpoint: Path, state: State) -> list[str]:
    """The files of a checkpoint that does not list its own."""
    names = {file.name for file in checkpoint.iterdir() if not file.name.startswith(".")}
    if tinker_checkpoint.FILE in names:
        return sorted(names)
    if state.lora_targets or "adapter_config.json" in names:
        names |= {"adapter_config.json", "adapter_model.safetensors"}
    elif "model.safetensors.index.json" not in names:
        names |= {"config.json", "model.safetensors"}
    return sorted(names | {TENSORS})


def check_loadable(folder: Path) -> None:
    """Refuse a checkpoint whose model is damaged. Any other folder passes."""
    is_in_run = folder.parent.name == "checkpoints" and (folder.parents[1] / "run.json").exists()
    is_checkpoint = (folder / STATE).exists() or (is_in_run and folder in every(folder.parents[1]))
    if not is_checkpoint or (damage := find_damage(folder, weights_only=True)) is None:
        return
    other = newest_loadable(folder.parents[1]) if is_in_run else None
    if other is None:
        raise UsageError(f"{damage} Restore the checkpoint from a copy.")
    raise UsageError(f"{damage} For the newest intact weights, give {short_name(other)}")


def newest_loadable(run: Path) -> Path | None:
    intact = (path for path in reversed(every(run)) if not find_damage(path, weights_only=True))
    return next(intact, None)


def prune(run: Path, kept: Collection[Path]) -> None:
    """The newest go first, so that none that is left after a kill names a removed one as best."""
    for checkpoint in reversed(every(run)):
        if checkpoint not in kept:
            with disk.writing(run):
                shutil.rmtree(checkpoint.rename(disk.partial(checkpoint)))


def latest(run: Path) -> Path:
    if not (found := every(run)):
        raise UsageError(f"the run {run} has no checkpoint yet; see the setting checkpoint.every.")
    return found[-1]


def read_state(checkpoint: Path) -> State:
    state = read_record(State, checkpoint / STATE)
    check_format(checkpoint / STATE, state.format)
    return state


def every(run: Path) -> list[Path]:
    """The run's checkpoints, from the oldest to the newest."""
    named = (path for path in run.glob("checkpoints/step-*") if path.name[5:].isdecimal())
    return sorted(named, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name[5:])
