"""A tool environment and an agent for a random model.

JAX compiles anew for each range of sequence lengths, so the lengths here stay within few ranges.
"""

import asyncio

import openai

import grpohub as gh


class Counter(gh.ToolEnv):
    """Three turns, each answered by a tool."""

    max_turns = 3
    rewards = {"noise": 1.0}

    def tasks(self, split):
        # The dots put all three turns between 257 and 384 tokens.
        return [gh.Task(f"{split}{n}", f"hello {split} {n}" + "." * 113) for n in range(4)]

    @gh.tool
    def count(self, text: str) -> str:
        """Count."""
        return f"{len(text)} characters."

    def step(self, action):
        # A random model never writes a call, so its reply becomes the argument of one.
        return super().step(self.write_call("count", text=action))


class Branching(gh.AgentEnv):
    """Over HTTP, two calls at once that continue the same reply, and one in a new context."""

    max_turns = 4
    rewards = {"noise": 1.0}

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"hello {split} {n}") for n in range(4)]

    async def run(self, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:

            async def ask(history, text):
                messages = [*history, {"role": "user", "content": text}]
                answer = await client.chat.completions.create(model=policy.model, messages=messages)
                return [*messages, answer.choices[0].message.model_dump(exclude_none=True)]

            history = await ask([], self.task.prompt)
            await asyncio.gather(ask(history, "And then"), ask(history, "What follows"))
            await ask([], "hello")
