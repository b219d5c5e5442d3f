"""The context that sec-search's `solve` needs, with plain and with programmatic tool calls.

python benchmarks/programmatic.py [--level full] [--tasks 64]
"""

import argparse
import statistics
import sys
from typing import Any

import transformers

from grpohub.chat.template_chat import TemplateChat
from grpohub.config.plan import gather, make_plan
from grpohub.config.schema import DEFAULT_MODEL
from grpohub.rollout.demonstrations import DemonstrationPolicy
from grpohub.rollout.environments import build_rollout_env
from grpohub.rollout.worker import run_tasks
from grpohub.types.trajectory import SeededTask


def measure(tokenizer: Any, tasks: int, **options: Any) -> tuple[float, float]:
    """The mean F4, and the mean number of tokens in an episode, prompt included."""
    settings = {f"env.{name}": value for name, value in options.items()}
    plan = make_plan("sec-search", gather(None, (), settings, {}))
    chat = TemplateChat(tokenizer, {tokenizer.eos_token_id}, {})
    policy = DemonstrationPolicy(chat, sys.maxsize, sys.maxsize)
    held_out = [SeededTask(t, ("eval", n), n) for n, t in enumerate(plan.env.tasks("eval")[:tasks])]
    groups = run_tasks(build_rollout_env(plan), policy, held_out)
    lengths = [max(len(b.ids) for b in group.trajectories[0].branches) for group in groups]
    return statistics.mean(group.rewards[0] for group in groups), statistics.mean(lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--level", default="full")
    parser.add_argument("--tasks", type=int, default=64)
    given = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    for programmatic in (False, True):
        f4, tokens = measure(tokenizer, given.tasks, level=given.level, programmatic=programmatic)
        print(f"programmatic={programmatic}: F4 {f4:.3f}, {tokens:,.0f} tokens an episode")


if __name__ == "__main__":
    main()
