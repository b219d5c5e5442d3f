"""A recursive language model: code that searches a long text and calls sub-agents."""

import functools
import re
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic

import grpohub as gh
from grpohub_long_context import solution, texts

TASKS = {"train": 100_000, "eval": 256}
INSTRUCTIONS = (
    "The variable `text` is too long to read. Search it in a ```python block, and you get what it "
    "prints. There, llm(prompt) asks a model that sees only the prompt. Then reply with the "
    "answer alone."
)
_CODE = re.compile(r"```(?:python|py)?[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL)


class LongContext(gh.AgentEnv):
    """Find, count and combine facts in a text that is far longer than the context.

    The text is in a Python variable. The model's code searches it, and calls the same model as a
    sub-agent. Evaluation asks only about people and places that training never asks about.
    """

    class Config(gh.EnvConfig):
        kind: Literal["all", "find", "count", "combine"] = "all"
        """The kind of question. `all` takes the three in turn."""
        lines: Annotated[int, pydantic.Field(ge=10, le=1_000_000)] = 10_000
        """The text's length. A line is about 10 tokens."""
        root_turns: Annotated[int, pydantic.Field(ge=3, le=100)] = 4
        """The limit on the root agent's replies, including its answer."""
        llm_calls: Annotated[int, pydantic.Field(ge=texts.MAX_REVIEWS, le=500)] = 8
        """The limit on calls of `llm` in an episode."""
        output_chars: Annotated[int, pydantic.Field(ge=20)] = 300
        """How much the model sees of what its code prints."""

    config: Config
    rewards = {"exact-match": gh.Reward("exact-match", ignore_case=True)}
    defaults = {
        "steps": 30,
        "optimizer.lr": 2e-4,
        "optimizer.schedule": "constant",
        "sampling.max_tokens": 80,
        "rollout.max_context": 512,
    }

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        self.max_turns = self.config.root_turns + self.config.llm_calls

    @classmethod
    def load(cls, config: Config) -> list[str]:
        return texts.filler(config.lines)

    def tasks(self, split: str) -> Sequence[gh.Task]:
        kind = self.config.kind
        kinds = typing.get_args(texts.Kind) if kind == "all" else (kind,)
        return gh.LazyTasks(
            TASKS[split], lambda n: texts.make_task(f"{split}-{n}", split, kinds[n % len(kinds)])
        )

    def text(self, task: gh.Task) -> str:
        """What the variable `text` holds in this task."""
        return texts.text_of(task, self.shared)

    async def run(self, policy: gh.Endpoint) -> str:
        self.metrics |= {"llm_calls": 0, "python_calls": 0, "python_errors": 0}
        session = self._session(policy)
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": self.task.prompt},
        ]
        for turns_left in reversed(range(self.config.root_turns)):
            try:
                reply = await policy.chat(messages)
            except gh.Endpoint.Error as error:
                if error.context_exceeded:
                    break
                raise
            code = _CODE.search(reply["content"])
            if code is None:
                return reply["content"]
            if turns_left:
                result = await session.run(code[1])
                self.metrics["python_calls"] += 1
                self.metrics["python_errors"] += result.failed
                messages += [reply, {"role": "user", "content": result.text or "(no output)"}]
        # With None, a sub-agent's last reply could be graded as the answer.
        return ""

    def solve(self, messages: Sequence[dict[str, Any]] = ()) -> str:
        """Search for the question's subject, and have sub-agents read the lines that are found."""
        if messages and INSTRUCTIONS not in messages[0]["content"]:
            return solution.sub_agent_reply(messages[-1]["content"])
        outputs = [message["content"] for message in messages[2:] if message["role"] == "user"]
        return solution.root_reply(self.task.data["kind"], self.task.data["subject"], outputs)

    def _session(self, policy: gh.Endpoint) -> gh.PythonSession:
        text = self.text(self.task)
        return gh.PythonSession(
            {"text": text},
            {"llm": functools.partial(self._llm, policy)},
            # The limits grow with the text, so that the code can always split it and search it.
            timeout=2 + len(text) // 1_000_000,
            memory=64 * 2**20 + 16 * len(text),
            max_output_chars=self.config.output_chars,
        )

    async def _llm(self, policy: gh.Endpoint, prompt: object) -> str:
        if not isinstance(prompt, str) or not prompt.strip():
            raise gh.ToolError("the prompt of llm must be a string that is not empty")
        if self.metrics["llm_calls"] >= self.config.llm_calls:
            raise gh.ToolError(f"llm can be called only {self.config.llm_calls} times")
        self.metrics["llm_calls"] += 1
        try:
            reply = await policy.chat([{"role": "user", "content": prompt}])
        except gh.Endpoint.Error as error:
            if error.context_exceeded:
                raise gh.ToolError("the prompt is too long for llm; give it less text") from None
            raise
        return reply["content"].strip()
