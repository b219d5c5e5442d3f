"""The learner against one plain forward pass for each sequence."""

import logging
import random

import pytest
import torch

import grpohub as gh
import tiny
from grpohub.api.tokens import Branch, Sample
from grpohub.learning import head, reader

TEMPERATURE = 0.7


def groups_of_episodes(prompt_length=9):
    """Shared system and prompts, several turns, twins, a prefix of another, and two branches."""
    dice = random.Random(0)

    def ids(count):
        return [dice.randrange(tiny.vocabulary()) for _ in range(count)]

    def branch(*spans):
        """Spans alternate between given and sampled tokens."""
        tokens, trained = [], []
        for number, span in enumerate(spans):
            trained += range(len(tokens), len(tokens) + len(span)) if number % 2 else []
            tokens += span
        return Branch(tokens, trained, [dice.uniform(-7, -5) for _ in trained])

    system, groups = ids(6), []
    for _ in range(3):
        prompt, first, seen = system + ids(prompt_length), ids(4), ids(3)
        episodes = [
            [branch(prompt, first)],
            [branch(prompt, first)],
            [branch(prompt, first[:2] + ids(3))],
            [branch(prompt, first, seen, ids(5))],
            [branch(prompt, first, seen, ids(1), ids(2), ids(3))],
            [branch(prompt, ids(3)), branch(prompt[:-2] + ids(4), ids(2))],
        ]
        groups.append([Sample(branches, dice.uniform(-1, 1)) for branches in episodes])
    return groups


def reference(policy, groups, entropy_bonus=0.0):
    terms = []
    for sample in (sample for group in groups for sample in group):
        for branch in sample.branches:
            everything = tiny.plain_logprobs(policy, branch.ids, TEMPERATURE)
            for position, old in zip(branch.trained, branch.logprobs, strict=True):
                row = everything[position - 1]
                ratio = (row[branch.ids[position]] - old).exp()
                gain = torch.min(ratio * sample.advantage, ratio.clamp(0.8, 1.2) * sample.advantage)
                terms.append(-gain + entropy_bonus * (row.exp() * row).sum())
    loss = torch.stack(terms).mean()
    loss.backward()
    return loss.item(), tiny.take_gradient(policy)


def assert_same(policy, groups, expected, budget, loss=None, prefix_tree=True):
    subject = tiny.learner(
        policy.network, loss or gh.get_loss("ppo"), TEMPERATURE, budget, prefix_tree
    )
    assert subject.backward(groups)["loss"] == pytest.approx(expected[0], rel=1e-4)
    assert tiny.relative_error(tiny.take_gradient(policy), expected[1]) < 1e-5


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_gradient_equals_the_plain_one_whatever_the_budget(name, rank, device, folder_of):
    policy = tiny.load_policy(name, folder_of, rank, device)
    assert (policy.network.no_tree is None) == (name in tiny.WITH_TREE)
    groups = groups_of_episodes()
    expected = reference(policy, groups)
    for budget in (1, 40, 120, 10_000):
        assert_same(policy, groups, expected, budget)
    assert_same(policy, groups, expected, 100, prefix_tree=False)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_long_prompts_span_several_attention_blocks_and_head_chunks(name, folder_of, monkeypatch):
    monkeypatch.setitem(head.ROWS, "cpu", 7)
    policy, groups = tiny.load_policy(name, folder_of), groups_of_episodes(prompt_length=450)
    assert_same(policy, groups, reference(policy, groups), 10_000)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", ["gemma2", "no-cache"])
def test_a_loss_can_use_the_gradient_of_the_entropy(name, rank, folder_of):
    def with_bonus(batch):
        return gh.get_loss("ppo")(batch)[0] - 0.5 * batch.entropy, {}

    policy, groups = tiny.load_policy(name, folder_of, rank), groups_of_episodes()
    assert_same(policy, groups, reference(policy, groups, entropy_bonus=0.5), 60, with_bonus)


def test_very_long_episodes_take_plain_batches_and_the_log_says_so(folder_of, monkeypatch, caplog):
    monkeypatch.setattr(reader, "LONGEST_TREE_EPISODE", 22)
    policy, groups = tiny.load_policy("llama", folder_of), groups_of_episodes()
    with caplog.at_level(logging.INFO, "grpohub"):
        assert_same(policy, groups, reference(policy, groups), 100)
    assert "Episodes over 22 tokens are learned from plain batches" in caplog.text


def test_linear_attention_takes_plain_batches_and_the_log_says_so(folder_of, caplog):
    network = tiny.load_policy("qwen3.5", folder_of).network
    with caplog.at_level(logging.INFO, "grpohub"):
        tiny.learner(network, gh.get_loss("ppo"), 1.0, 100)
    assert "plain batches, not a prefix tree: it has linear_attention layers" in caplog.text


def test_a_shared_prefix_runs_once(folder_of):
    policy, groups, fed = tiny.load_policy("llama", folder_of), groups_of_episodes(), []
    embedding = policy.network.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel()))
    tiny.learner(policy.network, gh.get_loss("ppo"), 1.0, 10_000).backward(groups)
    branches = [branch for group in groups for sample in group for branch in sample.branches]
    assert fed == [len({tuple(b.ids[:n]) for b in branches for n in range(1, len(b.ids))})]


def test_a_loss_that_averages_by_itself_is_refused(folder_of):
    network = tiny.load_policy("llama", folder_of).network
    subject = tiny.learner(network, lambda batch: (batch.logprobs.mean(), {}), 1.0, 100)
    with pytest.raises(gh.RunError, match=r"shape \[episodes, tokens\]"):
        subject.backward(groups_of_episodes())
