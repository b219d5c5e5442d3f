import asyncio
import json
import math
import shutil
import statistics
from pathlib import Path

import pytest
import torch
import transformers

import countup
import grpohub as gh
import tiny
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.local.sampling.sequence_cache import SequenceCache
from grpohub.model.snapshot import Snapshot
from letters import Letters

FIXED_KEYS = {
    "step",
    "reward/mean",
    "reward/unscored",
    "entropy",
    "grad_norm",
    "time/step",
    "tokens/sampled",
    "staleness/kl",
}


def timeless(result):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in result.metrics]


def weights(result):
    return (result.checkpoint / "adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    "settings", [{}, {"lora.rank": 0, "optimizer.lr": 0.01}, {"precision": "bfloat16"}], ids=str
)
def test_reward_rises(settings, device, train):
    result = train(steps=30, settings={**settings, "device": device})
    rewards = [row["reward/mean"] for row in result.metrics[1:]]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.3
    assert result.after.reward > result.before.reward + 0.3


def test_the_run_folder_holds_what_the_docs_say(train, read_lines):
    settings = {
        "eval.every": 2,
        "checkpoint": {"every": 1, "best": False},
        "batch.prompts": 2,
        "batch.group_size": 3,
    }
    result = train(out="run", settings=settings)
    run = Path("run")
    assert json.loads((run / "run.json").read_text())["format"] == 1
    rows = read_lines(run / "metrics.jsonl")
    assert rows == result.metrics
    assert [(row["step"], "eval/share" in row) for row in rows] == [(0, 1), (1, 0), (2, 1), (3, 1)]
    assert all(row.keys() >= FIXED_KEYS and row["staleness/kl"] < 1e-6 for row in rows[1:])
    episodes = read_lines(run / "episodes/step-000003.jsonl")
    assert [(e["env"], e["group"]) for e in episodes] == [("Letters", n // 3) for n in range(6)]
    assert statistics.mean(e["reward"] for e in episodes) == pytest.approx(rows[3]["reward/mean"])
    assert sum(sum(e["turn_tokens"]) for e in episodes) == rows[3]["tokens/sampled"]
    expected = gh.get_advantage("grpo")([e["reward"] for e in episodes[:3]])
    assert [e["advantage"] for e in episodes[:3]] == expected.tolist()
    assert sorted(p.name for p in run.glob("checkpoints/*")) == [
        f"step-00000{n}" for n in (1, 2, 3)
    ]
    assert {p.suffix for p in result.checkpoint.iterdir()} <= {".json", ".safetensors", ".jinja"}


def test_a_run_repeats_to_the_bit_from_its_config_in_any_folder(train, tmp_path, monkeypatch):
    first = train(seed=5, settings={"rollout.concurrency": 10})
    config, expected = first.path.resolve() / "config.toml", weights(first)
    monkeypatch.chdir(tmp_path / "runs")
    torch.manual_seed(123)
    again = gh.train(config=config, quiet=True)
    assert (timeless(again), weights(again)) == (timeless(first), expected)
    assert weights(gh.train(config=config, seed=6, quiet=True)) != expected


def test_evaluation_does_not_change_training(train):
    silent = train(settings={"eval.every": 0})
    assert weights(silent) == weights(train(settings={"eval.every": 1, "eval.draws": 2}))
    assert (silent.before, silent.metrics[0]["step"]) == (None, 1)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", ["llama", "moe", "plugin"])
def test_a_run_is_a_model_to_evaluate_and_to_train_on(name, rank, train, folder_of, install):
    install("tiny-models", "[grpohub.models]\nplugin = tiny:recurrent\n")
    settings = {"lora.rank": rank, "optimizer.lr": 0.05, "optimizer.warmup": 0}
    first = train(model=name if name == "plugin" else folder_of(name), seed=3, settings=settings)
    second = train(model=first.path, seed=4, settings={"optimizer.lr": 0.01})
    assert first.before.episodes != first.after.episodes
    for result, seed in ((first, 3), (second, 4)):
        found = gh.evaluate(Letters, model=result.path, seed=seed, settings={"device": "cpu"})
        assert found.episodes == result.after.episodes
    assert second.before == gh.evaluate(
        Letters, model=first.path, seed=4, settings={"device": "cpu"}
    )


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
def test_transformers_loads_a_checkpoint_as_it_lies(rank, train):
    result = train(settings={"lora.rank": rank, "optimizer.lr": 0.05, "optimizer.warmup": 0})
    model = transformers.AutoModelForCausalLM.from_pretrained(result.checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.checkpoint)
    episode = result.after.episodes[0]
    inputs = tokenizer.apply_chat_template(
        episode.messages[:1], add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :].tolist()
    assert reply == episode.completion_ids[:4] != result.before.episodes[0].completion_ids[:4]


def test_an_adapters_rank_cannot_change_but_it_can_be_merged(train):
    first = train(settings={"lora.rank": 2})
    with pytest.raises(gh.UsageError, match=r"has lora\.rank = 2"):
        train(model=first.path, settings={"lora.rank": 8})
    assert train(model=first.path, settings={"lora.rank": 0}).before == first.after


def test_only_sampled_tokens_get_loss(train, trained_on, read_lines):
    result = train(steps=1)
    tokenizer, episodes = tiny.tokenizer(), read_lines(result.path / "episodes/step-000001.jsonl")
    assert len(trained_on) == len(episodes)
    for sample, episode in zip(trained_on, episodes, strict=True):
        (branch,) = sample.branches
        ids, first = [branch.ids[n] for n in branch.trained], episode["turn_tokens"][0]
        replies = [
            tokenizer.decode(t).removesuffix("<|im_end|>") for t in (ids[:first], ids[first:])
        ]
        assert replies == [message["content"] for message in episode["messages"][1::2]]


def test_unscored_episodes_are_counted_and_left_out_of_baseline_and_loss(
    train, trained_on, read_lines
):
    class Patchy(Letters):
        rewards = {"some": gh.Reward(gh.group_reward(lambda episodes: [None, 1.0, 3.0, None]))}

    result = train(Patchy, steps=1, settings={"batch.group_size": 4, "eval.every": 0})
    push = 1 / (math.sqrt(2) + 1e-4)
    episodes = read_lines(result.path / "episodes/step-000001.jsonl")
    assert [e["advantage"] for e in episodes[:4]] == pytest.approx([None, -push, push, None])
    assert (result.metrics[0]["reward/unscored"], result.metrics[0]["reward/mean"]) == (8, 2)
    assert len(trained_on) == 8


def test_groups_without_signal_are_dropped_and_the_run_says_so(train, trained_on, caplog):
    flat = type("Flat", (Letters,), {"rewards": {"same": gh.Reward(lambda episode: 0.1)}})
    row = train(flat, steps=1).metrics[-1]
    assert (row["groups/dropped"], row["grad_norm"], trained_on) == (4, 0, [])
    assert "Every rollout earns the same reward, 0.1" in caplog.text
    assert row["staleness/kl"] < 1e-6


def test_a_run_in_which_nothing_scores_stops_with_the_cause(train):
    with pytest.raises(gh.RunError, match=r"3 steps in a row.*has no answer"):
        train(steps=50, rewards=["similarity"])


def test_the_limit_on_context_ends_an_episode_which_is_still_scored(llama):
    prompt = len(
        tiny.tokenizer().encode("<|im_start|>user\nhello eval 1<|im_end|>\n<|im_start|>assistant\n")
    )

    class One(Letters):
        def tasks(self, split):
            return super().tasks(split)[1:2]

        def on_end(self, stop):
            return -10

    (episode,) = gh.evaluate(
        One, model=llama, settings={"rollout.max_context": prompt + 2}
    ).episodes
    assert (episode.stop, episode.turn_tokens, episode.cut_off) == ("max_context", [2], True)
    assert episode.reward == episode.step_rewards[0] - 10


def test_a_weight_sync_that_does_not_happen_is_caught_by_its_version(train, monkeypatch):
    monkeypatch.setattr(LocalSampler, "sync_weights", lambda self, weights: None)
    with pytest.raises(gh.RunError, match="stale weights: it has version 0"):
        train()


def test_a_sampler_that_only_claims_new_weights_is_caught_by_its_logprobs(train, monkeypatch):
    monkeypatch.setattr(Snapshot, "load", lambda self, w: setattr(self, "version", w.version))
    with pytest.raises(gh.RunError, match=r"over sampling\.max_kl"):
        train(steps=10)


def test_an_advantage_and_a_loss_from_a_file_get_their_inputs(train, read_lines):
    Path("mine.py").write_text(
        "import grpohub as gh\n"
        "@gh.advantage\n"
        "def count(rewards, episodes, state, by: float = 1):\n"
        "    state['groups'] = state.get('groups', 0) + by\n"
        "    return [state['groups'] * len(e.step_rewards) for e in episodes]\n"
        "@gh.loss\n"
        "def plain(batch):\n"
        "    return -batch.advantages * batch.logprobs, {'seven': 7}\n"
    )
    settings = {
        "algorithm": {"advantage": "mine.py:count", "loss": "plain"},
        "advantages.count.by": 10,
    }
    result = train(steps=2, settings={**settings, "batch": {"prompts": 1, "group_size": 1}})
    assert read_lines(result.path / "episodes/step-000002.jsonl")[0]["advantage"] == 40
    assert result.metrics[-1]["loss/seven"] == pytest.approx(7)


def test_countup_trains_from_its_file_inside_a_running_event_loop(train):
    async def notebook():
        return train(f"{countup.__file__}:Countup", steps=2)

    assert asyncio.run(notebook()).metrics[-1].keys() >= {"rewards/env", "rewards/terse"}


def test_a_template_that_refuses_the_prompt_leaves_no_folder(train, llama):
    shutil.copytree(llama, "strict")
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    Path("strict/chat_template.jinja").write_text(refusal + tiny.CHATML)
    with pytest.raises(gh.UsageError, match="No system"):
        train(model="strict", settings={"chat.system": "Be brief."})
    assert not Path("runs").exists()


def test_what_would_silently_train_something_else_is_refused(train):
    with pytest.raises(gh.UsageError, match="pass the class Letters"):
        train(Letters())
    Path("script.py").write_text("import grpohub as gh\ngh.train('reverse-text')\n")
    with pytest.raises(gh.UsageError, match="starts training when it is imported"):
        train("script.py:Env")


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_running_out_of_memory_names_the_settings_to_lower(device, train, monkeypatch):
    def grow_too_far(cache, spare_slots):
        cache.kv.grow(2**50)

    with monkeypatch.context() as patch:
        patch.setattr(SequenceCache, "grow", grow_too_far)
        with pytest.raises(gh.RunError, match=r"while sampling\. Lower sampling\.cache_gb"):
            train(settings={"device": device})
    Path("greedy.py").write_text("def greedy(batch):\n    batch.mask.new_empty(2**55)\n")
    with pytest.raises(gh.RunError, match=r"while learning\. Lower learner\.token_budget"):
        train(settings={"device": device, "algorithm.loss": "greedy.py:greedy"})
