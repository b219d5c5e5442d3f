"""What `backend = "tinker"` refuses or computes before it needs a server or the SDK."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import grpohub as gh
import tiny
from grpohub.algorithm import losses
from grpohub.algorithm.objective import Objective
from grpohub.backends.protocol import LossConfig
from grpohub.backends.tinker.loss import weigh_tokens
from grpohub.errors import UsageError
from grpohub.types.model_input import ModelInput
from grpohub.types.tokens import Branch, Sample
from letters import Letters

ENTROPY_LOSS = """
import grpohub as gh

@gh.loss
def forking(batch):
    return -batch.logprobs * batch.advantages * (batch.entropy > 1), {}
"""


@pytest.fixture(autouse=True)
def no_sdk(monkeypatch):
    """Without the SDK, no test here can reach a server, whatever it fails to refuse."""
    monkeypatch.setitem(sys.modules, "tinker", None)
    monkeypatch.setenv("TINKER_API_KEY", "tml-dummy")
    monkeypatch.setenv("TINKER_BASE_URL", "http://127.0.0.1:2")


@pytest.fixture
def train(llama):
    def run(settings=(), model=llama):
        settings = {"backend": "tinker", **dict(settings)}
        gh.train(Letters, model=model, settings=settings, out="out", quiet=True)

    return run


@pytest.fixture
def tinker_run(llama):
    """A run folder whose weights are on a server."""
    run = Path("run").resolve()
    checkpoint = run / "checkpoints/step-000001"
    checkpoint.mkdir(parents=True)
    (run / "run.json").write_text(json.dumps({"format": 1, "command": "train"}))
    (run / "config.toml").write_text('environment = "reverse-text"\nbackend = "tinker"\n')
    (checkpoint / "state.json").write_text(json.dumps({"step": 1, "base": llama}))
    paths = {"state": "tinker://a/state", "sampler_weights": "tinker://a/sampler"}
    record = {"url": None, "model": llama, "rank": 4, **paths}
    (checkpoint / "tinker.json").write_text(json.dumps(record))
    return run


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lora.rank", 0),
        ("lora.alpha", 8),
        ("lora.targets", ["q_proj"]),
        ("optimizer.name", "muon"),
        ("optimizer.clip_by", "parameter"),
        ("quantization", "nf4"),
        ("precision", "float32"),
        ("sampling.backend", "vllm"),
        ("sampling.temperature", 0.7),
        ("algorithm.entropy_bonus", 0.01),
    ],
)
def test_a_setting_that_the_service_cannot_do_is_refused_by_name(key, value, train):
    with pytest.raises(UsageError, match=key):
        train({key: value})
    assert not Path("out").exists()


def test_a_loss_that_reads_the_entropy_is_refused(train):
    Path("loss.py").write_text(ENTROPY_LOSS)
    with pytest.raises(UsageError, match=r"uses batch\.entropy"):
        train({"algorithm.loss": "loss.py:forking"})


def test_weights_on_this_machine_are_refused(train, llama):
    with pytest.raises(UsageError, match="cannot build the model plugin"):
        train(model=f"{tiny.__file__}:recurrent")
    Path("adapter").mkdir()
    config = {"base_model_name_or_path": llama, "r": 4}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="cannot be uploaded"):
        train(model="adapter")


@pytest.mark.parametrize("loss", ["ppo", "gspo", "cispo"])
def test_every_bundled_loss_gets_as_far_as_asking_for_the_extra(loss, train):
    with pytest.raises(UsageError, match="extra `tinker`"):
        train({"algorithm.loss": loss, "kl.weight": 0.1, "algorithm.correction": "tis"})


@pytest.mark.parametrize("key", ["", "tml-hush\n"])
def test_a_missing_or_broken_key_is_named_and_not_shown(key, train, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", key)
    with pytest.raises(UsageError, match="TINKER_API_KEY") as caught:
        train()
    assert "hush" not in str(caught.value)


def test_a_url_with_a_password_is_refused_and_not_shown(train):
    with pytest.raises(UsageError, match=r"tinker\.url.*no password") as caught:
        train({"tinker.url": "http://me:hush@127.0.0.1:1"})
    assert "hush" not in str(caught.value)


def test_a_password_in_the_environments_url_is_refused_and_not_shown(train, monkeypatch):
    monkeypatch.setenv("TINKER_BASE_URL", "http://me:hush@127.0.0.1:1")
    with pytest.raises(UsageError, match=r"TINKER_BASE_URL.*no password") as caught:
        train()
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("variable", ["TINKER_CREDENTIAL_CMD", "CLOUDFLARE_ACCESS_CLIENT_SECRET"])
def test_credentials_that_the_sdk_reads_itself_do_not_follow_a_folders_url(
    variable, tinker_run, monkeypatch
):
    file = tinker_run / "checkpoints/step-000001/tinker.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"url": "http://127.0.0.1:1"}))
    monkeypatch.setenv(variable, "true")
    with pytest.raises(UsageError, match=f"{variable} is set.*tinker.url=http://127.0.0.1:1"):
        gh.evaluate(Letters, model=tinker_run)
    with pytest.raises(UsageError, match="extra `tinker`"):
        gh.evaluate(Letters, model=tinker_run, settings={"tinker.url": "http://127.0.0.1:1"})


def test_what_needs_local_weights_says_where_they_are(tinker_run, cli, llama):
    local = ["train", "reverse-text", "--set=device=cpu"]
    for command in [
        ["export", tinker_run, "--out=exported"],
        ["eval", "reverse-text", f"--model={tinker_run}", "--set=backend=local"],
        [*local, f"--model={tinker_run}", "--set=backend=local"],
        [*local, f"--model={llama}", f"--set=teacher.model={tinker_run}"],
    ]:
        result = cli(*command)
        assert result.code == 2
        assert "tinker://a/sampler" in result.err
    for flags in ([f"--model={tinker_run}"], [f"--model={llama}", "--set=backend=tinker"]):
        result = cli("plan", "reverse-text", *flags)
        assert result.code == 2
        assert "there are none" in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("average", "divisors"), [("token", (4, 4)), ("sequence", (2, 6)), ("constant", (20, 20))]
)
def test_a_token_weighs_its_ratio_times_its_advantage_over_the_divisor(average, divisors):
    one = Sample([Branch(ModelInput([5, 6, 7]), [2], [-1.0])], 2.0, max_sampled_tokens=10)
    branches = [
        Branch(ModelInput([5, 8, 9, 4]), [1, 3], [-1.0, -1.0]),
        Branch(ModelInput([5, 3]), [1], [-1.0]),
    ]
    two = Sample(branches, -1.0, max_sampled_tokens=10, token_advantages=[0.0, 0.5, 2.0])
    # The last token's ratio is over the clip, with a positive advantage.
    logprobs = [np.array(row, np.float32) for row in ([-9, -0.9], [-1, -9, -1], [-0.5])]
    loss = LossConfig(Objective(losses.ppo), average=average)
    sequences, _ = weigh_tokens([[one], [two]], logprobs, loss)
    first, second = divisors
    expected = [[0, 2 * np.exp(0.1) / first], [-1 / second, 0, -0.5 / second], [0]]
    for sequence, weights in zip(sequences, expected, strict=True):
        assert sequence.weights.tolist() == pytest.approx(weights)
