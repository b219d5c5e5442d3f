"""One running game of TextArena, and the checks that a game can run."""

import copy
import difflib
import re
import sys
from collections.abc import Mapping
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

import grpohub as gh
from grpohub_textarena.isolation import Generators, import_game, isolated

MAX_PLAYERS = 15
CALL_A_HOSTED_MODEL = {"Debate", "GuessWho", "ScenarioPlanning", "TwentyQuestions"}
NLTK_COMMAND = "python -m nltk.downloader words averaged_perceptron_tagger_eng"


class Game:
    """A game with random number generators of its own. It starts as TextArena's does for `seed`."""

    def __init__(self, game_id: str, options: Mapping[str, Any], players: int, seed: int) -> None:
        self._generators = Generators(seed)
        self._move_was_legal = True
        # Some games change their arguments, which the registry gives to every instance.
        arguments = copy.deepcopy({**ENV_REGISTRY[game_id].kwargs, **options})
        with isolated(self._generators):
            self._env = textarena.make(game_id, **arguments)
            self._env.reset(num_players=players, seed=seed)
        if (needed := self._env.state.num_players) != players:
            raise ValueError(f"it is for {needed} players, not {players}")
        if players == 1 and not isinstance(self._env.state, textarena.SinglePlayerState):
            raise ValueError("it is for several players")
        self._watch_for_invalid_moves()
        self._end_when_all_are_eliminated()
        self.is_over = False
        self.player, self.observation = self._observe()

    def move(self, action: str) -> bool:
        """Make the current player's move. Returns whether the game accepted it."""
        self._move_was_legal = True
        with isolated(self._generators):
            self.is_over, _ = self._env.step(action)
        if not self.is_over:
            self.player, self.observation = self._observe()
        return self._move_was_legal

    def result(self) -> tuple[dict[int, float], str]:
        """Each player's reward in a game that is over, and the game's reason for them."""
        with isolated(self._generators):
            rewards, details = self._env.close()
        reason = details[self.player].get("reason") or ""
        return {player: float(reward) for player, reward in rewards.items()}, reason

    def _observe(self) -> tuple[int, str]:
        with isolated(self._generators):
            return self._env.get_observation()

    def _watch_for_invalid_moves(self) -> None:
        # TextArena's results mention only an invalid move that ends the game.
        state = self._env.state
        set_invalid_move = state.set_invalid_move

        def record(*arguments: Any, **options: Any) -> Any:
            self._move_was_legal = False
            # Countdown and three other games pass the reward before the reason.
            if len(arguments) == 2 and isinstance(arguments[1], str):
                arguments = arguments[::-1]
            return set_invalid_move(*arguments, **options)

        state.set_invalid_move = record

    def _end_when_all_are_eliminated(self) -> None:
        # TextArena would search for the next player for ever.
        state = self._env.state
        step = state.step

        def guarded_step(*arguments: Any, **options: Any) -> Any:
            everyone = set(range(state.num_players))
            if not state.done and everyone <= set(getattr(state, "elimination_order", ())):
                state.set_winners([], "Every player was eliminated.")
            return step(*arguments, **options)

        state.step = guarded_step


def check_id(game_id: str) -> None:
    """Raise `UsageError` unless TextArena has this game in a form that a policy can play."""
    if game_id not in ENV_REGISTRY:
        close = difflib.get_close_matches(game_id, ENV_REGISTRY, 1)
        hint = f"did you mean {close[0]!r}?" if close else "an ID looks like 'TicTacToe-v0'."
        raise gh.UsageError(f"TextArena has no game {game_id!r}; {hint}")
    if game_id.endswith("-raw"):
        raise gh.UsageError(
            f"the observations of {game_id} are not text; use {game_id.removesuffix('-raw')}."
        )
    if game_id.partition("-")[0] in CALL_A_HOSTED_MODEL:
        raise gh.UsageError(
            f"{game_id} sends the replies to a hosted model at OpenRouter, whose failures would "
            "count as lost games; choose another game."
        )
    if game_id.startswith("CharacterConclave"):
        raise gh.UsageError(f"TextArena's {game_id} raises on every move; choose another game.")


def load_game(game_id: str, options: Mapping[str, Any], players: int | None) -> int:
    """Import the game and start it once. Returns `players`, or else the fewest that it takes."""
    entry_point = ENV_REGISTRY[game_id].entry_point
    module = entry_point.partition(":")[0] if isinstance(entry_point, str) else None
    try:
        import_game(module or entry_point.__module__)
        return _first_that_starts(game_id, options, players)
    except Exception as error:
        cause = _explain(error, has_settings=bool(options or players))
        raise gh.UsageError(f"TextArena's {game_id} does not start: {cause}") from error


def _first_that_starts(game_id: str, options: Mapping[str, Any], players: int | None) -> int:
    refusals = []
    for count in [players] if players else range(1, MAX_PLAYERS + 1):
        try:
            Game(game_id, options, count, seed=0)
        except (AssertionError, ValueError) as refusal:
            refusals.append(refusal)
        else:
            return count
    raise refusals[0]


def _explain(error: Exception, has_settings: bool) -> str:
    if isinstance(error, SyntaxError) and sys.version_info < (3, 12):
        return "its source needs Python 3.12 or later."
    if isinstance(error, LookupError) and "nltk" in str(error).lower():
        return f"it needs NLTK's word lists. Download them once with: {NLTK_COMMAND}"
    message = re.sub(r"\s+", " ", str(error)).strip(" .")
    advice = "Check env.options and env.players." if has_settings else "Choose another game."
    return f"{type(error).__name__}: {message}. {advice}"
