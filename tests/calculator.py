"""A small tool environment."""

from typing import Literal

import grpohub as gh


class Calculator(gh.ToolEnv):
    """Add numbers with a tool, and submit the sum."""

    max_turns = 4
    defaults = {"sampling.max_tokens": 160, "eval.tasks": 2}

    def tasks(self, split):
        firsts = range(4) if split == "train" else range(4, 6)
        return [gh.Task(str(n), f"Add {n} and 2.", n + 2, {"numbers": [n, 2]}) for n in firsts]

    @gh.tool
    def add(self, numbers: list[int], note: str = "", base: Literal[2, 10] = 10) -> dict:
        """Add whole numbers.

        Args:
            numbers: What to add.
        """
        if not numbers:
            raise gh.ToolError("give a number")
        return {"sum": sum(numbers), "note": note}

    @gh.tool
    def submit(self, answer: int) -> None:
        """Hand in the sum."""
        self.end(reward=float(answer == self.task.answer))

    def solve(self):
        if self.metrics["tool_calls"]:
            return self.write_call("submit", answer=self.task.answer)
        return self.write_call("add", numbers=self.task.data["numbers"], note="7")
