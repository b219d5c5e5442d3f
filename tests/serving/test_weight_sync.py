"""The weight-sync check against real vLLM servers in bfloat16."""

import itertools
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch

import grpohub as gh
import tiny
from grpohub.backends.local.build import frozen_logprobs
from grpohub.backends.vllm.build import start_vllm_sampler
from grpohub.config.schema import Settings

pytestmark = pytest.mark.vllm

OK = (200, "text/plain", b"")
RELOAD = "/collective_rpc"
LOAD_ADAPTER = "/v1/load_lora_adapter"
UPDATE_SIZES = [1e-3, 1e-4, 0, 1e-5, 1e-6, 1e-9]
"""In bfloat16 the first changes most weights, and the last rounds away."""
AS_ON_A_GPU = "--worker-extension-cls as_on_a_gpu.Extension"
WITH_LORA = ("llama", "--enable-lora --max-loras 3", {})
EXPERTS = {"moe_intermediate_size": 64, "num_key_value_heads": 2}


@pytest.fixture
def server(serve, request):
    model, flags, shape = getattr(request, "param", WITH_LORA)
    return serve(model, flags, **shape)


def load_policy(server, rank=0):
    return tiny.load_policy(server.model, Path, rank=rank, precision="bfloat16")


def connect(policy, url):
    settings = Settings.model_validate({"sampling": {"url": url}, "vllm": {"retries": 0}})
    return closing(start_vllm_sampler(policy, [settings], frozen_logprobs(policy)))


def update(policy, size):
    tiny.nudge(policy, size)
    policy.version += 1


def sync_healthily(policy, sampler, syncs):
    for size in itertools.islice(itertools.cycle(UPDATE_SIZES), syncs):
        update(policy, size)
        sampler.sync_weights(policy.weights())


@pytest.mark.parametrize("fault", ["dropped", "earlier-folder"])
def test_a_missed_adapter_stops_the_run_at_that_step(fault, train, relay):
    def miss_version_2(route, body):
        if route != LOAD_ADAPTER or not body["lora_name"].endswith("-2"):
            return None
        if fault == "dropped":
            return OK
        body["lora_path"] = str(Path(body["lora_path"]).with_name("1"))
        return None

    settings = {"precision": "bfloat16", "optimizer.lr": 1e-6, "batch.prompts": 1}
    cause = "does not list it" if fault == "dropped" else "has read the adapter from"
    with pytest.raises(gh.RunError, match=f"lacks version 2 of the weights: it .*{cause}"):
        train(out="run", steps=5, settings=settings | {"sampling.url": relay(miss_version_2).url})
    assert Path("run/checkpoints/step-000002").is_dir()


@pytest.mark.parametrize(
    ("rank", "server"),
    [(4, WITH_LORA), (0, ("llama", AS_ON_A_GPU, {}))],
    ids=["lora", "all-weights"],
    indirect=["server"],
)
def test_300_healthy_syncs_pass(rank, server):
    policy = load_policy(server, rank)
    with connect(policy, server.url) as sampler:
        sync_healthily(policy, sampler, 300)
        assert sampler.version == 300


def test_a_missed_reload_stops_the_run_at_that_step(train, relay):
    def miss_version_2(route, body):
        return OK if route == RELOAD and body["kwargs"]["weights_path"].endswith("/2") else None

    settings = {"precision": "bfloat16", "optimizer.lr": 1e-6, "batch.prompts": 1, "lora.rank": 0}
    with pytest.raises(gh.RunError, match=r"lacks version 2 of the weights: .*embed_tokens"):
        train(out="run", steps=5, settings=settings | {"sampling.url": relay(miss_version_2).url})
    assert Path("run/checkpoints/step-000002").is_dir()


def test_a_missed_reload_is_caught_when_one_weight_has_changed_by_its_last_bit(server, relay):
    policy = load_policy(server)
    front = relay(lambda route, body: OK if route == RELOAD and policy.version else None)
    with connect(policy, front.url) as sampler:
        embeddings = policy.model.get_input_embeddings().weight.data
        embeddings[7, 3] = (embeddings[7, 3].bfloat16().view(torch.int16) + 1).view(torch.bfloat16)
        policy.version += 1
        with pytest.raises(gh.RunError, match=r"lacks version 1 of the weights: .*embed_tokens"):
            sampler.sync_weights(policy.weights())


def test_a_reload_of_an_older_version_is_caught(server, relay):
    def load_version_0_for_2(route, body):
        if route == RELOAD and policy.version == 0:
            shutil.copytree(body["kwargs"]["weights_path"], "old")
        if route == RELOAD and policy.version == 2:
            body["kwargs"]["weights_path"] = str(Path("old").absolute())

    policy = load_policy(server)
    with connect(policy, relay(load_version_0_for_2).url) as sampler:
        sync_healthily(policy, sampler, 1)
        with pytest.raises(gh.RunError, match="lacks version 2 of the weights: its checksums"):
            sync_healthily(policy, sampler, 1)


def test_a_missed_first_reload_is_caught_as_when_a_run_resumes(server, relay):
    policy = load_policy(server)
    with connect(policy, server.url):
        update(policy, 1e-5)
    front = relay(lambda route, body: OK if route == RELOAD else None)
    with pytest.raises(gh.UsageError, match="lacks version 1 of the weights: its checksums"):
        connect(policy, front.url)


def test_a_server_that_a_killed_run_left_paused_serves_the_next(server):
    server.post("/pause?mode=wait")
    policy = load_policy(server, rank=4)
    with connect(policy, server.url) as sampler:
        sync_healthily(policy, sampler, 1)
        assert sampler.version == 1


def test_a_failed_reload_does_not_leave_the_server_paused(server, relay):
    front = relay(lambda route, body: (500, "text/plain", b"") if route == RELOAD else None)
    with pytest.raises(gh.UsageError, match="/collective_rpc answered 500"):
        connect(load_policy(server), front.url)
    assert any(route.startswith("/pause") for route, _ in front.calls)
    server.post("/v1/completions", model=server.model, prompt=[5], max_tokens=1)


@pytest.mark.parametrize(
    "server",
    [
        ("llama", f"{AS_ON_A_GPU} --data-parallel-size 2 --api-server-count 1", {}),
        ("moe", f"{AS_ON_A_GPU} --tensor-parallel-size 2", EXPERTS),
    ],
    ids=["data-parallel", "tensor-parallel-moe"],
    indirect=True,
)
def test_healthy_syncs_pass_and_a_missed_update_of_any_one_matrix_is_caught(server, relay):
    policy = load_policy(server)
    dropped = []
    front = relay(lambda route, body: OK if route in dropped else None)
    with connect(policy, front.url) as sampler:
        sync_healthily(policy, sampler, 12)
        for matrix in (p.data for p in policy.trainable.values() if p.ndim >= 2):
            matrix *= 1.01
            dropped.append(RELOAD)
            with pytest.raises(gh.RunError, match="its checksums"):
                sampler.sync_weights(policy.weights())
            dropped.clear()
            sampler.sync_weights(policy.weights())
