"""A verifiers 0.4 environment with a tool server that all episodes share, and a `stop` hook."""

import asyncio
from pathlib import Path

import verifiers.v1 as vf


class GlossaryToolset(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "glossary"

    @vf.tool
    def define(self, word: str) -> str:
        """Say what a word means."""
        return f"A {word} is an animal."


class GlossaryTask(vf.Task):
    @vf.reward
    async def looked_up(self, trace):
        return float(any("an animal" in str(m.content) for m in trace.tool_messages))


class GlossaryTaskset(vf.Taskset[GlossaryTask, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [GlossaryToolset(vf.SharedToolsetConfig())]

    def load(self):
        return [GlossaryTask(vf.TaskData(prompt="What is a cat?"))]


class GlossaryEnv(vf.SingleAgentEnv):
    async def stop(self):
        await asyncio.to_thread(Path("stopped").touch)


__all__ = ["GlossaryEnv", "GlossaryTaskset"]

if __name__ == "__main__":
    GlossaryToolset.run()
