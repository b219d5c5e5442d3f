"""The algorithm's settings, through whole runs of a tiny model."""

import shutil
import statistics
import tomllib
from pathlib import Path

import pytest
import torch
import transformers

import grpohub as gh
import tiny
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.config.presets import PRESETS
from letters import Letters

QUICK = {"eval.every": 0, "optimizer.warmup": 0}


def column(result, key):
    return [row[key] for row in result.metrics if row["step"]]


def rise(result):
    rewards = column(result, "reward/mean")
    return statistics.mean(rewards[-5:]) - statistics.mean(rewards[:3])


def rewarded(function, **attributes):
    return type("Letters", (Letters,), {"rewards": {"own": gh.Reward(function)}, **attributes})


@pytest.mark.parametrize(
    "settings",
    [
        # The threshold is for nsr, which needs a few replies that count as right.
        *({"preset": name, "advantages.nsr.threshold": 0.35} for name in PRESETS),
        {"optimizer.name": "muon", "optimizer.schedule": "cosine", "steps": 50},
        {"algorithm.advantage": "running-baseline", "batch": {"group_size": 1, "prompts": 32}},
        {"sampling": {"lag": 2, "max_kl": 5}, "optimizer.lr": 0.01, "steps": 60},
        {"algorithm": {"minibatches": 2, "epochs": 2, "correction": "tis"}, "optimizer.lr": 0.005},
    ],
    ids=str,
)
@pytest.mark.long
def test_reward_rises(settings, train):
    assert rise(train(settings={"steps": 25, "eval.every": 0, **settings})) > 0.15


def test_a_preset_comes_between_the_environment_and_the_flags(cli, llama):
    Path("own.py").write_text(
        "from letters import Letters\n"
        "class Own(Letters):\n"
        "    defaults = {**Letters.defaults, 'algorithm.loss': 'gspo', 'eval.every': 0}\n"
    )
    flags = ["--preset=dapo", "--set=batch.refill=false", "--steps=1", "--out=run"]
    assert cli("train", "own.py:Own", "--model", llama, *flags).code == 0
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert (config["losses"], config["batch"]["refill"]) == ({"ppo": {"low": 0.2, "high": 0.28}}, 0)


def test_an_installed_plugin_adds_an_advantage_and_a_loss(train, install):
    source = """
        import grpohub as gh

        @gh.advantage
        def best(rewards):
            return (rewards == rewards.max()) * 1.0

        @gh.loss
        def plain(batch, scale: float = 1):
            return -scale * batch.advantages * batch.logprobs, {"scale": scale}
    """
    points = "[grpohub.advantages]\nbest = outside:best\n[grpohub.losses]\nplain = outside:plain\n"
    install("outside", points, outside=source)
    chosen = {"algorithm": {"advantage": "best", "loss": "plain"}, "losses.plain.scale": 2}
    result = train(steps=25, settings={**QUICK, **chosen})
    assert column(result, "loss/scale")[0] == pytest.approx(2)
    assert rise(result) > 0.15


@pytest.mark.long
def test_staleness_is_nil_without_lag_and_grows_with_it(train):
    settings = {**QUICK, "optimizer.lr": 0.002}
    runs = [train(steps=8, settings={**settings, "sampling.lag": lag}) for lag in (0, 1, 4)]
    none, some, more = (statistics.mean(column(run, "staleness/kl")[4:]) for run in runs)
    assert max(column(runs[0], "staleness/kl")) < 1e-6 < some < more / 2 and none < some
    assert column(runs[2], "staleness/lag") == [0, 1, 2, 3, 4, 4, 4, 4]
    assert column(runs[0], "staleness/clipped_mass")[-1] == 0
    assert column(runs[2], "staleness/clipped_mass")[-1] > 0


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
def test_lagged_rollouts_are_those_of_the_older_checkpoint(rank, train, trained_on):
    settings = {"lora.rank": rank, "optimizer.lr": 0.001, "optimizer.warmup": 0, "sampling.lag": 2}
    result = train(steps=4, settings={**settings, "checkpoint": {"every": 1, "keep": 9}})
    (branch,), old = trained_on[-1].branches, result.path / "checkpoints/step-000001"
    logits = transformers.AutoModelForCausalLM.from_pretrained(old)(torch.tensor([branch.ids]))
    rows = logits.logits[0].log_softmax(-1)
    expected = [rows[n - 1, branch.ids[n]].item() for n in branch.trained]
    assert branch.logprobs == pytest.approx(expected, abs=1e-4)
    # Evaluation is of the newest weights.
    assert result.after == gh.evaluate(Letters, model=result.path, settings={"device": "cpu"})


def test_the_reference_is_the_start_of_the_run_until_it_is_refreshed(train):
    warm = train(settings=QUICK).path
    settings = {**QUICK, "kl": {"weight": 0.1, "refresh": 2}}
    kl = column(train(model=warm, steps=4, settings=settings), "loss/kl")
    assert [value > 1e-4 for value in kl] == [False, True, False, True]


@pytest.mark.long
def test_the_kl_penalty_holds_the_policy_near_its_start(train):
    runs = [train(steps=12, settings={**QUICK, "kl.weight": weight}) for weight in (1e-9, 3)]
    free, held = (statistics.mean(column(run, "loss/kl")[-3:]) for run in runs)
    assert held < free / 2


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({}, 1),
        ({"algorithm.correction": "icepop"}, 1),
        ({"kl.weight": 0.1}, 2),
        ({"algorithm": {"epochs": 3, "correction": "tis"}}, 4),
    ],
    ids=str,
)
def test_a_step_makes_only_the_passes_that_it_needs(settings, passes, train, monkeypatch):
    calls, original = [], LogprobRunner.passes
    monkeypatch.setattr(LogprobRunner, "passes", lambda *given: calls.append(1) or original(*given))
    train(steps=1, settings={**QUICK, **settings})
    assert len(calls) == passes


def test_later_updates_of_a_batch_are_clipped_against_its_start(train):
    algorithm = {"minibatches": 2, "epochs": 2, "correction": "tis"}
    (row,) = train(steps=1, settings={**QUICK, "algorithm": algorithm}).metrics
    assert row["tokens/trained"] == 2 * row["tokens/sampled"]
    assert row["staleness/kl"] < 1e-6 < row["loss/clipped"]


@pytest.mark.long
def test_a_student_learns_from_its_teacher_alone(train):
    teacher = train(steps=25, settings={"eval.every": 0}).path
    settings = {"teacher": {"model": str(teacher), "reward_weight": 0}, "eval.every": 0}
    result = train(
        steps=25, seed=1, settings={**settings, "batch": {"group_size": 1, "prompts": 16}}
    )
    assert rise(result) > 0.15
    assert column(result, "teacher/kl")[-1] < column(result, "teacher/kl")[0] / 2


def test_a_teachers_advantage_is_the_difference_in_logprobs_beside_the_rewards(
    train, folder_of, trained_on, read_lines
):
    teacher = {"model": str(folder_of("qwen3")), "weight": 0.5, "reward_weight": 2}
    result = train(steps=1, settings={**QUICK, "teacher": teacher, "sampling.temperature": 0.7})
    sample, policy = trained_on[0], tiny.load_policy("qwen3", folder_of, rank=0)
    (branch,) = sample.branches
    rows = tiny.plain_logprobs(policy, branch.ids, 0.7)
    theirs = [rows[n - 1, branch.ids[n]].item() for n in branch.trained]
    expected = [0.5 * (t - s) for t, s in zip(theirs, branch.logprobs, strict=True)]
    assert sample.token_advantages == pytest.approx(expected, abs=1e-4)
    line = read_lines(result.path / "episodes/step-000001.jsonl")[0]
    assert sample.advantage == 2 * line["advantage"] != 0


def test_a_teacher_with_another_tokenizer_is_refused_before_training(train, llama):
    shutil.copytree(llama, "other")
    text = Path("other/tokenizer.json").read_text()
    Path("other/tokenizer.json").write_text(text.replace("<|endoftext|>", "<|eot|>"))
    with pytest.raises(gh.UsageError, match=r"another tokenizer.*'<\|endoftext\|>'"):
        train(settings={"teacher.model": "./other"})
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"batch.group_size": 1}, "'grpo' compares episodes of one task"),
        ({"batch.group_size": 1, "preset": "tailrl"}, "'tailrl' compares"),
        ({"preset": "dapa"}, "did you mean 'dapo'"),
        ({"algorithm.minibatches": 5}, "cannot divide a batch of 4"),
        ({"batch": {"refill": True, "drop": False}}, "batch.drop is off"),
        ({"kl.refresh": 5}, "while kl.weight is 0"),
        ({"algorithm.correction_high": 3}, "until algorithm.correction is set"),
        ({"algorithm": {"correction": "icepop", "correction_low": 2}}, "either side of 1"),
        ({"batch.max_refills": 3}, "unless batch.refill is on"),
        ({"teacher.reward_weight": 0}, "without teacher.model"),
        ({"teacher.model": "./absent"}, "'teacher.model': there is no model folder"),
        ({"difficulty.below": 0.5}, "needs difficulty.tasks"),
    ],
    ids=str,
)
def test_nonsense_is_refused_before_a_model_loads(settings, reason, train):
    with pytest.raises(gh.UsageError, match=reason):
        train(model="owner/never-loaded", settings=settings)


def varies_on_even_tasks(episode):
    return 0.0 if int(episode.task.id[-1]) % 2 else float(sum(episode.completion_ids))


def test_refilling_replaces_dropped_groups_with_new_tasks(train, trained_on, read_lines):
    result = train(
        rewarded(varies_on_even_tasks), steps=1, seed=1, settings={**QUICK, "batch.refill": True}
    )
    (row,), lines = result.metrics, read_lines(result.path / "episodes/step-000001.jsonl")
    assert row["groups/played"] - row["groups/dropped"] == 4 == len(trained_on) / 8
    assert len({line["task_id"] for line in lines}) == row["groups/played"] > 4


def test_refilling_is_bounded_and_stops_when_nothing_ever_varies(train, read_lines):
    batch = {"refill": True, "max_refills": 2, "group_size": 2}
    with pytest.raises(gh.RunError, match=r"3 steps in a row, of 12 groups each.*too hard"):
        train(rewarded(lambda episode: 0), steps=50, settings={**QUICK, "batch": batch})


def test_an_all_wrong_group_still_teaches_under_nsr_or_when_kept(train):
    wrong = rewarded(lambda episode: 0)
    for settings in ({"preset": "nsr"}, {"batch.drop": False, "algorithm.entropy_bonus": 0.1}):
        (row,) = train(wrong, steps=1, settings={**QUICK, **settings}).metrics
        assert row["groups/dropped"] == 0 < row["grad_norm"]


def test_overlong_episodes_stay_in_the_baseline_but_get_no_loss(train, trained_on, read_lines):
    settings = {"batch.mask_overlong": True, "sampling.max_tokens": 150, "rollout.max_turns": 1}
    result = train(steps=1, settings={**QUICK, **settings})
    lines = read_lines(result.path / "episodes/step-000001.jsonl")
    whole = [line["advantage"] for line in lines if not line["cut_off"]]
    assert [sample.advantage for sample in trained_on] == whole and 0 < len(whole) < len(lines)
    assert sum(line["advantage"] for line in lines) == pytest.approx(0, abs=1e-9)


def test_tasks_are_filtered_by_measured_difficulty_which_a_later_run_can_read(train, read_lines):
    env, keys = rewarded(varies_on_even_tasks), {**QUICK, "difficulty.below": 1e9}
    first = train(env, settings={**keys, "difficulty.tasks": 10})
    rows = read_lines(first.path / "difficulty.jsonl")
    even = {row["task_id"] for row in rows if row["index"] % 2 == 0}
    second = train(env, settings={**keys, "difficulty.file": first.path / "difficulty.jsonl"})
    for result in (first, second):
        lines = [line for path in result.path.glob("episodes/*") for line in read_lines(path)]
        assert ({line["task_id"] for line in lines}, len(rows)) == (even, 10)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"task_id": "train3", "reward": 1}', "no task of Letters has a mean reward between"),
        ('{"task_id": "train99", "reward": 0.5}', "line 1: Letters has no training task 'train99'"),
        ('{"task_id": "train3", "index": 2, "reward": 0.5}', "measured with other options"),
        ('{"task_id": "train3", "reward": 0.5}\n' * 2, "line 2: task 'train3' is on line 1 too"),
        ('{"env": "other", "task_id": "train3", "reward": 0.5}', "no line for the environment"),
    ],
)
def test_a_difficulty_file_that_does_not_fit_is_refused(text, reason, train):
    Path("hard.jsonl").write_text(text)
    with pytest.raises(gh.UsageError, match=reason):
        train(model="owner/never-loaded", settings={"difficulty.file": "hard.jsonl"})
