"""`grpohub eval` and `gh.evaluate`."""

import logging

from grpohub.rollout.playing import Player, solver
from grpohub.settings.mix import Mix
from grpohub.training.measures import Evaluation, blend, summarise
from grpohub.training.parts import build_arena, closing, held_out_draws
from grpohub.training.sources import find_source

log = logging.getLogger(__name__)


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
