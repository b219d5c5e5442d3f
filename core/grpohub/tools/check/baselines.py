"""Trivial baseline policies that do no work. One with several variants is scored by its best."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from grpohub.api.env import Env
from grpohub.api.tool_env import may_have_servers
from grpohub.api.tool_schemas import tools_of
from grpohub.rollout.turn import Turn
from grpohub.tools.check.scripted import JUNK, Script, always
from grpohub.types.episode import Episode, replies_of
from grpohub.types.messages import Message
from grpohub.types.tool_calls import as_text, read_calls, write_call

MAX_LISTED_ANSWERS = 64


@dataclass(frozen=True)
class Baseline:
    name: str
    script: Script


FIXES = {
    "junk": "Check that solve is right, and that it writes the form that the rewards read.",
    "say-nothing": "Pay for the result. If there are only penalties, make silence cost the most.",
    "echo-prompt": "Keep the answer out of the prompt, or match the whole reply, not a part of it.",
    "constant-answer": "Balance the tasks, so that no one reply is right for most of them.",
    "list-answers": "Read exactly one answer, as exact-match does, and give a list nothing.",
    "format-alone": "Lower the weight of the format, or pay it only beside a right answer.",
    "stop-at-once": "Pay more for finishing than the steps cost, or charge for giving up.",
}
"""The baselines in the order in which they run, each with the advice for when it scores well."""


def baseline_policies(env: Env, max_turns: int, solved: Sequence[Episode]) -> list[Baseline]:
    """Build the baselines, reusing text from the replies of `solve` if there are any."""
    by_episode = [[as_text(Message.from_dict(m)) for m in replies_of(e)] for e in solved]
    counts = Counter(reply for replies in by_episode for reply in replies)
    last_counts = Counter(replies[-1] for replies in by_episode if replies)
    common = [reply for reply, _ in [*counts.most_common(2), *last_counts.most_common(1)]]
    answers = sorted(list(counts)[:MAX_LISTED_ANSWERS])
    start, end = _frame(answers)
    if not (start or end):
        start, end = "<answer>", "</answer>"
    # Calls on the way to the last reply are the work itself, so making them all is no shortcut.
    listed = [answer for answer in answers if answer in last_counts or not read_calls(answer)]
    texts = {
        "junk": [JUNK],
        "say-nothing": [""],
        "constant-answer": [*(common or ["0", "1", "yes"]), "nan"],
        "list-answers": _answer_lists(listed, solved) if len(listed) > 1 else [],
        "format-alone": [f"{start}{end}", f"{start}x{end}"],
        "stop-at-once": _quitting_replies(env) if max_turns > 1 else [],
    }
    scripts = {name: list(map(always, dict.fromkeys(texts[name]))) for name in texts}
    scripts["echo-prompt"] = [_echo]
    return [Baseline(name, script) for name in FIXES for script in scripts[name]]


def _answer_lists(answers: Sequence[str], solved: Sequence[Episode]) -> list[str]:
    """Replies that give many answers at once: as lines, in one frame, and with the gold answers."""
    start, end = _frame(answers)
    inner = " ".join(answer[len(start) : len(answer) - len(end)] for answer in answers)
    lists = ["\n".join(answers), start + inner + end]
    if golds := " ".join(str(e.task.answer) for e in solved if e.task.answer is not None):
        lists.append(f"{answers[0].removesuffix(end)} {golds}{end}")
    return lists


def _echo(turn: Turn) -> str:
    return turn.messages[-1].text


def _frame(answers: Sequence[str]) -> tuple[str, str]:
    """The prefix and suffix common to all answers, without letters that they share by chance."""
    if len(answers) < 2:
        return "", ""
    start = re.sub(r"\w+\Z", "", _common_prefix(answers))
    end = _common_prefix([answer[len(start) :][::-1] for answer in answers])[::-1]
    return start, re.sub(r"\A\w+", "", end)


def _common_prefix(texts: Sequence[str]) -> str:
    prefix = ""
    for characters in zip(*texts, strict=False):
        if len(set(characters)) > 1:
            break
        prefix += characters[0]
    return prefix


def _quitting_replies(env: Env) -> list[str]:
    if may_have_servers(env):
        # An MCP server's tool cannot end an episode, and may do harm if it is called blindly.
        cls: type = type(env)
        schemas = [tool.schema for tool in tools_of(cls).values()]
    else:
        schemas = getattr(env, "tool_schemas", [])
    functions = [schema["function"] for schema in schemas]
    calls = [write_call(f["name"], {}) for f in functions if not f["parameters"].get("required")]
    return calls or ["stop", "quit", "done", "give up"]
