"""The player that samples its replies from a model, and records their tokens."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from grpohub.api.tokens import Branch, with_turn
from grpohub.api.values import Stop
from grpohub.rollout.chat import Chat, Transcript
from grpohub.rollout.game import Game
from grpohub.rollout.replies import Reply
from grpohub.rollout.seeds import derive
from grpohub.sampling.protocol import Request, Sampler

log = logging.getLogger(__name__)


@dataclass
class _Seat:
    transcript: Transcript
    branches: list[Branch] = field(default_factory=list)
    messages_seen: int = 0


@dataclass
class ModelPlayer:
    """Call it for replies; `collect` then gives each finished game's tokens."""

    sampler: Sampler
    chat: Chat
    max_tokens: int
    max_context: int
    temperature: float
    _seats: dict[Game, _Seat] = field(default_factory=dict, init=False)
    _told_of_long_prompts: bool = field(default=False, init=False)

    def __call__(self, games: Sequence[Game]) -> list[Reply | Stop]:
        requests = {game: request for game in games if (request := self._request(game))}
        completions = self.sampler.sample(list(requests.values()))
        replies = {}
        for (game, request), completion in zip(requests.items(), completions, strict=True):
            seat = self._seats[game]
            seat.branches = with_turn(
                seat.branches, request.prompt, completion.ids, completion.logprobs
            )
            replies[game] = seat.transcript.reply(completion)
        return [replies.get(game, "max_context") for game in games]

    def collect(self, game: Game) -> list[Branch]:
        return self._seats.pop(game).branches if game in self._seats else []

    def _request(self, game: Game) -> Request | None:
        if game not in self._seats:
            self._seats[game] = _Seat(self.chat.open())
        seat = self._seats[game]
        prompt = seat.transcript.prompt(game.messages[seat.messages_seen :])
        seat.messages_seen = len(game.messages) + 1  # the transcript knows the reply by its ids
        room = min(self.max_tokens, self.max_context - len(prompt))
        if room > 0:
            seed = derive(*game.draw.purpose, game.member, len(game.replies))
            return Request(prompt, room, self.temperature, seed, self.chat.stop_ids)
        if not game.replies and not self._told_of_long_prompts:
            self._told_of_long_prompts = True
            log.warning(
                "The prompt of task %r has %d tokens, which leaves no room for a reply within "
                "rollout.max_context = %d. Such episodes are scored with an empty reply.",
                game.draw.task.id,
                len(prompt),
                self.max_context,
            )
        return None
