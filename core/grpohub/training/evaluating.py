"""Playing held-out tasks: in a run, and for `grpohub eval` and `gh.evaluate`."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from grpohub.api.errors import UsageError
from grpohub.policy.source import Source
from grpohub.rollout.arena import Arena
from grpohub.rollout.endpoint_player import EndpointPlayer
from grpohub.rollout.playing import Player, solver
from grpohub.rollout.tasks import Draw
from grpohub.settings.mix import Mix
from grpohub.settings.schema import Settings
from grpohub.training.backends import check_backend
from grpohub.training.measures import Evaluation, blend, summarise
from grpohub.training.parts import build_arena, closing, held_out_draws
from grpohub.training.sources import find_source

log = logging.getLogger(__name__)


def play_held_out(mix: Mix, tables: Iterable[tuple[Arena, Sequence[Draw], Player]]) -> Evaluation:
    envs = {
        arena.label: summarise(arena.play(draws, mix.settings.eval.draws, player))
        for arena, draws, player in tables
    }
    return blend(envs, mix.weights) if mix.labelled else envs[mix.label]


def run_evaluation(mix: Mix, solve: bool = False, url: str | None = None) -> Evaluation:
    with closing(*mix.plans), ExitStack() as stack:
        if url is not None and (solve or "model" not in mix.given.values):
            raise UsageError("with --url, give the endpoint's name for its model as --model.")
        settings, draws = mix.settings, [held_out_draws(plan) for plan in mix.plans]
        source = None if solve or url is not None else find_source(mix.plans[0], settings.model)[0]
        arenas = [build_arena(plan) for plan in mix.plans]
        if not solve and settings.eval.draws > 1 and not settings.eval.temperature:
            log.warning("At eval.temperature = 0 all draws are the same; raise it for best-of-k.")
        players: Sequence[Player] = [solver] * len(arenas)
        if url is not None:
            players = [_endpoint_player(url, plan.settings, stack) for plan in mix.plans]
        elif source is not None:
            players = model_players(mix, source, settings.eval.temperature or 0.0, stack)
        evaluation = play_held_out(mix, zip(arenas, draws, players, strict=True))
    if url is not None and (cut := sum(episode.cut_off for episode in evaluation.episodes)):
        log.warning("%d episodes were cut off; see the setting sampling.max_tokens.", cut)
    return evaluation


def _endpoint_player(url: str, settings: Settings, stack: ExitStack) -> Player:
    fields: dict[str, Any] = {"max_completion_tokens": settings.sampling.max_tokens}
    fields["temperature"] = settings.eval.temperature
    if variables := settings.chat.template_kwargs:
        fields["chat_template_kwargs"] = variables
    rollout = settings.rollout
    player = EndpointPlayer(url, settings.model, fields, rollout.timeout, rollout.concurrency)
    stack.callback(player.close)
    return player


def model_players(mix: Mix, source: Source, temperature: float, stack: ExitStack) -> list[Player]:
    """One for each environment, of a model that does not train."""
    check_backend(mix.settings, source)

    from grpohub.learning.reader import Reader
    from grpohub.training.actor import Actor
    from grpohub.training.policies import policy_loader

    policy = policy_loader(mix.settings, source, frozen=True)()
    policy.place()
    reader = Reader(policy.network, 1.0, token_budget=1, prefix_tree=False)
    each = [plan.settings for plan in mix.plans]
    actor = Actor(policy, each, lambda groups, tensors: reader.logprobs(groups), lag=0)
    stack.callback(actor.close)
    for line in actor.describe_sampler():
        log.info("%s", line)
    return [actor.player(settings, temperature) for settings in each]
