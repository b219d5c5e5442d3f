"""Agents written as each framework's own documentation has them. `make test-frameworks` runs it."""

import openai
import pytest

import grpohub as gh
import tiny

pytestmark = pytest.mark.own_venv


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


class Sums(gh.AgentEnv):
    max_turns = 3
    rewards = {"noise": 1.0, "exact-match": 0.0}
    defaults = {"eval.every": 0, "device": "cpu", "sampling.max_tokens": 80}

    def tasks(self, split):
        return [gh.Task(split, f"Add 1 and 2 for {split}.", "3")]

    def solve(self, messages):
        return "3" if messages[-1]["role"] == "tool" else gh.ToolEnv.write_call("add", a=1, b=2)


class OpenAIClient(Sums):
    async def run(self, policy):
        from pydantic import TypeAdapter

        function = TypeAdapter(add)
        tool = {"name": "add", "description": "Add.", "parameters": function.json_schema()}
        messages = [{"role": "user", "content": self.task.prompt}]
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            while True:
                answer = await client.chat.completions.create(
                    model="gpt-4o",
                    messages=messages,
                    tools=[{"type": "function", "function": tool}],
                )
                message = answer.choices[0].message
                if not message.tool_calls:
                    return message.content
                messages.append(message)
                for call in message.tool_calls:
                    result = str(function.validate_json(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


class OpenAIAgents(Sums):
    async def run(self, policy):
        from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool

        client = openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key)
        model = OpenAIChatCompletionsModel(policy.model, client)
        agent = Agent("Adder", instructions="Add.", model=model, tools=[function_tool(add)])
        # This one streams, and the others do not.
        result = Runner.run_streamed(agent, self.task.prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output


class LangGraph(Sums):
    def run(self, policy):
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI

        model = ChatOpenAI(model=policy.model, base_url=policy.base_url, api_key=policy.api_key)
        state = create_agent(model, [add]).invoke({"messages": [("user", self.task.prompt)]})
        return state["messages"][-1].content


class PydanticAI(Sums):
    async def run(self, policy):
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=policy.base_url, api_key=policy.api_key)
        agent = Agent(OpenAIChatModel(policy.model, provider=provider), tools=[add])
        return (await agent.run(self.task.prompt)).output


class Smolagents(Sums):
    def run(self, policy):
        from smolagents import OpenAIServerModel, ToolCallingAgent, tool

        model = OpenAIServerModel(policy.model, api_base=policy.base_url, api_key=policy.api_key)
        agent = ToolCallingAgent([tool(add)], model, max_steps=2, verbosity_level=-1)
        return str(agent.run(self.task.prompt))

    def solve(self, messages):
        if len(messages) > 2:
            return gh.ToolEnv.write_call("final_answer", answer="3")
        return gh.ToolEnv.write_call("add", a=1, b=2)


@pytest.fixture(autouse=True)
def no_uploads(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 64, "max_position_embeddings": 16_384, "initializer_range": 0.02}
    return tiny.save_model("llama", tmp_path_factory.mktemp("model"), **shape)


@pytest.mark.parametrize("env", [OpenAIClient, OpenAIAgents, LangGraph, PydanticAI])
def test_a_sampled_tool_loop_is_one_branch_and_trains(env, model, trained_on, read_lines):
    warm_up = {"lora.rank": 0, "optimizer.lr": 0.01, "batch.prompts": 1}
    warm = gh.sft(env, model=model, steps=70, settings=warm_up, quiet=True).path
    trained_on.clear()
    batch = {"batch.prompts": 1, "batch.group_size": 4, "sampling.temperature": 0.3}
    result = gh.train(env, model=warm, steps=1, settings=batch, quiet=True)
    (metrics,) = result.metrics
    assert (metrics["rewards/exact-match"], metrics["episodes/turns"]) == (1, 2)
    assert metrics["staleness/kl"] < 1e-6
    assert [len(sample.branches) for sample in trained_on] == [1] * 4
    lines = read_lines(result.path / "episodes/step-000001.jsonl")
    assert [len(line["conversations"]) for line in lines] == [1] * 4


def test_smolagents_trains_with_several_branches(model, trained_on):
    (solved,) = gh.evaluate(Smolagents, solve=True).episodes
    assert (solved.reply, len(solved.conversations)) == ("3", 2)
    batch = {"batch.prompts": 1, "batch.group_size": 2, "sampling.max_tokens": 6}
    (metrics,) = gh.train(Smolagents, model=model, steps=1, settings=batch, quiet=True).metrics
    assert metrics["reward/unscored"] == 0 and metrics["grad_norm"] > 0
    assert metrics["staleness/kl"] < 1e-6
    assert metrics["episodes/turns"] == 3
    assert min(len(sample.branches) for sample in trained_on) > 1
