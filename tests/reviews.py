"""An agent that asks for structured output, and grammars for the tiny tokenizer."""

from typing import Literal

import openai
import pydantic

import grpohub as gh
import tiny
from grpohub.chat.grammars.compiler import GrammarCompiler
from grpohub.chat.template_chat import TemplateChat
from grpohub.types.model_input import ModelInput
from grpohub.types.reply_format import ReplyFormat


class Review(pydantic.BaseModel, extra="forbid"):
    mood: Literal["good", "bad"] = pydantic.Field(description="How the writer feels.")
    stars: int = pydantic.Field(ge=1, le=5)
    note: str = pydantic.Field(max_length=5)


class Parser(gh.AgentEnv):
    rewards = {"noise": 1.0}
    turns = 2
    parsed = []

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"{split} hello {n}") for n in range(4)]

    async def run(self, policy):
        messages = [{"role": "user", "content": self.task.prompt}]
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            for _ in range(self.turns):
                answer = await client.chat.completions.parse(
                    model="any", messages=messages, response_format=Review
                )
                message = answer.choices[0].message
                self.parsed.append(message.parsed)
                messages += [{"role": "assistant", "content": message.content}]
                messages += [{"role": "user", "content": "And then"}]


def grammar_of(schema):
    chat = TemplateChat(tiny.tokenizer(), {tiny.END}, {})
    return GrammarCompiler(chat).compile(ReplyFormat(schema), [], ModelInput([5]))
