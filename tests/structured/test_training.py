"""Sampling under a grammar, and training under the same masks."""

import functools
import json
from dataclasses import replace

import llguidance
import numpy as np
import openai
import pytest
import torch

import grpohub as gh
import tiny
from grpohub.backends.local.learning import head
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.model.token_masks import WIDE_ROW, LogitMasks
from grpohub.rollout.agent_branches import CallTree
from grpohub.runs.migrations import migrated
from grpohub.types.messages import Message
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Request
from grpohub.types.token_masks import TokenMask
from grpohub.types.tokens import Sample, with_turn
from reviews import Parser, Review, grammar_of

SMALL = {
    "batch.prompts": 2,
    "batch.group_size": 4,
    "sampling.max_tokens": 128,
    "sampling.temperature": 0.8,
    "eval.every": 0,
    "device": "cpu",
}


def allowed(mask, width):
    bits = np.unpackbits(np.frombuffer(mask.bits, np.uint8), count=width, bitorder="little")
    return torch.from_numpy(bits).bool()


def sample(policy, schemas, **options):
    """One prompt under each schema, where None leaves the reply free."""
    requests = [
        Request(ModelInput([5, 6, 7]), 100, 0.8, seed, frozenset({tiny.END}), grammar=grammar)
        for seed, grammar in enumerate(schema and grammar_of(schema) for schema in schemas)
    ]
    return requests, LocalSampler(policy, **options).sample(requests)


def test_a_random_models_parsed_replies_are_all_valid_and_on_policy(llama, trained_on):
    Parser.parsed.clear()
    result = gh.train(Parser, model=llama, steps=2, settings=SMALL, quiet=True)
    assert [type(review) for review in Parser.parsed] == [Review] * 32
    assert len({review.note for review in Parser.parsed}) > 16
    for metrics in result.metrics[-2:]:
        assert metrics["staleness/kl"] < 1e-6
        assert metrics["grad_norm"] > 0
    tokenizer = tiny.tokenizer()
    for (branch,) in (sample.branches for sample in trained_on):
        assert tokenizer.decode(branch.ids).count("How the writer feels.") == 1
        assert "stars" not in tokenizer.decode([branch.ids[n] for n in branch.trained])


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "no-cache"])
def test_free_and_constrained_rows_share_a_batch_and_survive_preemption(name, folder_of):
    policy = tiny.load_policy(name, folder_of)
    schemas = [Review.model_json_schema(), None] * 3
    requests, completions = sample(policy, schemas, cache_bytes=30_000)
    for request, completion in zip(requests, completions, strict=True):
        if request.grammar:
            Review.model_validate_json(tiny.tokenizer().decode(completion.ids[:-1]))
            assert completion.masks == request.grammar.follow(completion.ids).masks
        assert completion.ids == LocalSampler(policy).sample([request])[0].ids


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    ("name", "rank", "entropy_bonus"),
    [("llama", 4, 0), ("llama", 4, 0.3), ("llama", 0, 0), ("gemma2", 4, 0), ("gemma2", 0, 0.3)],
)
def test_the_gradient_is_that_of_the_masked_distribution(
    name, rank, entropy_bonus, device, folder_of, monkeypatch
):
    monkeypatch.setattr(head, "TILE", (16, 64))
    policy = tiny.load_policy(name, folder_of, rank, device)
    # These share their first tokens, under different masks.
    schemas = [{"enum": ["ab", "ac", "b"]}, {"enum": ["ab", "ad", "ae", "c", "d"]}] * 8
    requests, completions = sample(policy, [*schemas, Review.model_json_schema(), None])
    samples = [
        Sample(with_turn([], request.prompt, done.ids, done.logprobs, done.masks), (-1.0) ** n + n)
        for n, (request, done) in enumerate(zip(requests, completions, strict=True))
    ]
    loss = lambda batch: (-batch.advantages * batch.logprobs, {})  # noqa: E731
    accumulator = tiny.accumulator(policy.network, loss, 0.8, 4000, entropy_bonus=entropy_bonus)
    metrics = accumulator.backward([samples])
    found = tiny.take_gradient(policy)

    terms = []
    for done, each in zip(completions, samples, strict=True):
        rows = tiny.plain_logprobs(policy, [5, 6, 7, *done.ids], 0.8)[2:]
        for n, (row, token) in enumerate(zip(rows, done.ids, strict=True)):
            choices = row[allowed(done.masks[n], len(row))] if done.masks else row
            if len(choices) > 1:
                entropy = torch.distributions.Categorical(logits=choices).entropy()
                logprob = row[token] - choices.logsumexp(0)
                terms.append(-each.advantage * logprob - entropy_bonus * entropy)
    torch.stack(terms).mean().backward()
    assert metrics["tokens/trained"] == len(terms) < sum(len(done.ids) for done in completions)
    assert metrics["staleness/kl"] < 1e-9
    assert tiny.relative_error(found, tiny.take_gradient(policy)) < 1e-5


def test_logits_beyond_the_tokenizer_are_never_sampled(tmp_path):
    folder = tiny.save_model("llama", tmp_path, vocab_size=1003)
    policy = tiny.load_policy("wide", lambda _: folder)
    _, (constrained, free) = sample(policy, [{"type": "string"}, None])
    assert max(constrained.ids) < tiny.vocabulary() < max(free.ids)


def test_a_greedy_reply_follows_its_grammar(folder_of):
    policy = tiny.load_policy("llama", folder_of)
    (request,), _ = sample(policy, [Review.model_json_schema()])
    (done,) = LocalSampler(policy).sample([replace(request, temperature=0)])
    assert list(json.loads(tiny.tokenizer().decode(done.ids[:-1]))) == ["mood", "stars", "note"]


def test_credit_for_a_turn_goes_to_its_own_choices(llama, trained_on, tmp_path):
    code = "import grpohub as gh\n@gh.advantage\ndef numbered(r): return [[1.0, 2.0]] * len(r)\n"
    (tmp_path / "turns.py").write_text(code)
    settings = SMALL | {"algorithm.advantage": f"{tmp_path}/turns.py:numbered"}
    gh.train(Parser, model=llama, steps=1, settings=settings, quiet=True)
    assert len(trained_on) == 8
    for each in trained_on:
        (branch,) = each.branches
        ends = [n for n, token in enumerate(branch.ids) if token == tiny.END]
        assert each.token_advantages == [1.0 if n <= ends[1] else 2.0 for n in branch.trained]


class Asker(gh.AgentEnv):
    """It sends each of `schemas` in a conversation of its own, and keeps the refusals."""

    rewards = {"noise": 1.0}
    schemas = ()
    refusals = []

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"{split} hello {n}") for n in range(4)]

    async def run(self, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            for n, schema in enumerate(self.schemas):
                shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
                messages = [{"role": "user", "content": f"{n} {self.task.prompt}"}]
                try:
                    await client.chat.completions.create(
                        model="any", messages=messages, response_format=shape
                    )
                except openai.BadRequestError as error:
                    self.refusals.append(error.message)


def test_a_grammar_that_llguidance_gives_up_on_costs_only_its_request(llama, monkeypatch):
    limits = functools.partial(llguidance.LLParserLimits, max_items_in_row=20)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    wide = {"type": "object", "properties": {f"{n}": {} for n in range(25)}}
    monkeypatch.setattr(Asker, "schemas", [wide, {"type": "boolean"}])
    monkeypatch.setattr(Asker, "refusals", [])
    result = gh.train(Asker, model=llama, steps=1, settings=SMALL, quiet=True)
    assert result.metrics[-1]["grad_norm"] > 0
    assert len(Asker.refusals) == 8
    assert all("too complex to enforce: " in refusal for refusal in Asker.refusals)


def test_the_kl_reference_and_a_teacher_score_under_the_masks(llama):
    settings = SMALL | {"kl.weight": 0.1, "teacher.model": str(llama)}
    metrics = gh.train(Parser, model=llama, steps=1, settings=settings, quiet=True).metrics[-1]
    assert abs(metrics["loss/kl"]) < 1e-6
    assert abs(metrics["teacher/kl"]) < 1e-6


def test_a_stored_run_goes_on_sampling_freely():
    assert migrated({"environment": "any"})["sampling"] == {"structured_output": False}


def test_a_schema_is_shown_once_where_it_is_first_asked_for():
    tree = CallTree()
    schema = {"enum": ["yes"]}
    messages = [Message.of("system", "Be brief."), Message.of("user", "Well?")]
    shown = tree.start("", messages, [], schema).messages
    assert shown[0] == messages[0]
    assert shown[1].text == 'Well?\n\nAnswer in JSON with this schema: {"enum": ["yes"]}'
    assert tree.start("", messages, [], {"type": "object"}).messages == messages


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("width", [61, 70, WIDE_ROW + 3])
def test_masks_ban_exactly_their_zero_bits_at_any_width(width, device):
    rng = np.random.default_rng(0)
    first, second = (TokenMask.of(rng.bytes(max(8, width // 8))) for _ in range(2))
    masks = [first, None, second, first]
    logits = torch.randn(4, width)
    found = LogitMasks.of(masks, torch.device(device)).apply(logits.clone().to(device))
    for row, mask in zip(logits, masks, strict=True):
        if mask:
            row[~allowed(mask, width)] = -torch.inf
    assert torch.equal(found.cpu(), logits)
