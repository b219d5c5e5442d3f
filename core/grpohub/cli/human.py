"""`grpohub play`: a person gives the replies."""

import ast
import asyncio
import queue
import re
import sys
import time
from concurrent.futures import Future

from grpohub.chat.replies import Reply
from grpohub.cli import results, terminal
from grpohub.cli.describing import tool_rows
from grpohub.config.run_config import EnvSpec
from grpohub.errors import RunError, UsageError
from grpohub.evaluation.metrics import summarise
from grpohub.rollout.environments import build_rollout_env, closing, training_order
from grpohub.rollout.tasks import Split
from grpohub.rollout.turn import RolloutPolicy, RolloutView, Turn
from grpohub.rollout.worker import run_tasks
from grpohub.types.episode import Stop
from grpohub.types.image_parts import with_placeholders
from grpohub.types.messages import Message
from grpohub.types.sampling import Result
from grpohub.types.tool_calls import write_call
from grpohub.types.tool_descriptions import ToolSchemas
from grpohub.types.trajectory import SeededTask

SEARCH_SECONDS = 10


def play(spec: EnvSpec, task_id: str | None) -> None:
    person = _HumanPolicy()
    with closing(spec):
        seeded_task = training_order(spec).task(0) if task_id is None else _find(spec, task_id)
        terminal.say(
            f"Task {seeded_task.task.id!r}. A line that ends in \\ goes on; Ctrl-D gives up.\n"
        )
        groups = run_tasks(build_rollout_env(spec), person, [seeded_task])
    (episode,) = groups[0].episodes
    person.show_updates()
    terminal.section(
        f"\nThe episode ended: {episode.stop}", results.scores(spec, summarise(groups))
    )
    if episode.reward is None:
        raise RunError(f"the episode could not be scored: {episode.error}")


def _find(spec: EnvSpec, task_id: str) -> SeededTask:
    deadline = time.monotonic() + SEARCH_SECONDS
    for name in ("eval", "train"):
        split = Split(spec.env, name)
        for index in range(len(split)):
            if time.monotonic() >= deadline:
                break
            if str(split[index].id) == task_id:
                return SeededTask(split[index], (spec.settings.seed, spec.label, name, index))
    timed_out = time.monotonic() >= deadline
    time_limit = f" in {SEARCH_SECONDS} s of looking" if timed_out else ""
    raise UsageError(f"no task {task_id!r} was found{time_limit}; ids look like {split[0].id!r}.")


class _HumanPolicy(RolloutPolicy):
    """Reads the replies on the main thread, where Ctrl-C can interrupt the reading."""

    def __init__(self) -> None:
        self._rollout: RolloutView | None = None
        self._questions = queue.SimpleQueue[tuple[Turn, Future[Reply | Stop]] | None]()
        self._shown: list[Message] = []
        self._rewards_shown = 0

    async def reply(self, turn: Turn) -> Reply | Stop:
        answer = Future[Reply | Stop]()
        self._questions.put((turn, answer))
        return await asyncio.wrap_future(answer)

    def wait(self, future: Future[Result]) -> Result:
        future.add_done_callback(lambda _: self._questions.put(None))
        while (question := self._questions.get()) is not None:
            turn, answer = question
            answer.set_result(self._ask(turn))
        return future.result()

    def _ask(self, turn: Turn) -> Reply | Stop:
        if self._rollout is None:
            terminal.section(
                'Tools: type calls as name("text", key=3); name()', tool_rows(turn.tools)
            )
        self._rollout = turn.rollout
        self._show(turn.messages)
        while (text := _read_reply()) is not None:
            if (reply := _parse_calls(text, turn.tools)) is not None:
                typed = turn.reply_from_text(reply)
                # The reply counts as shown. It replaces a prefill, which it includes.
                if turn.prefill is not None:
                    self._shown.pop()
                self._shown.append(turn.as_message(typed))
                return typed
            terminal.say('That call cannot be read; put text in quotes, as in name("text").')
        return "max_turns"

    def show_updates(self) -> None:
        """Show what the environment has said and given since the last reply."""
        if (rollout := self._rollout) is None:
            return
        self._show(rollout.messages)
        if rollout.final_observation and isinstance(rollout.final_observation, str):
            terminal.say(rollout.final_observation)

    def _show(self, messages: list[Message]) -> None:
        """Show new step rewards, and the messages from the first that was not shown last."""
        step_rewards = self._rollout.step_rewards if self._rollout else []
        for reward in step_rewards[self._rewards_shown :]:
            terminal.say(f"step reward {reward:+.3g}", "green" if reward > 0 else "yellow")
        self._rewards_shown = len(step_rewards)
        seen = 0
        for message, shown in zip(messages, self._shown, strict=False):
            if message != shown:
                break
            seen += 1
        for message in messages[seen:]:
            terminal.say(f"{message.role}:", "cyan")
            terminal.say(with_placeholders(message.to_dict()).text)
        self._shown = list(messages)


def _read_reply() -> str | None:
    lines: list[str] = []
    try:
        while (line := input("... " if lines else "> ")).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return None
    text = "\n".join([*lines, line]).removesuffix("\r")
    if not sys.stdin.isatty():  # Piped input is not echoed.
        terminal.say(text)
    return text


def _parse_calls(text: str, tools: ToolSchemas) -> str | None:
    """Turn name(value, key=value) into a tool call, or give None for a mistyped one.

    Nothing is run: values must be literals.
    """
    keys = {t["function"]["name"]: list(t["function"]["parameters"]["properties"]) for t in tools}
    # The name of an MCP server's tool may have a dash, which Python would read as a minus.
    aliases = {f"_tool_{n}": name for n, name in enumerate(keys) if not name.isidentifier()}
    code = text.strip()
    for alias, name in aliases.items():
        code = re.sub(rf"^{re.escape(name)}(?=\()", alias, code, flags=re.MULTILINE)
    calls = []
    try:
        for statement in ast.parse(code).body if tools else ():
            match statement:
                case ast.Expr(ast.Call(ast.Name(typed), args, keywords)):
                    name = aliases.get(typed, typed)
                    # A surplus positional value gets a key that the tool will refuse.
                    names = [*keys.get(name, ()), *(f"value {n + 1}" for n in range(len(args)))]
                    nodes = [*zip(names, args, strict=False), *((k.arg, k.value) for k in keywords)]
                    calls.append(write_call(name, {k: ast.literal_eval(v) for k, v in nodes}))
                case _:
                    return text
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return None if text.partition("(")[0].strip() in keys else text
    return "\n".join(calls) or text
