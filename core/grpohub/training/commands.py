"""Training and evaluating from a plan: what the command line and the Python calls share."""

import logging
from pathlib import Path

from grpohub.api.errors import UsageError
from grpohub.hub.files import running
from grpohub.rollout.playing import Player, solver
from grpohub.runs.folder import RunFolder, check_free, fresh_path
from grpohub.settings.plan import Plan
from grpohub.settings.saving import to_toml
from grpohub.training.grpo import Grpo
from grpohub.training.imitation import Imitation
from grpohub.training.loop import run
from grpohub.training.measures import Evaluation, summarise
from grpohub.training.parts import build_arena, closing, held_out_draws, provenance
from grpohub.training.progress import Progress
from grpohub.training.results import Result
from grpohub.training.setup import Setup
from grpohub.training.sources import find_source

log = logging.getLogger(__name__)


def run_training(
    plan: Plan, out: Path | None, progress: Progress, supervised: bool = False
) -> Result:
    """The folder is made last, so a run that cannot start leaves nothing behind."""
    if running:
        raise UsageError(
            f"{running[-1]} starts training when it is imported; put that call under "
            "`if __name__ == '__main__':`."
        )
    if out is not None:
        check_free(out := out.expanduser())
    with closing(plan):
        source, model = find_source(plan)  # first, because a method imports torch
        method = Imitation(plan) if supervised else Grpo(plan)
        facts = {"command": method.command, "environment": provenance(plan)}
        filled = {"model": model, **method.filled}
        setup = Setup(plan, source, method.order, method.loss, method.temperature, filled)
        hardware = setup.actor.policy.network.placement.describe()
        path = out or fresh_path(plan.label + "-sft" * supervised)
        folder = RunFolder(path, to_toml(setup.settings), hardware, facts)
        where = f"{hardware['device']}, {hardware['precision']}"
        title = f"{plan.settings.model} on {plan.label} ({where})"
        progress.start(title, setup.settings.steps, folder.path)
        return run(setup, method, folder, progress)


def run_evaluation(plan: Plan, solve: bool = False) -> Evaluation:
    with closing(plan):
        return _evaluate(plan, solve)


def _evaluate(plan: Plan, solve: bool) -> Evaluation:
    settings, draws = plan.settings, held_out_draws(plan)
    source = None if solve else find_source(plan)[0]
    arena = build_arena(plan)
    player: Player = solver
    if source is not None:
        from grpohub.training.actor import Actor

        if settings.eval.draws > 1 and not settings.eval.temperature:
            log.warning("At eval.temperature = 0 all draws are the same; raise it for best-of-k.")
        player = Actor(settings, source, frozen=True).player(settings.eval.temperature or 0.0)
    return summarise(arena.play(draws, settings.eval.draws, player))
