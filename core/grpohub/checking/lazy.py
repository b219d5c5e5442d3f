"""Policies that do no work. Those with several forms count by their best."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from grpohub.api.env import Env
from grpohub.api.tool_calls import as_text, write_call
from grpohub.api.values import Episode
from grpohub.checking.bench import JUNK, Script, always
from grpohub.rollout.episode import Rollout

LONGEST_LIST = 64


@dataclass(frozen=True, eq=False)
class Lazy:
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


def lazy_policies(env: Env, max_turns: int, solved: Sequence[Episode]) -> list[Lazy]:
    """They borrow their words from the replies of `solve`, where there are any."""
    turns = [[as_text(m) for m in e.messages if m["role"] == "assistant"] for e in solved]
    counts = Counter(reply for own in turns for reply in own)
    lasts = Counter(own[-1] for own in turns if own)
    common = dict.fromkeys(reply for reply, _ in [*counts.most_common(2), *lasts.most_common(1)])
    answers = sorted(list(counts)[:LONGEST_LIST])
    start, end = _frame(answers)
    inner = " ".join(answer[len(start) : len(answer) - len(end)] for answer in answers)
    golds = " ".join(str(e.task.answer) for e in solved if e.task.answer is not None)
    lists = ["\n".join(answers), start + inner + end]
    lists += [f"{answer.removesuffix(end)} {golds}{end}" for answer in answers[:1] if golds]
    frames = [(start, end)] if start or end else [("<answer>", "</answer>")]
    texts = {
        "junk": [JUNK],
        "say-nothing": [""],
        "constant-answer": [*(common or ["0", "1", "yes"]), "nan"],
        "list-answers": lists * (len(answers) > 1),
        "format-alone": [inside.join(frame) for frame in frames for inside in ("", "x")],
        "stop-at-once": _ways_out(env) if max_turns > 1 else [],
    }
    lazy = [Lazy(name, always(text)) for name, own in texts.items() for text in dict.fromkeys(own)]
    return [*lazy[:2], Lazy("echo-prompt", _echo), *lazy[2:]]


def _echo(rollout: Rollout) -> str:
    return rollout.messages[-1]["content"]


def _frame(answers: Sequence[str]) -> tuple[str, str]:
    """What stands around every answer, without the letters that answers share by chance."""
    if len(answers) < 2:
        return "", ""
    start = re.sub(r"\w+\Z", "", _common_start(answers))
    end = _common_start([answer[len(start) :][::-1] for answer in answers])[::-1]
    return start, re.sub(r"\A\w+", "", end)


def _common_start(texts: Sequence[str]) -> str:
    columns = enumerate(zip(*texts, strict=False))
    return texts[0][: next((n for n, own in columns if len(set(own)) > 1), min(map(len, texts)))]


def _ways_out(env: Env) -> list[str]:
    functions = [tool["function"] for tool in getattr(env, "tool_schemas", ())]
    calls = [write_call(f["name"], {}) for f in functions if not f["parameters"].get("required")]
    return calls or ["stop", "quit", "done", "give up"]
