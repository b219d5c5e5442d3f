"""The context that sec-search's `solve` needs, with plain and with programmatic tool calls."""

import statistics
import sys
from typing import Any

import transformers

from grpohub.app.arguments import python_request
from grpohub.chat.template_chat import TemplateChat
from grpohub.config.resolve import resolve
from grpohub.config.schema import DEFAULT_MODEL
from grpohub.rollout.environments import build_rollout_env
from grpohub.rollout.policies import DemonstrationPolicy
from grpohub.rollout.worker import run_tasks
from grpohub.types.trajectory import SeededTask
from measuring import print_table


def measure(tokenizer: Any, tasks: int, **options: Any) -> tuple[float, float]:
    """The mean F4, and the mean number of tokens in an episode, prompt included."""
    settings = {f"env.{name}": value for name, value in options.items()}
    (spec,) = resolve(python_request("sec-search", settings=settings)).envs
    chat = TemplateChat(tokenizer, {tokenizer.eos_token_id}, {})
    policy = DemonstrationPolicy(chat, sys.maxsize, sys.maxsize)
    held_out = [SeededTask(t, ("eval", n), n) for n, t in enumerate(spec.env.tasks("eval")[:tasks])]
    groups = run_tasks(build_rollout_env(spec), policy, held_out)
    lengths = [max(len(b.ids) for b in group.trajectories[0].branches) for group in groups]
    return statistics.mean(group.rewards[0] for group in groups), statistics.mean(lengths)


def main(model: str = DEFAULT_MODEL, level: str = "full", tasks: int = 64) -> None:
    """Print the mean F4 and episode length for each kind of call."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = []
    for programmatic in (False, True):
        f4, tokens = measure(tokenizer, tasks, level=level, programmatic=programmatic)
        rows.append({"programmatic": programmatic, "F4": f"{f4:.3f}", "tokens": f"{tokens:,.0f}"})
    print_table(rows)
