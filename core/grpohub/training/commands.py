"""Training and evaluating from plans: what the command line and the Python calls share."""

import logging
from pathlib import Path

from grpohub.api.errors import UsageError
from grpohub.hub.files import running
from grpohub.rollout.playing import Player, solver
from grpohub.runs.folder import RunFolder, check_free, fresh_path
from grpohub.settings.mix import Mix
from grpohub.settings.saving import to_toml
from grpohub.training.curriculum import Curriculum
from grpohub.training.grpo import Grpo
from grpohub.training.imitation import Imitation
from grpohub.training.loop import Method, run
from grpohub.training.measures import Evaluation, blend, summarise
from grpohub.training.parts import build_arena, closing, held_out_draws, provenance
from grpohub.training.progress import Progress
from grpohub.training.results import Result
from grpohub.training.setup import Setup
from grpohub.training.sources import find_source

log = logging.getLogger(__name__)


def run_training(
    mix: Mix, out: Path | None, progress: Progress, supervised: bool = False
) -> Result:
    """The folder is made last, so a run that cannot start leaves nothing behind."""
    if running:
        raise UsageError(
            f"{running[-1]} starts training when it is imported; put that call under "
            "`if __name__ == '__main__':`."
        )
    if out is not None:
        check_free(out := out.expanduser())
    with closing(*mix.plans):
        source, model = find_source(mix.plans[0], mix.settings.model)
        curriculum = Curriculum(mix)
        method: Method = Imitation(curriculum) if supervised else Grpo(curriculum)
        origins = {plan.label: provenance(plan) for plan in mix.plans}
        facts = {"envs": origins} if mix.labelled else {"environment": origins[mix.label]}
        setup = Setup(mix, curriculum, source, {"model": model, **method.filled})
        method.prepare(setup)
        hardware = setup.actor.policy.network.placement.describe()
        path = out or fresh_path(mix.label + "-sft" * supervised)
        config = to_toml(setup.config(method.own))
        folder = RunFolder(path, config, hardware, {"command": method.command, **facts})
        title = (
            f"{mix.settings.model} on {mix.label} ({hardware['device']}, {hardware['precision']})"
        )
        progress.start(title, setup.settings.steps, folder.path)
        return run(setup, method, folder, progress)


def run_evaluation(mix: Mix, solve: bool = False) -> Evaluation:
    with closing(*mix.plans):
        settings, draws = mix.settings, [held_out_draws(plan) for plan in mix.plans]
        source = None if solve else find_source(mix.plans[0], settings.model)[0]
        arenas = [build_arena(plan) for plan in mix.plans]
        players: list[Player] = [solver] * len(arenas)
        if source is not None:
            from grpohub.training.actor import Actor

            if settings.eval.draws > 1 and not settings.eval.temperature:
                log.warning(
                    "At eval.temperature = 0 all draws are the same; raise it for best-of-k."
                )
            actor, temperature = Actor(settings, source, frozen=True), settings.eval.temperature
            players = [actor.player(plan.settings, temperature or 0.0) for plan in mix.plans]
        envs = {
            arena.label: summarise(arena.play(own, settings.eval.draws, player))
            for arena, own, player in zip(arenas, draws, players, strict=True)
        }
        return blend(envs, mix.weights) if mix.labelled else envs[mix.label]
