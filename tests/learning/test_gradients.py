"""The trainer against one plain forward pass for each sequence."""

import logging
import random

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import grpohub as gh
import tiny
from episodes import groups_of_episodes
from grpohub.algorithm.diagnostics import Staleness
from grpohub.backends.local.learning import head
from grpohub.model.attention import chains, varlen
from grpohub.model.device import choose_placement
from grpohub.model.layers import recompute_layers
from grpohub.model.probe import probe
from grpohub.types.model_input import ModelInput
from grpohub.types.tokens import Branch, Sample

TEMPERATURE = 0.7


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
    subject = tiny.accumulator(
        policy.network, loss or gh.get_loss("ppo"), TEMPERATURE, budget, prefix_tree
    )
    assert subject.backward(groups)["loss"] == pytest.approx(expected[0], rel=1e-4)
    tolerance = tiny.tolerance(policy.model.config.model_type, policy.placement.device.type)
    assert tiny.relative_error(tiny.take_gradient(policy), expected[1]) < tolerance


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


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5", "qwen3-next", "lfm2", "gpt-oss"])
def test_long_prompts_span_several_attention_blocks_and_head_chunks(name, folder_of, monkeypatch):
    monkeypatch.setitem(head.ROWS, "cpu", 7)
    monkeypatch.setattr(head, "TILE", (7, 50))
    policy = tiny.load_policy(name, folder_of)
    groups = groups_of_episodes(prompt_length=450)
    assert policy.network.plain_head == (name != "gemma2")
    assert_same(policy, groups, reference(policy, groups), 10_000)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "no-cache"])
def test_a_loss_can_use_the_gradient_of_the_entropy(name, rank, folder_of, monkeypatch):
    monkeypatch.setattr(head, "TILE", (7, 50))

    def with_bonus(batch):
        return gh.get_loss("ppo")(batch)[0] - 0.5 * batch.entropy, {}

    policy = tiny.load_policy(name, folder_of, rank)
    groups = groups_of_episodes()
    assert_same(policy, groups, reference(policy, groups, entropy_bonus=0.5), 60, with_bonus)


@pytest.mark.parametrize("keys_per_call", [10**6, 700])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss"])
def test_long_chains_attend_without_tiles_and_give_the_same_gradient(
    name, keys_per_call, folder_of, monkeypatch
):
    policy = tiny.load_policy(name, folder_of)
    groups = groups_of_episodes(prompt_length=300)
    monkeypatch.setattr(chains, "LONGEST_TILED_CHAIN", 100)
    monkeypatch.setattr(chains, "TiledAttention", None)
    monkeypatch.setattr(varlen, "MAX_KEYS_PER_CALL", keys_per_call)
    assert_same(policy, groups, reference(policy, groups), 10_000)


def test_a_state_space_model_takes_plain_batches_and_the_log_says_so(caplog):
    config = transformers.AutoConfig.for_model(
        "mamba", hidden_size=16, num_hidden_layers=2, vocab_size=64
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    network = probe(model, choose_placement("cpu"), 64)
    with caplog.at_level(logging.INFO, "grpohub"):
        tiny.accumulator(network, gh.get_loss("ppo"), 1.0, 100)
    assert "plain batches, not a prefix tree: it has " in caplog.text


def test_a_shared_prefix_runs_once(folder_of):
    policy = tiny.load_policy("llama", folder_of)
    groups = groups_of_episodes()
    fed = []
    embedding = policy.network.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel()))
    tiny.accumulator(policy.network, gh.get_loss("ppo"), 1.0, 10_000).backward(groups)
    branches = [branch for group in groups for sample in group for branch in sample.branches]
    assert fed == [len({tuple(b.ids[:n]) for b in branches for n in range(1, len(b.ids))})]


def test_a_loss_that_averages_by_itself_is_refused(folder_of):
    network = tiny.load_policy("llama", folder_of).network
    subject = tiny.accumulator(network, lambda batch: (batch.logprobs.mean(), {}), 1.0, 100)
    with pytest.raises(gh.RunError, match=r"shape \[episodes, tokens\]"):
        subject.backward(groups_of_episodes())


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "granite", "qwen3.5"])
def test_in_bfloat16_the_tree_is_as_near_to_float32_as_plain_passes_are(
    name, rank, device, folder_of
):
    def smooth(batch):  # rounding could put a token on either side of a clip
        return -batch.advantages * batch.logprobs, {}

    def gradient(precision, prefix_tree):
        policy = tiny.load_policy(name, folder_of, rank, device, precision)
        budget = 10_000 if prefix_tree else 1
        tiny.accumulator(policy.network, smooth, 1.0, budget, prefix_tree).backward(
            groups_of_episodes()
        )
        return tiny.take_gradient(policy)

    exact = gradient("float32", False)
    plain, tree = (tiny.relative_error(gradient("bfloat16", t), exact) for t in (False, True))
    assert tree < min(2 * plain, 0.15)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5"])
def test_recomputed_layers_keep_less_and_give_the_same_gradient(name, rank, device, folder_of):
    policy = tiny.load_policy(name, folder_of, rank, device)
    groups = groups_of_episodes()
    expected = reference(policy, groups)
    kept = []

    def keep(tensor):
        kept[-1] += tensor.numel()
        return tensor

    for _ in range(2):
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            assert_same(policy, groups, expected, 10_000)
        recompute_layers(policy.model)
    assert_same(policy, groups, expected, 100, prefix_tree=False)
    assert kept[1] < kept[0] / 3


def test_a_model_without_such_layers_refuses_to_recompute_them(folder_of):
    with pytest.raises(gh.UsageError, match="Recurrent has none"):
        recompute_layers(tiny.load_policy("no-cache", folder_of).model)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.long
def test_an_episode_of_16384_tokens_makes_no_tensor_of_its_square(device, tmp_path):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            tensors = result if isinstance(result, tuple | list) else [result]
            self.size = max(self.size, 0, *(t.numel() for t in tensors if torch.is_tensor(t)))
            return result

    length = 16_384
    folder = tiny.save_model("llama", tmp_path, max_position_embeddings=length)
    precision = "bfloat16" if device == "cuda" else "float32"
    policy = tiny.load_policy("llama", lambda name: folder, 4, device, precision)
    ids = [random.Random(n).randrange(tiny.vocabulary()) for n in range(length)]
    episode = Sample([Branch(ModelInput(ids), [9000, length - 1], [-6.0, -6.0])], 1.0)
    subject = tiny.accumulator(policy.network, lambda batch: (-batch.logprobs, {}), 1.0, 768)
    with Largest() as largest:
        subject.backward([[episode]])
    assert length * 32 <= largest.size < length**2 / 100
    assert tiny.take_gradient(policy).norm() > 0


@pytest.mark.parametrize("prefix_tree", [True, False])
@pytest.mark.parametrize("loss_name", ["ppo", "cispo", "gspo", "plugin"])
def test_an_episode_split_between_micro_batches_gives_the_same_gradient_and_metrics(
    loss_name, prefix_tree, folder_of
):
    def mixes_tokens(batch):
        total = ((batch.logprobs + batch.entropy) * batch.mask).sum(-1, keepdim=True)
        return total.square() * batch.advantages, {"total": total.detach()}

    policy = tiny.load_policy("llama", folder_of)
    groups = groups_of_episodes()
    options = {"low": 0.9, "high": 9.0} if loss_name == "gspo" else {}
    loss = mixes_tokens if loss_name == "plugin" else gh.get_loss(loss_name, **options)

    def learn(budget):
        subject = tiny.accumulator(policy.network, loss, 0.7, budget, prefix_tree, "sequence")
        staleness = Staleness(0.2, 0.2)
        metrics = subject.backward([group[-1:] for group in groups], staleness)
        return metrics | staleness.metrics([staleness.take()]), tiny.take_gradient(policy)

    whole_metrics, whole_gradient = learn(10_000)
    split_metrics, split_gradient = learn(1)
    assert split_metrics == pytest.approx(whole_metrics, abs=1e-4)
    assert tiny.relative_error(split_gradient, whole_gradient) < 1e-5
