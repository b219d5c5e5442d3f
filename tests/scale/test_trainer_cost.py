"""The trainer's work at real batch sizes and lengths, counted on tiny models."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import counting
import grpohub as gh
import tiny
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Request
from grpohub.types.tokens import Branch, Sample, with_turn


def random_ids(count, seed):
    return random.Random(seed).choices(range(3, 250), k=count)


def branch(prompt, reply):
    trained = list(range(len(prompt), len(prompt) + len(reply)))
    return Branch(ModelInput(prompt + reply), trained, [-5.0] * len(reply))


def test_a_prompt_of_6000_tokens_runs_once_for_its_group(tmp_path):
    folder = tiny.save_model("llama", tmp_path, max_position_embeddings=8192)
    policy = tiny.load_policy("llama", lambda name: folder)
    passes = counting.forward_passes(policy)
    prompt = random_ids(6000, "prompt")
    group = [Sample([branch(prompt, [3 + n, *random_ids(20, n)])], 1.0) for n in range(8)]
    tiny.accumulator(policy.network, gh.get_loss("ppo"), 1.0, 8192).backward([group])
    assert passes == [(1, 6000 + 8 * 20)]


@pytest.mark.parametrize(
    "name", ["qwen3.5", "qwen3.6", pytest.param("gpt-oss", marks=pytest.mark.long)]
)
def test_a_group_of_8_on_1500_tokens_trains_its_prompt_once_over_several_turns(name, tmp_path):
    folder = tiny.save_model(name, tmp_path, max_position_embeddings=131_072)
    policy = tiny.load_policy(name, lambda name: folder)
    sampler = LocalSampler(policy)
    prompts = [random_ids(1500, "prompt")] * 8
    episodes = [[] for _ in prompts]
    for turn in range(3):
        asked = [
            Request(ModelInput(ids), 24, 1.0, 8 * turn + n, frozenset())
            for n, ids in enumerate(prompts)
        ]
        for n, done in enumerate(sampler.sample(asked)):
            episodes[n] = with_turn(episodes[n], ModelInput(prompts[n]), done.ids, done.logprobs)
            # Half of the episodes drop each reply's thinking, and so branch at each turn.
            prompts[n] = prompts[n] + done.ids[n % 2 * 16 :] + random_ids(30, f"{turn} {n}")
    group = [Sample(branches, n - 3.5) for n, branches in enumerate(episodes)]

    def loss(batch):
        return -batch.advantages * batch.logprobs, {}

    passes = counting.forward_passes(policy)
    metrics = tiny.accumulator(policy.network, loss, 1.0, 8192).backward([group])
    gradient = tiny.take_gradient(policy)
    assert sum(rows * tokens for rows, tokens in passes) < 5000
    assert metrics["staleness/kl"] < 1e-6

    for sample in group:
        for part in sample.branches:
            trained = torch.tensor(part.trained)
            logprobs = tiny.plain_logprobs(policy, part.ids)[
                trained - 1, torch.tensor(part.ids)[trained]
            ]
            (-sample.advantage * logprobs.sum() / metrics["tokens/trained"]).backward()
    assert tiny.relative_error(gradient, tiny.take_gradient(policy)) < 1e-5


@pytest.mark.parametrize(
    ("name", "loss"), [("llama", "ppo"), ("llama", "gspo"), ("qwen3.5", "ppo")]
)
def test_an_episode_with_many_branches_keeps_to_the_token_budget(name, loss, folder_of):
    policy = tiny.load_policy(name, folder_of)
    passes = counting.forward_passes(policy)
    history = random_ids(50, "prompt")
    branches = []
    for turn in range(20):
        answer = random_ids(5, f"answer {turn}")
        branches.append(branch(history, random_ids(300, f"thinking {turn}") + answer))
        history = history + answer + random_ids(10, f"observation {turn}")
    tiny.accumulator(policy.network, gh.get_loss(loss), 1.0, 2048).backward(
        [[Sample(branches, 1.0)]]
    )
    padded_tokens = [rows * tokens for rows, tokens in passes]
    assert max(padded_tokens) <= 2048
    # Only a loss that mixes an episode's tokens needs a second pass over them.
    passes_per_token = 2 if loss == "gspo" else 1
    assert sum(padded_tokens) < 1.1 * passes_per_token * sum(len(branch.ids) for branch in branches)


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_the_trainer_runs_no_python_for_each_token(prefix_tree, folder_of):
    network = tiny.load_policy("llama", folder_of).network
    prompt = random_ids(20, "prompt")
    group = [Sample([branch(prompt, random_ids(1000, n))], 1.0) for n in range(16)]
    accumulator = tiny.accumulator(network, gh.get_loss("ppo"), 1.0, 8192, prefix_tree)
    with counting.python_lines() as lines:
        accumulator.backward([group])
    assert lines.count < 16 * 1000


class Float32Copies(TorchDispatchMode):
    """Counts the elements that are copied into float32 tensors of these shapes."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes = shapes
        self.elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        is_copy = function.overloadpacket.__name__ in ("clone", "copy_", "_to_copy")
        in_backward = torch._C._current_graph_task_id() != -1
        if is_copy and not in_backward and result.dtype == torch.float32:
            self.elements += result.numel() * (result.shape in self.shapes)
        return result


class Noise(gh.SingleTurnEnv):
    rewards = {"length": gh.Reward(lambda episode: float(sum(episode.completion_ids) % 7))}

    def tasks(self, split):
        return [gh.Task(str(n), f"hello {n}") for n in range(8)]


def test_training_all_weights_in_bfloat16_copies_no_matrix_in_float32(tmp_path):
    folder = tiny.save_model("llama", tmp_path / "model", intermediate_size=88)
    copies = Float32Copies({(88, 32), (32, 88)})
    settings = {
        "precision": "bfloat16",
        "lora.rank": 0,
        "kl.weight": 0.1,
        "sampling.lag": 1,
        "sampling.max_tokens": 3,
        "sampling.max_kl": 9,
        "batch.prompts": 2,
        "eval.every": 0,
    }
    with copies:
        result = gh.train(Noise, model=str(folder), steps=2, settings=settings)
    assert result.metrics[-1]["grad_norm"] > 0
    matrices = 2 * 3 * 88 * 32
    # Moving the model to a GPU is the one copy that a run needs.
    assert copies.elements <= matrices * torch.cuda.is_available()
