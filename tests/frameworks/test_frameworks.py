"""Agents written as each framework's own documentation has them. `make test-frameworks` runs it."""

import contextlib
import inspect

import anthropic
import openai
import pydantic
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
    """The model learns to make a call, and then to answer.

    Both tasks have one prompt but different calls, so that a group's episodes differ.
    """

    max_turns = 3
    rewards = {"noise": 1.0, "exact-match": 0.0}
    defaults = {"eval.every": 0, "device": "cpu", "sampling.max_tokens": 160}
    calls = [gh.ToolEnv.write_call("add", a=a, b=3 - a) for a in (1, 2)]
    answer = "3"

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"Add 1 and 2 for {split}.", "3") for n in range(2)]

    def solve(self, messages):
        if messages[-1]["role"] == "tool":
            return self.answer
        return self.calls[int(self.task.id[-1])]


class OpenAIClient(Sums):
    async def run(self, policy):
        function = pydantic.TypeAdapter(add)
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
        from agents import Runner

        agent, config = self.agent_and_config(policy)
        return (await Runner.run(agent, self.task.prompt, run_config=config)).final_output

    def agent_and_config(self, policy, **options):
        from agents import Agent, OpenAIProvider, RunConfig, function_tool

        provider = OpenAIProvider(base_url=policy.base_url, api_key=policy.api_key, **options)
        agent = Agent("Adder", instructions="Add.", tools=[function_tool(add)])
        return agent, RunConfig(model_provider=provider)


class OpenAIAgentsStreamed(OpenAIAgents):
    provider_options = {}
    run_options = {"auto_previous_response_id": True}

    async def run(self, policy):
        from agents import Runner

        agent, config = self.agent_and_config(policy, **self.provider_options)
        result = Runner.run_streamed(agent, self.task.prompt, run_config=config, **self.run_options)
        async for _ in result.stream_events():
            pass
        return result.final_output


class OpenAIAgentsChat(OpenAIAgentsStreamed):
    provider_options = {"use_responses": False}
    run_options = {}


class Sum(pydantic.BaseModel):
    value: int


class PydanticAI(Sums):
    answer = gh.ToolEnv.write_call("final_result", value=3)

    async def run(self, policy):
        from pydantic_ai import Agent

        agent = Agent(self.model(policy), tools=[add], output_type=Sum)
        return str((await agent.run(self.task.prompt)).output.value)

    def model(self, policy):
        from pydantic_ai.models import infer_model
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=policy.base_url, api_key=policy.api_key)
        return infer_model(f"openai:{policy.model}", lambda name: provider)


class PydanticAIChat(PydanticAI):
    def model(self, policy):
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=policy.base_url, api_key=policy.api_key)
        return OpenAIChatModel(policy.model, provider=provider)


class PydanticAIAnthropic(PydanticAI):
    def model(self, policy):
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        provider = AnthropicProvider(base_url=policy.base_url, api_key=policy.api_key)
        return AnthropicModel(policy.model, provider=provider)


class AnthropicToolRunner(Sums):
    def run(self, policy):
        @anthropic.beta_tool
        def add(a: int, b: int) -> str:
            """Add two numbers."""
            return str(a + b)

        client = anthropic.Anthropic(base_url=policy.base_url, api_key=policy.api_key)
        messages = [{"role": "user", "content": self.task.prompt}]
        runner = client.beta.messages.tool_runner(
            model=policy.model, max_tokens=1024, tools=[add], messages=messages
        )
        return runner.until_done().content[0].text


class LangGraph(Sums):
    options = {}

    def run(self, policy):
        from langchain.agents import create_agent

        agent = create_agent(self.model(policy), [add])
        return str(agent.invoke({"messages": [("user", self.task.prompt)]})["messages"][-1].text)

    def model(self, policy):
        from langchain_openai import ChatOpenAI

        address = {"base_url": policy.base_url, "api_key": policy.api_key}
        return ChatOpenAI(model=policy.model, **address, **self.options)


class LangGraphResponses(LangGraph):
    options = {"use_responses_api": True, "streaming": True}


class LangGraphAnthropic(LangGraph):
    def model(self, policy):
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model=policy.model, base_url=policy.base_url, api_key=policy.api_key)


class LiteLLM(Sums):
    provider = "openai"

    def run(self, policy):
        import litellm

        tool = {"name": "add", "parameters": pydantic.TypeAdapter(add).json_schema()}
        options = {
            "model": f"{self.provider}/{policy.model}",
            "api_base": policy.base_url,
            "api_key": policy.api_key,
            "tools": [{"type": "function", "function": tool}],
        }
        messages = [{"role": "user", "content": self.task.prompt}]
        messages.append(litellm.completion(messages=messages, **options).choices[0].message)
        result = {"role": "tool", "tool_call_id": messages[-1].tool_calls[0].id, "content": "3"}
        answer = litellm.completion(messages=[*messages, result], **options)
        return answer.choices[0].message.content


class LiteLLMResponses(LiteLLM):
    provider = "openai/responses"


class LiteLLMAnthropic(LiteLLM):
    provider = "anthropic"


class MiniSweAgent(Sums):
    """It writes the sum to a file in a workspace, and then submits."""

    calls = [gh.ToolEnv.write_call("bash", command=f"expr 1 + 2 {to} sum") for to in (">", ">>")]
    answer = gh.ToolEnv.write_call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")

    def run(self, policy):
        from minisweagent.agents.default import DefaultAgent
        from minisweagent.config import get_config_from_spec
        from minisweagent.environments.local import LocalEnvironment
        from minisweagent.models import get_model

        class Jailed(LocalEnvironment):
            def execute(self, action, cwd=""):
                result = workspace.run(action["command"])
                output = {"output": result.stdout + result.stderr, "returncode": result.exit_code}
                self._check_finished(output)
                return output | {"exception_info": "timed out" if result.timed_out else ""}

        config = get_config_from_spec("mini.yaml")
        config["model"]["model_kwargs"] |= {"api_base": policy.base_url, "api_key": policy.api_key}
        # It prices each call by the model's name, and the policy answers to any name.
        model = get_model("openai/gpt-4o", config["model"])
        with gh.Workspace() as workspace:
            DefaultAgent(model, Jailed(), **config["agent"]).run(self.task.prompt)
            return workspace.read("sum").decode().strip()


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


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 64, "max_position_embeddings": 16_384, "initializer_range": 0.02}
    # With a window, it learns as quickly behind a long prompt as behind a short one.
    window = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 0}
    return tiny.save_model("qwen3", tmp_path_factory.mktemp("model"), **shape, **window)


@pytest.mark.parametrize(
    "env", [OpenAIClient, OpenAIAgents, PydanticAI, AnthropicToolRunner, MiniSweAgent, LangGraph]
)
def test_a_sampled_tool_loop_is_one_branch_and_trains(env, model, trained_on, read_lines):
    warm_up = {"lora.rank": 0, "optimizer.lr": 0.01, "batch.prompts": 1}
    warm = gh.sft(env, model=model, steps=120, settings=warm_up, quiet=True).path
    trained_on.clear()
    batch = {"batch.prompts": 1, "batch.group_size": 8, "sampling.temperature": 0.4}
    result = gh.train(env, model=warm, steps=2, settings=batch, quiet=True)
    assert [(m["rewards/exact-match"], m["episodes/turns"]) for m in result.metrics] == [(1, 2)] * 2
    assert all(m["staleness/kl"] < 1e-6 and m["grad_norm"] > 0 for m in result.metrics)
    assert len({tuple(sample.branches[0].ids) for sample in trained_on}) > 1
    assert [len(sample.branches) for sample in trained_on] == [1] * 16
    for line in read_lines(result.path / "episodes/step-000002.jsonl"):
        (branch,) = line["conversations"]
        assert [message["role"] for message in branch[-3:]] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    "env",
    [
        *(OpenAIAgents, OpenAIAgentsStreamed, OpenAIAgentsChat, AnthropicToolRunner),
        *(PydanticAI, PydanticAIChat, PydanticAIAnthropic),
        *(LangGraph, LangGraphResponses, LangGraphAnthropic),
        *(LiteLLM, LiteLLMResponses, LiteLLMAnthropic, MiniSweAgent),
    ],
)
def test_a_tool_loop_with_thinking_and_text_is_one_branch(env):
    replies = [f"<think>Hm.</think>So.{env.calls[0]}", f"<think>Ah.</think>{env.answer}"]
    episode = gh.play(env, env().tasks("eval")[0], replies)
    assert (episode.error, episode.reply) == (None, "3")
    (branch,) = episode.conversations
    assert [m["reasoning_content"] for m in branch if m["role"] == "assistant"] == ["Hm.", "Ah."]


@pytest.mark.parametrize(
    ("env", "error"),
    [
        (OpenAIAgents, "BadRequestError"),
        (PydanticAI, "ModelContextWindowExceededError"),
        (PydanticAIAnthropic, "ModelContextWindowExceededError"),
        (LangGraph, "OpenAIContextOverflowError"),
        (LangGraphResponses, "OpenAIContextOverflowError"),
        (LangGraphAnthropic, "AnthropicContextOverflowError"),
        (LiteLLM, "ContextWindowExceededError"),
        (LiteLLMResponses, "ContextWindowExceededError"),
        (LiteLLMAnthropic, "ContextWindowExceededError"),
    ],
)
def test_a_framework_knows_a_full_context_for_what_it_is(env, error, model):
    raised = []

    @contextlib.contextmanager
    def noting_the_error():
        try:
            yield
        except Exception as caught:
            raised.append(type(caught).__name__)

    def blocking_run(self, policy):
        with noting_the_error():
            env.run(self, policy)

    async def async_run(self, policy):
        with noting_the_error():
            await env.run(self, policy)

    class Catching(env):
        # openai-agents shares its connections, so all its tests must run on one event loop.
        run = async_run if inspect.iscoroutinefunction(env.run) else blocking_run

    gh.evaluate(Catching, model=model, settings={"rollout.max_context": 20, "eval.tasks": 1})
    assert raised == [error]


def test_smolagents_trains_with_several_branches(model, trained_on):
    solved, _ = gh.evaluate(Smolagents, solve=True).episodes
    assert (solved.reply, len(solved.conversations)) == ("3", 2)
    batch = {"batch.prompts": 1, "batch.group_size": 2, "sampling.max_tokens": 6}
    (metrics,) = gh.train(Smolagents, model=model, steps=1, settings=batch, quiet=True).metrics
    assert metrics["reward/unscored"] == 0 and metrics["grad_norm"] > 0
    assert metrics["staleness/kl"] < 1e-6
    assert metrics["episodes/turns"] == 3
    assert min(len(sample.branches) for sample in trained_on) > 1
