"""Running a study's runs, one after another, and summing them up."""

import gc
import itertools
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from grpohub.app.progress import Progress
from grpohub.app.run import Run
from grpohub.backends import distributed
from grpohub.backends.ranks import current_rank
from grpohub.config.parsing import read_file
from grpohub.config.request import RunRequest
from grpohub.errors import RunError, did_you_mean
from grpohub.registry.reloading import holding_inputs
from grpohub.runs import checkpoints
from grpohub.runs.folder import RunFolder, locked
from grpohub.runs.kept_names import with_kept_names
from grpohub.runs.reading import read_metrics
from grpohub.tools.report.page import Preface, write_report
from grpohub.tools.study import folder
from grpohub.tools.study.arms import Arms
from grpohub.tools.study.design import Design, read_design
from grpohub.tools.study.inputs import check_same_inputs
from grpohub.tools.study.old_defaults import old_defaults, with_defaults
from grpohub.tools.study.outcome import COLUMNS, History, Outcome, judge
from grpohub.tools.study.reducing import take

log = logging.getLogger(__name__)

Display = Callable[[], AbstractContextManager[Progress]]
"""A factory for the progress display of one run."""


def run_study(file: Path, flags: RunRequest, out: Path, resume: bool, display: Display) -> Outcome:
    design = read_design(file)
    folder.check_out(out, resume)
    arms = Arms(design, flags)
    arms.check()
    requests = {arm: arms.request(arm, 0) for arm in design.arms}
    if warm_up := arms.warm_up():
        requests[folder.WARM_UP] = warm_up
    with locked(out) as study_folder, holding_inputs():
        beforehand = folder.record(out, design, requests)
        try:
            _run_all(design, arms, study_folder, display)
        except (KeyboardInterrupt, SystemExit):
            log.warning("To resume the whole study, repeat its command with --resume.")
            raise
        distributed.announce_run(False)
        return _summarize(design, out, beforehand)


def _run_all(design: Design, arms: Arms, study_folder: RunFolder, display: Display) -> None:
    """Run seed by seed, so that an interrupted study has complete pairs."""
    out = study_folder.path
    warm_up = arms.warm_up()
    defaults = old_defaults(design, arms, out)
    runs = [(arm, seed) for seed in design.seeds for arm in design.arms]
    for number, (arm, seed) in enumerate(runs, 1):
        run = folder.run_path(out, arm, seed)
        if folder.is_finished(run):
            continue
        model = (
            _warm_up_checkpoint(warm_up, out / folder.WARM_UP, run, display) if warm_up else None
        )
        log.info("Run %d of %d: %s, seed %d.", number, len(runs), arm, seed)
        request = arms.request(arm, seed, model)
        if not (run / "config.toml").exists():
            request = with_defaults(request, defaults.get(arm, {}))
            # The runs start from the same weights, even if `RUN:best` moves between them.
            for begun in sorted(out.glob("*/seed-*/config.toml")):
                request = with_kept_names(request, read_file(begun))
        try:
            _finish("train", request, run, display)
        except RunError as error:
            study_folder.check_owned()
            folder.record_stop(out, run.relative_to(out).as_posix(), str(error))
            if current_rank():  # The ranks may be out of sync.
                raise
            log.warning("This run stopped, and the study goes on: %s", error)
        else:
            if seed == design.seeds[0]:
                _warn_of_missing_metrics(design, run)


def _warm_up_checkpoint(
    warm_up: RunRequest, warm_up_dir: Path, run: Path, display: Display
) -> Path:
    """The warm-up checkpoint. A begun run keeps its saved path, even if the study has moved."""
    if checkpoints.every(run):
        return Path(read_file(run / "config.toml")["model"])
    if not (folder.is_finished(warm_up_dir) and checkpoints.every(warm_up_dir)):
        _finish("sft", warm_up, warm_up_dir, display)
    return checkpoints.latest(warm_up_dir).resolve()


def _finish(command: str, request: RunRequest, run: Path, display: Display) -> None:
    gc.collect()  # Reference cycles keep the previous run's model alive.
    start = Run(command, request, run, resume=(run / "run.json").exists())
    distributed.announce_run(True)
    with display() as progress:
        start.run(progress)


def _warn_of_missing_metrics(design: Design, run: Path) -> None:
    rows = read_metrics(run)
    for name, measure in design.measures.items():
        if math.isnan(take(measure, rows)):
            hint = did_you_mean(measure.metric, set().union(*rows) - {measure.metric}, cutoff=0.85)
            log.warning(
                "measures.%s: %s has no %r at those steps%s", name, run, measure.metric, hint
            )


def _summarize(design: Design, out: Path, beforehand: bool) -> Outcome:
    paths = {arm: [folder.run_path(out, arm, seed) for seed in design.seeds] for arm in design.arms}
    every_run = list(itertools.chain(*paths.values()))
    runs = {
        arm: [read_metrics(run) if folder.is_finished(run) else [] for run in arm_paths]
        for arm, arm_paths in paths.items()
    }
    for arm_paths in paths.values():
        folder.check_alike(arm_paths, "steps")
        folder.check_alike(arm_paths, "eval.patience")
        folder.check_not_altered(arm_paths)
    if design.warm_up is None:
        folder.check_alike(every_run, "model")
    check_same_inputs(list(paths.values()))
    names = {run.relative_to(out).as_posix() for run in every_run}
    stops = {run: cause for run, cause in folder.stops(out).items() if run in names}
    stopped = {run: cause for run, cause in stops.items() if not folder.is_finished(out / run)}
    resumed = {run: cause for run, cause in stops.items() if run not in stopped}
    outcome = judge(design, runs, History(stopped, resumed, beforehand))
    folder.write(out, folder.RESULTS, outcome.as_json())
    if begun := [run for run in every_run if (run / "config.toml").exists()]:
        table = [COLUMNS, *outcome.table()]
        notes = list(outcome.notes())
        preface = Preface(design.question, table, notes, outcome.verdict)
        write_report(begun, out / folder.REPORT, preface)
    return outcome
