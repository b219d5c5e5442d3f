"""`backend = "tinker"` against SkyRL's real server. `make test-tinker` runs it."""

import json
import shutil
import tarfile
import tomllib
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path

import peft
import pytest
import torch
import transformers

import grpohub as gh
import tiny
from grpohub.algorithm import losses
from grpohub.algorithm.objective import Objective
from grpohub.backends.local.build import build_backend
from grpohub.backends.protocol import LossConfig
from grpohub.backends.tinker.adapter import Adapter
from grpohub.backends.tinker.build import Session
from grpohub.backends.tinker.probe import (
    Reduction,
    clips_gradients,
    measure_reduction,
    samples_in_place,
)
from grpohub.backends.tinker.service import Service
from grpohub.config.schema import Settings
from grpohub.errors import RunError, UsageError
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.sampling import Request
from grpohub.types.tokens import Branch, Sample
from letters import Letters
from tinker_api import skyrl_server
from tinker_api.environments import Branching, Counter
from tinker_api.traffic import Traffic

pytestmark = pytest.mark.own_venv

KEY = "tml-never-to-be-written"
RANK = 4
PROMPT = [1, 40, 41, 42, 43]
PPO = LossConfig(Objective(losses.ppo))


@pytest.fixture(scope="module")
def server(folder_of, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TINKER_API_KEY", KEY)
        patch.setenv("TINKER_TELEMETRY", "0")
        with skyrl_server.serving(folder_of("llama"), tmp_path_factory.mktemp("skyrl")) as server:
            # Even a client that is given no URL stays away from the hosted service.
            patch.setenv("TINKER_BASE_URL", server.url)
            yield server


@pytest.fixture
def connect(server):
    """The backend and the policy factory of a new adapter, with these optimizer settings."""
    with ExitStack() as stack:

        def build(**optimizer):
            settings = Settings(
                backend="tinker",
                tinker={"url": server.url, "timeout": 600},
                lora={"rank": RANK},
                optimizer={"lr": 0.01, "warmup": 0, "clip": 0, **optimizer},
            )
            return Session(settings, Source(server.model), stack).for_training([settings])

        yield build


@pytest.fixture
def small(server):
    """Settings for a short run."""
    return {
        "backend": "tinker",
        "tinker.url": server.url,
        "lora.rank": RANK,
        "batch.prompts": 2,
        "batch.group_size": 4,
        "sampling.max_tokens": 4,
        "eval.tasks": 2,
        "optimizer.lr": 0.002,
        "optimizer.warmup": 0,
        "optimizer.clip": 0,
    }


def sample(sampler, seeds, **options):
    options = {"max_tokens": 4, "temperature": 1.0, "stop_ids": frozenset([tiny.END])} | options
    requests = [Request(ModelInput(PROMPT), seed=seed, **options) for seed in seeds]
    return [sampler.wait(future) for future in sampler.submit(requests)]


def as_sample(completion, advantage):
    ids = PROMPT + completion.ids
    trained = list(range(len(PROMPT), len(ids)))
    return Sample([Branch(ModelInput(ids), trained, completion.logprobs)], advantage)


@torch.no_grad()
def logprobs_of(model, reply):
    logits = model(torch.tensor([PROMPT + reply])).logits[0, len(PROMPT) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply].tolist()


def download(server, checkpoint, folder):
    """A checkpoint's adapter, from the server's own files, as a folder that PEFT loads."""
    path = json.loads((checkpoint / "tinker.json").read_text())["sampler_weights"]
    adapter, name = path.removeprefix("tinker://").split("/")
    with tarfile.open(server.checkpoints / adapter / f"sampler_weights/{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    layers = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    peft.LoraConfig(r=RANK, lora_alpha=alpha, target_modules=layers).save_pretrained(folder)
    return folder


def without_times(metrics):
    return [{key: value for key, value in row.items() if "time/" not in key} for row in metrics]


def test_logprobs_equal_those_of_transformers_and_a_rewarded_reply_becomes_likelier(
    server, connect
):
    backend, policies = connect()
    model = transformers.AutoModelForCausalLM.from_pretrained(server.model)
    rewarded, other = sample(policies.sampler, [2**32 - 1, 2])
    groups = [[as_sample(rewarded, 1.0), as_sample(other, -1.0)]]
    (before,) = backend.logprobs(groups, 1.0)
    for completion, trainer_logprobs in zip((rewarded, other), before, strict=True):
        expected = pytest.approx(logprobs_of(model, completion.ids), abs=1e-4)
        assert completion.logprobs == expected
        assert trainer_logprobs == expected

    backend.update_reference()
    backend.forward_backward(groups, PPO)
    backend.optim_step(0.0)
    (after,) = backend.logprobs(groups, 1.0)
    assert sum(after[0]) > sum(before[0]) + 1
    assert sum(after[1]) < sum(before[1]) - 1
    assert backend.logprobs(groups, 1.0, reference=True) == [before]

    policies.sampler.sync_weights(backend.weights())
    (new,) = sample(policies.sampler, [3])
    ((trainer_logprobs,),) = backend.logprobs([[as_sample(new, 0.0)]], 1.0)
    assert set(new.versions) == {1}
    assert new.logprobs == pytest.approx(trainer_logprobs, abs=1e-4)
    assert new.logprobs != pytest.approx(logprobs_of(model, new.ids), abs=1e-2)


def train_on_exactly_the_sampled_tokens(env, server, small, monkeypatch):
    """Train for two steps, so that the second samples from weights that have moved."""
    traffic = Traffic(monkeypatch)
    settings = small | {"eval.every": 0}
    result = gh.train(env, model=server.model, steps=2, settings=settings, quiet=True)
    assert [row["reward/unscored"] for row in result.metrics] == [0, 0]
    assert all(row["grad_norm"] > 0 for row in result.metrics)
    sampled = traffic.sampled_tokens()
    trained = traffic.trained_tokens()
    assert len(sampled) == sum(row["tokens/trained"] for row in result.metrics)
    assert [token.ids for token in trained] == [token.ids for token in sampled]
    expected = pytest.approx([token.logprob for token in sampled], abs=1e-4)
    assert [token.logprob for token in trained] == expected
    return result, traffic


def test_an_agents_branches_train_each_sampled_token_once(server, small, monkeypatch):
    _, traffic = train_on_exactly_the_sampled_tokens(Branching, server, small, monkeypatch)
    episodes = 16
    assert (len(traffic.replies), len(traffic.sequences)) == (4 * episodes, 3 * episodes)


def test_a_tool_loop_trains_the_replies_and_not_the_tools_results(server, small, monkeypatch):
    result, traffic = train_on_exactly_the_sampled_tokens(Counter, server, small, monkeypatch)
    assert [row["episodes/turns"] for row in result.metrics] == [3, 3]
    texts = [tiny.tokenizer().decode(datum.model_input.to_ints()) for datum in traffic.sequences]
    assert [text.count(" characters.") for text in texts] == [2] * 16


def test_updates_equal_those_of_the_local_backend(server, connect, tmp_path):
    # With so large an eps, Adam's step is in proportion to the gradient, so its scale shows too.
    optimizer = {"lr": 0.02, "eps": 1.0, "warmup": 2, "weight_decay": 0.1, "betas": (0.8, 0.9)}
    remote, _ = connect(**optimizer)
    remote.save(tmp_path, tmp_path / "unused", [])
    source = Source(server.model, adapter=download(server, tmp_path, tmp_path / "adapter"))
    settings = Settings(device="cpu", optimizer={"clip": 0, **optimizer})
    local, _ = build_backend(settings, source)

    def branch(length, trained):
        return Branch(ModelInput(list(range(length, 2 * length))), trained, [-6.0] * len(trained))

    groups = [
        [
            Sample([branch(6, [4, 5])], 1.0, max_sampled_tokens=20),
            Sample([branch(30, [3, 4, 5, 20, 21, 29])], -0.5, max_sampled_tokens=20),
        ],
        [Sample([branch(9, [8]), branch(14, [12, 13])], 0.2, token_advantages=[1.0, -2.0, 0.5])],
    ]
    gspo = Objective(losses.gspo)
    for loss in (PPO, LossConfig(gspo, average="sequence"), LossConfig(gspo, average="constant")):
        expected = local.forward_backward(groups, loss) | local.optim_step(0.0)
        found = remote.forward_backward(groups, loss) | remote.optim_step(0.0)
        assert expected["grad_norm"] > 0
        assert found == pytest.approx(expected, rel=1e-3)
    found, expected = (
        [value for group in backend.logprobs(groups, 1.0) for row in group for value in row]
        for backend in (remote, local)
    )
    assert found == pytest.approx(expected, abs=1e-3)


def test_the_probes_tell_servers_apart(server, monkeypatch):
    with closing(Service(server.url, KEY, timeout=600)) as service:
        scratch = Adapter(service, server.model, RANK)
        backward = scratch.backward
        optim_step = scratch.optim_step

        def reduction_when_scaled(factor):
            def scaled_backward(sequences):
                lengths = [len(sequence.weights) for sequence in sequences]
                backward(
                    [
                        sequence._replace(weights=sequence.weights * factor(length, lengths))
                        for sequence, length in zip(sequences, lengths, strict=True)
                    ]
                )

            monkeypatch.setattr(scratch, "backward", scaled_backward)
            return measure_reduction(scratch)

        assert measure_reduction(scratch) == Reduction(by_length=True, by_count=True)
        # These turn SkyRL into a server that sums, and one that averages over all tokens.
        assert reduction_when_scaled(lambda length, lengths: length * len(lengths)) == Reduction()
        with pytest.raises(UsageError, match="neither sums"):
            reduction_when_scaled(lambda length, lengths: length * len(lengths) / sum(lengths))

        # Adam takes the same step if eps grows in place of the gradient shrinking.
        def clipped_step(grad_clip_norm, **params):
            return optim_step(**params | {"eps": params["eps"] / grad_clip_norm})

        monkeypatch.setattr(scratch, "backward", backward)
        assert not clips_gradients(scratch)
        monkeypatch.setattr(scratch, "optim_step", clipped_step)
        assert clips_gradients(scratch)
        assert samples_in_place(Adapter(service, server.model, RANK))


def test_a_reply_ends_at_a_stop_token_a_stop_string_or_the_limit(connect):
    _, policies = connect()
    codec = policies.chat.codec
    replies = sample(policies.sampler, range(8))
    seed, whole = next(
        (seed, reply)
        for seed, reply in enumerate(replies)
        if (text := codec.decode(reply.ids[1:2])).isascii() and text.isalnum() and reply.cut_off
    )
    assert len(whole.ids) == 4
    stop_strings = codec.stop_strings([codec.decode(whole.ids[1:2])])
    for stop in ({"stop_strings": stop_strings}, {"stop_ids": frozenset(whole.ids[1:2])}):
        (reply,) = sample(policies.sampler, [seed], **stop)
        assert (reply.ids, reply.cut_off) == (whole.ids[:2], False)
        assert reply.logprobs == pytest.approx(whole.logprobs[:2], abs=1e-5)


def test_reverse_text_trains_resumes_and_evaluates_with_no_weights_here(
    server, small, cli, read_lines
):
    shutil.copytree(server.model, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = small | {"tinker.model": server.model, "optimizer.clip": 1.0}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    flags += ["--model=model", "--reward=noise", "--set=eval.temperature=1"]
    flags += ["--set=optimizer.schedule=constant"]
    first = cli("train", "reverse-text", *flags, "--steps=3", "--out=run")
    assert first.code == 0, first.err
    assert "does not clip" in first.out + first.err
    resumed = cli("train", "--resume", "--out=run", "--steps=4")
    assert resumed.code == 0, resumed.err
    assert cli("train", "reverse-text", *flags, "--steps=4", "--out=unbroken").code == 0

    rows = without_times(read_lines(Path("run/metrics.jsonl")))
    unbroken = without_times(read_lines(Path("unbroken/metrics.jsonl")))
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4]
    assert all(row["grad_norm"] > 0 and row["staleness/kl"] < 1e-6 for row in rows[1:])
    assert rows[4] == pytest.approx(unbroken[4], abs=1e-5)
    # Equal weights after the fourth step show that the optimizer's state came back too.
    found, expected = (
        peft.load_peft_weights(download(server, Path(run, "checkpoints/step-000004"), Path(to)))
        for run, to in (("run", "found"), ("unbroken", "expected"))
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)

    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not any(path.suffix == ".safetensors" for path in files)
    assert not any(KEY.encode() in path.read_bytes() for path in files)
    assert KEY not in first.out + first.err + resumed.out + resumed.err

    short = {"sampling.max_tokens": 4, "eval.tasks": 4}
    remote = gh.evaluate("reverse-text", model="run", settings=short)
    adapter = json.loads(Path("found/adapter_config.json").read_text())
    adapter["base_model_name_or_path"] = server.model
    Path("found/adapter_config.json").write_text(json.dumps(adapter))
    greedy = short | {"device": "cpu"}
    local = gh.evaluate("reverse-text", model="found", settings=greedy)
    base = gh.evaluate("reverse-text", model=server.model, settings=greedy)
    remote_base = gh.evaluate("reverse-text", model=server.model, settings=small | greedy)
    ids = [[e.completion_ids for e in v.episodes] for v in (remote, local, remote_base, base)]
    assert ids[0] == ids[1] != ids[2] == ids[3]


def test_a_lagged_run_with_a_kl_penalty_resumes_as_if_unbroken(server, small):
    settings = small | {
        "sampling.lag": 1,
        "sampling.max_kl": 99,
        "kl.weight": 0.1,
        "algorithm.advantage": "tailrl",
        "eval.every": 0,
    }
    options = {"model": server.model, "settings": settings, "quiet": True}
    unbroken = gh.train(Letters, steps=3, **options).metrics
    gh.train(Letters, steps=2, out="run", **options)
    resumed = gh.train(Letters, steps=3, out="run", resume=True, quiet=True).metrics
    assert [row["staleness/lag"] for row in resumed] == [0, 1, 1]
    # Had the sampler's old weights replaced the trainer's, the two would agree.
    assert all(row["staleness/kl"] > 1e-4 and row["loss/kl"] > 1e-4 for row in resumed[1:])
    for found, expected in zip(without_times(resumed), without_times(unbroken), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)


def test_overlap_trains_on_per_turn_advantages(server, small):
    settings = small | {
        "sampling.overlap": True,
        "sampling.max_kl": 99,
        "algorithm.advantage": "turn-grpo",
        "eval.every": 0,
    }
    metrics = gh.train(Letters, model=server.model, settings=settings, quiet=True).metrics
    assert all(row["grad_norm"] > 0 for row in metrics)
    assert max(row["staleness/lag"] for row in metrics) == 1
    assert all(row["staleness/kl"] > 1e-4 for row in metrics if row["staleness/lag"])


def test_an_sft_run_learns_and_then_is_a_start_and_a_teacher(server, small):
    settings = small | {"eval.every": 0}
    Path("data.jsonl").write_text(
        json.dumps({"messages": [{"role": r, "content": "hello"} for r in ("user", "assistant")]})
    )
    options = {"data": "data.jsonl", "quiet": True}
    warm = gh.sft(Letters, model=server.model, steps=2, settings=settings, **options)
    first, second = (row["loss"] for row in warm.metrics)
    assert second < first

    # The run brings its backend, its server and its rank.
    further = gh.sft(Letters, model=warm.path, steps=1, settings={"eval.every": 0}, **options)
    assert further.metrics[0]["loss"] < second
    saved = tomllib.loads((further.path / "config.toml").read_text())
    assert (saved["backend"], saved["lora"]["rank"]) == ("tinker", RANK)

    def teacher_kl(teacher):
        taught = settings | {"teacher.model": str(teacher)}
        result = gh.train(Letters, model=server.model, steps=1, settings=taught, quiet=True)
        return result.metrics[0]["teacher/kl"]

    assert abs(teacher_kl(server.model)) < 1e-4 < 1e-2 < teacher_kl(warm.path)


def test_a_copy_of_the_base_model_is_a_teacher_under_the_servers_name(server, small):
    shutil.copytree(server.model, "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = small | {"tinker.model": server.model, "teacher.model": "copy", "eval.every": 0}
    result = gh.train(Letters, model="copy", steps=1, settings=settings, quiet=True)
    assert abs(result.metrics[0]["teacher/kl"]) < 1e-4


def test_what_this_server_cannot_do_is_refused_before_a_folder_is_made(server, small, llama):
    shutil.copytree(llama, "other")
    for model, settings, message in [
        ("other", {}, "has no model .*other.*Give one as --model"),
        (server.model, {"teacher.model": "other"}, "teacher.model.*no model .*other.*or a run"),
        (server.model, {"optimizer.clip": 0.5}, "does not clip"),
        (server.model, {"lora.rank": 64}, "lora.rank = 64"),
    ]:
        with pytest.raises((UsageError, RunError), match=message):
            gh.train(Letters, model=model, settings=small | settings, out="run", quiet=True)
        assert not Path("run").exists()


def test_a_server_that_stops_answering_gives_an_error_that_hides_the_key(connect, monkeypatch):
    import tinker

    backend, policies = connect()
    failed = Future()
    failed.set_exception(ValueError(f"bad key {KEY}"))
    monkeypatch.setattr(tinker.SamplingClient, "sample", lambda *arguments: failed)
    with pytest.raises(RunError, match=r"could not sample a reply: ValueError: bad key \[hidden\]"):
        sample(policies.sampler, [0])

    # The SDK polls a server that has gone for ever, so its future never ends.
    monkeypatch.setattr(tinker.SamplingClient, "sample", lambda *arguments: Future())
    monkeypatch.setattr(policies.sampler._service, "timeout", 0.01)
    with pytest.raises(RunError, match=r"did not sample a reply within .* tinker\.timeout"):
        sample(policies.sampler, [0])
    with pytest.raises(RunError, match="has stopped answering"):
        backend.weights(copy=True)
