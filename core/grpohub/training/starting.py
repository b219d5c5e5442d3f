"""Starting a run, or resuming one: what the command line and the Python calls share."""

import logging
import math
import tomllib
from contextlib import ExitStack
from pathlib import Path

from grpohub.api.errors import UsageError
from grpohub.hub.files import running
from grpohub.policy.source import Source
from grpohub.runs import checkpoints, disk
from grpohub.runs.folder import DIFFICULTY, RunFolder, check_free, fresh_path, locked
from grpohub.runs.reading import read_about, read_metrics
from grpohub.settings.layers import Given, Layer, read_file
from grpohub.settings.mix import Asked, Mix, make_mix
from grpohub.settings.resuming import check_given_again, check_unchanged, on_top_of, unsaved
from grpohub.settings.saving import to_toml
from grpohub.training import loop
from grpohub.training.curriculum import Curriculum
from grpohub.training.grpo import Grpo
from grpohub.training.imitation import Imitation
from grpohub.training.keeping import Keeper
from grpohub.training.parts import closing, provenance
from grpohub.training.progress import Progress
from grpohub.training.results import Result
from grpohub.training.setup import Setup
from grpohub.training.sources import find_source
from grpohub.training.team import Team, leading
from grpohub.training.tracking import Trackers

log = logging.getLogger(__name__)


class Start:
    """A run as it was asked for. `command` is "train" or "sft"."""

    def __init__(
        self, command: str, asked: Asked, given: Given, out: Path | None, resume: bool = False
    ) -> None:
        if running:
            raise UsageError(
                f"{running[-1]} starts training when it is imported; put that call under "
                "`if __name__ == '__main__':`."
            )
        self.command, self._given, self._out = command, given, out and out.expanduser()
        self._resumed = self._run_to_resume(bool(asked)) if resume else None
        self._saved: Layer = {}
        if self._resumed is None and self._out is not None:
            check_free(self._out)
        # A run that was killed in its first moment has no settings yet.
        if self._resumed and (config := self._resumed / "config.toml").exists():
            self._saved = read_file(config)
            check_given_again(read_about(self._resumed).unsaved, given, self._resumed)
            given = on_top_of(self._saved, asked, given, self._resumed)
        self.mix: Mix = make_mix(asked, given)

    def _run_to_resume(self, named: bool) -> Path | None:
        if (out := self._out) is None:
            raise UsageError("--resume needs the run's folder, as --out DIR.")
        can_start = named or self._given.values.keys() & {"environment", "envs"}
        if can_start and not (out / "run.json").exists():
            log.warning("There is no run in %s to resume, so a new one starts.", out)
            return None
        if (command := read_about(out).command) != self.command:
            raise UsageError(
                f"{out} is a run of `grpohub {command}`. To start from its weights, give it as "
                "--model, and choose another --out."
            )
        return out

    def run(self, progress: Progress) -> Result:
        """A new run's folder is made last, so a run that cannot start leaves nothing behind."""
        mix, resumed = self.mix, self._resumed
        with leading() as team, closing(*mix.plans), ExitStack() as stack:
            folder = stack.enter_context(locked(resumed)) if resumed else None
            checkpoint = checkpoints.every(resumed)[-1:] if resumed else []
            if resumed and not checkpoint:
                self._check_never_saved(resumed)
            setup, method, trackers = self._set_up(progress, team, stack, *checkpoint)
            hardware = setup.hardware
            config = to_toml(setup.config(method.own))
            if folder is None:
                origins = {plan.label: provenance(plan) for plan in mix.plans}
                facts = {"envs": origins} if mix.labelled else {"environment": origins[mix.label]}
                lost = unsaved(tomllib.loads(config), self._given)
                path = self._out or fresh_path(mix.label + "-sft" * (self.command == "sft"))
                folder = stack.enter_context(locked(path))
                folder.start(hardware, {"command": self.command, **facts, "unsaved": lost})
            keeper = Keeper(setup, folder, self.command, *checkpoint)
            folder.set_config(config)
            folder.rewind(keeper.next_step, keeper.state.step)
            if keeper.next_step > setup.settings.steps:  # it was killed at its very end
                checkpoints.prune(folder.path, keeper.state, setup.settings.checkpoint.keep)
            where = f"{hardware['device']}, {hardware['precision']}"
            where += f", {team.rank.count} ranks" if team else ""
            title = f"{mix.settings.model} on {mix.label} ({where})"
            progress.start(title, setup.settings.steps, folder.path, keeper.state.step)
            setup.log_fast_paths()
            with trackers.following(folder, tomllib.loads(config), keeper.next_step):
                loop.run(setup, method, folder, keeper, trackers)
            result = _result(folder, keeper)
            if team:
                team.result = result
            return result

    def _check_never_saved(self, run: Path) -> None:
        """Starting over drops the history, which a run that lost its checkpoints must keep."""
        done = max((row["step"] for row in read_metrics(run)), default=0)
        every = self._saved.get("checkpoint", {}).get("every") or math.inf
        saving = any(run.glob(f"checkpoints/{disk.PARTIAL}"))
        if done > every or (done == self._saved.get("steps") and not saving):
            raise UsageError(
                f"{run} has made {done} steps, but its checkpoints are gone, so it cannot be "
                "resumed; choose another --out."
            )
        if done:
            log.warning("%s stopped before its first checkpoint, so it starts over.", run)

    def _set_up(
        self,
        progress: Progress,
        team: Team | None,
        stack: ExitStack,
        checkpoint: Path | None = None,
    ) -> tuple[Setup, loop.Method, Trackers]:
        mix, (source, model) = self.mix, self._source(checkpoint)
        curriculum, measured = Curriculum(mix), self._resumed and self._resumed / DIFFICULTY
        method: loop.Method = (
            Imitation(curriculum)
            if self.command == "sft"
            else Grpo(curriculum, measured if measured and measured.exists() else None)
        )
        trackers = Trackers(mix.plans[0], progress)
        filled = {"model": model, "trackers": trackers.filled, **method.filled}
        if self._resumed and self._saved:
            now = mix.joined(
                {plan.label: filled | {**method.own.get(plan.label, {})} for plan in mix.plans}
            )
            check_unchanged(self._saved, tomllib.loads(to_toml(now)), self._given, self._resumed)
        if checkpoint and (done := checkpoints.read_state(checkpoint).step) > mix.settings.steps:
            raise UsageError(f"{self._resumed} has made {done} steps; `steps` cannot be fewer.")
        setup = Setup(mix, curriculum, source, filled, team, stack)
        method.prepare(setup)
        return setup, method, trackers

    def _source(self, checkpoint: Path | None) -> tuple[Source, str]:
        """A resumed run has its own weights, so the checkpoint that it began from may be gone."""
        plan, name = self.mix.plans[0], self.mix.settings.model
        if checkpoint is None:
            return find_source(plan, name)
        name = name if name == self._saved.get("model") else find_source(plan, name)[1]
        return find_source(plan, str(checkpoint))[0], name


def _result(folder: RunFolder, keeper: Keeper) -> Result:
    run, best, evaluations = folder.path, keeper.state.training.best, keeper.evaluations
    before, after = (evaluations[0], evaluations[-1]) if evaluations else (None, None)
    kept = checkpoints.path_of(run, best.step) if best else None
    return Result(run, checkpoints.latest(run), before, after, read_metrics(run), kept)
