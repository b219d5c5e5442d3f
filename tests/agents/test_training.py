"""Training agents: tokens, gradients, roles and credit for each turn."""

import asyncio
import ssl
from pathlib import Path

import openai
import pytest
import torch

import grpohub as gh
import tiny
from calculator import Calculator
from grpohub.backends.local.sampling.local import LocalSampler

SMALL = {
    "batch.prompts": 2,
    "batch.group_size": 4,
    "sampling.max_tokens": 6,
    "sampling.temperature": 0.8,
    "eval.every": 0,
    "device": "cpu",
}


def user(text):
    return {"role": "user", "content": text}


class Base(gh.AgentEnv):
    rewards = {"noise": 1.0}

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"{split} hello {n}", "3") for n in range(4)]


class Researcher(Base):
    """Two turns, two sub-agents at once that share the first, and a summarised context."""

    async def run(self, policy):
        messages = [user(self.task.prompt)]
        messages.append(await policy.chat(messages))
        await policy.chat([*messages, user("And then")])
        found = await asyncio.gather(*(policy.chat([*messages, user(q)]) for q in ("a", "bb")))
        summary = [user("Summary: " + " ".join(message["content"] for message in found))]
        await policy.chat([*summary, await policy.chat(summary), user("So?")])


@pytest.fixture
def sampled(monkeypatch):
    """Each request that the local sampler got, with the future of its completion."""
    pairs, submit = [], LocalSampler.submit

    def spy(self, requests):
        futures = submit(self, requests)
        pairs.extend(zip(requests, futures, strict=True))
        return futures

    monkeypatch.setattr(LocalSampler, "submit", spy)
    return pairs


def calls_of(sample, sampled):
    """The sampler's own record of the calls that make up a sample, found by their log-probs."""
    completions = ((request.prompt.ids, future.result()) for request, future in sampled)
    found = {tuple(done.logprobs): (prompt, done) for prompt, done in completions}
    logprobs, calls = sample.logprobs, []
    while logprobs:
        key = next(k for n in range(6, 0, -1) if (k := tuple(logprobs[:n])) in found)
        calls.append(found[key])
        logprobs = logprobs[len(key) :]
    return calls


@pytest.mark.parametrize("budget", [40, 4000])
def test_the_gradient_of_branches_equals_that_of_the_same_calls_as_plain_sequences(
    budget, llama, folder_of, trained_on, sampled, read_lines
):
    result = gh.train(Researcher, model=llama, steps=1, settings=SMALL, quiet=True)
    assert result.metrics[-1]["staleness/kl"] < 1e-9
    samples = list(trained_on)
    assert [len(sample.branches) for sample in samples] == [4] * 8
    assert sum(s.sampled_tokens for s in samples) == sum(len(f.result().ids) for _, f in sampled)

    policy = tiny.load_policy("llama", folder_of)
    loss = lambda batch: (-batch.advantages * batch.logprobs, {})  # noqa: E731
    tiny.accumulator(policy.network, loss, 0.8, budget).backward([samples[:4], samples[4:]])
    found = tiny.take_gradient(policy)
    tokens = sum(sample.sampled_tokens for sample in samples)
    for sample in samples:
        for prompt, completion in calls_of(sample, sampled):
            rows = tiny.plain_logprobs(policy, prompt + completion.ids, 0.8)[len(prompt) - 1 :]
            logprobs = rows.gather(1, torch.tensor(completion.ids)[:, None])
            (-sample.advantage * logprobs.sum() / tokens).backward()
    assert tiny.relative_error(found, tiny.take_gradient(policy)) < 1e-5

    first, *forks, _ = samples[0].branches
    end_of_first_reply = first.trained[0] + len(calls_of(samples[0], sampled)[0][1].ids)
    assert all(fork.ids[:end_of_first_reply] == first.ids[:end_of_first_reply] for fork in forks)
    line = read_lines(result.path / "episodes/step-000001.jsonl")[0]
    assert [len(branch) for branch in line["conversations"]] == [4] * 4
    assert line["messages"] == line["conversations"][-1]


@pytest.mark.long
def test_512_agents_run_at_once_over_http(llama):
    keys = set()
    all_answered = asyncio.Event()
    tls = ssl.create_default_context()

    class Crowd(Base):
        async def run(self, policy):
            http = openai.DefaultAsyncHttpxClient(verify=tls)
            address = {"base_url": policy.base_url, "api_key": policy.api_key}
            async with openai.AsyncOpenAI(**address, http_client=http) as client:
                await client.chat.completions.create(model="any", messages=[user(self.task.prompt)])
                # No agent ends before all have an open connection.
                keys.add(policy.api_key)
                if len(keys) == 512:
                    all_answered.set()
                await all_answered.wait()

    crowd = {"batch.group_size": 256, "rollout.concurrency": 512, "sampling.max_tokens": 2}
    result = gh.train(Crowd, model=llama, steps=1, settings=SMALL | crowd, quiet=True)
    assert len(keys) == 512
    assert (result.metrics[-1]["reward/unscored"], result.metrics[-1]["episodes/turns"]) == (0, 1)


def test_the_runs_temperature_wins_and_an_unconstrained_required_call_is_started(llama, sampled):
    usage = []

    class Forced(Base):
        async def run(self, policy):
            async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as api:
                for choice in ("required", {"type": "function", "function": {"name": "submit"}}):
                    answer = await api.chat.completions.create(
                        model="any",
                        messages=[user("Add.")],
                        tools=Calculator().tool_schemas,
                        tool_choice=choice,
                        temperature=0,
                        max_completion_tokens=3,
                    )
                    usage.append((answer.usage.prompt_tokens, answer.usage.completion_tokens))

    one = {"eval.tasks": 1, "eval.temperature": 0.7}
    gh.evaluate(Forced, model=llama, settings=SMALL | one | {"sampling.structured_output": False})
    requests = [request for request, _ in sampled]
    assert [(request.temperature, request.max_tokens) for request in requests] == [(0.7, 3)] * 2
    starts = [tiny.tokenizer().decode(r.prompt.ids).rpartition("assistant\n")[2] for r in requests]
    assert starts == ['<tool_call>{"name": "', '<tool_call>{"name": "submit", "arguments": {']
    assert usage == [(len(request.prompt), len(future.result().ids)) for request, future in sampled]


@pytest.mark.parametrize(("catches", "stop"), [(True, "terminated"), (False, "max_context")])
def test_a_full_context_is_an_error_that_the_agent_may_recover_from(catches, stop, llama):
    class Hoarder(Base):
        async def run(self, policy):
            first = await policy.chat([user("a")])
            try:
                await policy.chat([user("a"), first, user("b" * 100)])
            except gh.Endpoint.Error as error:
                if not (catches and error.context_exceeded):
                    raise
            await policy.chat([user("a"), first, user("b")])

    result = gh.evaluate(Hoarder, model=llama, settings=SMALL | {"rollout.max_context": 60})
    assert {(e.stop, e.error, len(e.turn_tokens)) for e in result.episodes} == {
        (stop, None, 1 + catches)
    }


def test_a_run_goes_on_without_the_agents_that_fail(llama):
    class Flaky(Base):
        started = 0

        async def run(self, policy):
            number = Flaky.started = Flaky.started + 1
            await policy.chat([user(self.task.prompt)])
            if number % 8 == 1:
                raise ConnectionError("broken")
            if number % 8 == 2:
                await asyncio.sleep(60)
            await policy.chat([user("more")])

    settings = SMALL | {"rollout.timeout": 1}
    result = gh.train(Flaky, model=llama, steps=2, settings=settings, quiet=True)
    assert [(m["reward/unscored"], m["grad_norm"] > 0) for m in result.metrics] == [(2, True)] * 2


class Duel(Base):
    """The longer reply wins. Black has a head start, so the roles' mean rewards differ."""

    rewards = {"env": 1.0}

    async def run(self, policy):
        first = await policy.as_role("black").chat([user("Black: " + self.task.prompt)])
        second = await policy.as_role("white").chat([user("White: " + first["content"])])
        lead = 5 + len(first["content"].encode()) - len(second["content"].encode())
        self.role_rewards.update(black=lead, white=-lead)


def test_each_role_is_compared_with_itself_and_trained_on_its_own_tokens(
    llama, trained_on, read_lines, caplog
):
    settings = SMALL | {"algorithm.advantage": "dr-grpo"}
    result = gh.train(Duel, model=llama, steps=1, settings=settings, quiet=True)
    lines = read_lines(result.path / "episodes/step-000001.jsonl")
    expected = []
    for group in (lines[:4], lines[4:]):
        for role in ("black", "white"):
            rewards = [line["role_rewards"][role] for line in group]
            advantages = [line["role_advantages"][role] for line in group]
            assert advantages == pytest.approx([reward - sum(rewards) / 4 for reward in rewards])
            assert sum(advantages) == pytest.approx(0) and any(advantages)
            expected += [(role.title(), advantage) for advantage in advantages]
    prompts = [tiny.tokenizer().decode(s.branches[0].ids).split("\n")[1][:5] for s in trained_on]
    assert list(zip(prompts, (s.advantage for s in trained_on), strict=True)) == expected
    assert {len(sample.branches) for sample in trained_on} == {1}
    assert "No rollout earns reward" not in caplog.text


def test_an_advantage_for_each_turn_reaches_that_turns_tokens(llama, trained_on, read_lines):
    class Interleaved(Base):
        async def run(self, policy):
            first = await policy.chat([user("a")], max_tokens=1)
            await policy.chat([user("sub")], max_tokens=2)
            await policy.chat([user("a"), first, user("b")], max_tokens=3)

    Path("turns.py").write_text(
        "import grpohub as gh\n"
        "@gh.advantage\n"
        "def numbered(rewards):\n"
        "    return [[1.0, 2.0, 3.0]] * len(rewards)\n"
    )
    settings = SMALL | {"algorithm.advantage": "turns.py:numbered"}
    result = gh.train(Interleaved, model=llama, steps=1, settings=settings, quiet=True)
    line = read_lines(result.path / "episodes/step-000001.jsonl")[0]
    assert (line["turn_tokens"], line["turn_advantages"]) == ([1, 2, 3], [1, 2, 3])
    assert (trained_on[0].advantage, trained_on[0].token_advantages) == (0, [1, 3, 3, 3, 2, 2])


def test_sft_learns_an_agents_solution(llama, trained_on):
    gh.sft(Researcher, model=llama, steps=1, settings={"eval.every": 0}, quiet=True)
    taught = [[b.ids[n] for n in b.trained] for b in trained_on[0].branches]
    reply = tiny.tokenizer().encode("3<|im_end|>")
    assert taught == [reply * 2, reply, reply, reply * 2]
