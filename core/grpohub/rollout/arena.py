"""From tasks to scored groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpohub.api.tokens import Branch
from grpohub.api.values import Episode
from grpohub.rollout.game import Game, Rules
from grpohub.rollout.model_player import TokenPlayer
from grpohub.rollout.playing import Player, play_games
from grpohub.rollout.scoring import Scorer
from grpohub.rollout.tasks import Draw


@dataclass(frozen=True)
class Group:
    """The scored episodes of one task, and each one's tokens."""

    env: str
    """The environment's label."""
    episodes: list[Episode]
    branches: list[list[Branch]]


@dataclass(frozen=True)
class Arena:
    """One environment with its rules and rewards."""

    label: str
    rules: Rules
    scorer: Scorer
    concurrency: int
    lockstep: bool

    def play(self, draws: Sequence[Draw], group_size: int, player: Player) -> list[Group]:
        tables = [[Game(self.rules, draw, n) for n in range(group_size)] for draw in draws]
        games = [game for table in tables for game in table]
        play_games(games, player, self.concurrency, self.lockstep)
        scored = self.scorer.score([[game.episode() for game in table] for table in tables])
        return [
            Group(self.label, episodes, [_tokens(player, game) for game in table])
            for episodes, table in zip(scored, tables, strict=True)
        ]


def _tokens(player: Player, game: Game) -> list[Branch]:
    return player.collect(game) if isinstance(player, TokenPlayer) else []
