"""Playing many games at once: environments step concurrently, and replies come in batches."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait

from grpohub.api.errors import UsageError
from grpohub.api.values import Stop
from grpohub.rollout.calls import CLOSING_SECONDS, Fault, submit
from grpohub.rollout.game import Game
from grpohub.rollout.replies import Reply, typed_reply

Player = Callable[[Sequence[Game]], Sequence[Reply | Stop]]
"""Gives each game its next reply, or the limit that ends it."""


def play_games(games: Sequence[Game], player: Player, concurrency: int, lockstep: bool) -> None:
    """Play every game to its end. In lockstep, the batches never depend on timing."""
    waiting = deque(games)
    busy: dict[Game, Future[None]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < concurrency:
                game = waiting.popleft()
                busy[game] = submit(game.start())
            done, _ = wait(
                busy.values(), return_when=ALL_COMPLETED if lockstep else FIRST_COMPLETED
            )
            ready = [game for game, future in busy.items() if future in done]
            for game in ready:
                busy.pop(game).result()
            if ready := [game for game in ready if game.stop is None]:
                for game, reply in zip(ready, player(ready), strict=True):
                    busy[game] = submit(game.advance(reply))
    except BaseException:
        for future in busy.values():
            future.cancel()
        wait([submit(game.close()) for game in games], CLOSING_SECONDS)
        raise


def scripted(replies: Iterable[str]) -> Player:
    """A player for one game. Running out of replies counts as the limit on turns."""
    script = map(typed_reply, replies)
    return lambda games: [next(script, "max_turns")]


def solver(games: Sequence[Game]) -> list[Reply]:
    """The player that asks each environment's `solve`."""
    try:
        texts = [future.result() for future in [submit(game.solve()) for game in games]]
    except Fault as fault:
        raise UsageError(f"{type(games[0].env).__name__}.solve failed: {fault}") from fault
    for game, text in zip(games, texts, strict=True):
        if text is None:
            raise UsageError(
                f"{type(game.env).__name__}.solve gives no reply for task {game.draw.task.id!r}; "
                "define it, or use a model."
            )
    return [typed_reply(text or "") for text in texts]
