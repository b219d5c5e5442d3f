"""Training and evaluation against a real vLLM server."""

import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import grpohub as gh
import letters
import own_servers
import tiny
import torchrun
from letters import Letters

pytestmark = pytest.mark.vllm

ALL_WEIGHTS = {"lora.rank": 0, "optimizer.lr": 0.005}
BOTH = pytest.mark.parametrize("weights", [{}, ALL_WEIGHTS], ids=["lora", "all-weights"])
OK = (200, "text/plain", b"")


def rise(result):
    rewards = [row["reward/mean"] for row in result.metrics if row["step"]]
    return statistics.mean(rewards[-3:]) - statistics.mean(rewards[:3])


def sampling(route, body):
    return route == "/v1/completions" and "seed" in body


@BOTH
def test_several_turns_learn_on_the_trainers_own_policy(weights, train, server, read_lines):
    settings = {**weights, "sampling.temperature": 0.8, "vllm.folder": "shared", "eval.every": 99}
    result = train(steps=10, settings=settings)
    assert max(row["staleness/kl"] for row in result.metrics[1:]) < 1e-6
    assert rise(result) > 0.15
    # A step whose rollouts all earn the maximum reward trains nothing, and so makes no new version.
    updates = 0
    for row in result.metrics[1:]:
        episodes = read_lines(result.path / f"episodes/step-{row['step']:06}.jsonl")
        assert {tuple(episode["versions"]) for episode in episodes} == {(updates, updates)}
        if row["tokens/trained"]:
            updates += 1
    local = gh.evaluate(Letters, model=result.path, settings={"device": "cpu"})
    assert local.episodes == result.after.episodes
    assert (server.adapters(), list(Path("shared").iterdir())) == ([], [])
    assert "max_context = 512" in (result.path / "config.toml").read_text()


def test_it_serves_an_export_and_an_adapter_for_evaluation(train, server):
    run = train(settings={"sampling.url": None, "optimizer.warmup": 0}).path
    for model in (server.model, run):
        local, remote = (
            gh.evaluate(Letters, model=model, settings={"device": "cpu", "sampling.url": url})
            for url in (None, server.url + "/v1/")
        )
        assert local.episodes == remote.episodes


def test_stop_strings_end_replies_as_on_the_local_sampler(server):
    free = gh.evaluate(Letters, model=server.model, settings={"device": "cpu"}).episodes
    stop = next(c for e in free for c in e.messages[1]["content"][1:] if c.isascii())
    local, remote = (
        gh.evaluate(
            Letters,
            model=server.model,
            settings={"device": "cpu", "sampling.url": url, "sampling.stop": [stop]},
        ).episodes
        for url in (None, server.url)
    )
    assert local == remote != free


def test_an_agent_trains_on_it_and_is_evaluated_through_its_chat_endpoint(train, server):
    class Agent(gh.AgentEnv):
        rewards = {"noise": 1.0}
        defaults = {"sampling.max_tokens": 4, "batch.prompts": 1}

        def tasks(self, split):
            return [gh.Task(split, split)]

        async def run(self, policy):
            ask = {"role": "user", "content": self.task.prompt}
            await policy.chat([ask, await policy.chat([ask], max_tokens=2), ask])
            await policy.chat([{"role": "user", "content": "Another branch."}])

    (metrics,) = train(Agent, steps=1).metrics
    assert metrics["staleness/kl"] < 1e-6 and metrics["metrics/branches"] == 2
    (episode,) = gh.evaluate(Agent, url=f"{server.url}/v1", model=server.model).episodes
    assert [len(branch) for branch in episode.conversations] == [4, 2]


def test_eval_runs_several_turns_through_its_chat_endpoint(server):
    remote = gh.evaluate(Letters, url=f"{server.url}/v1", model=server.model)
    assert [(e.stop, e.cut_off, len(e.messages)) for e in remote.episodes] == [
        ("max_turns", True, 4)
    ] * 4
    with pytest.raises(gh.RunError, match="does not exist"):
        gh.evaluate(Letters, url=f"{server.url}/v1", model="other")


def test_eval_gets_the_local_replies_though_the_served_model_has_a_repetition_penalty(server):
    def first_replies(settings, **place):
        settings = {"sampling.max_tokens": 24} | settings
        evaluation = gh.evaluate(Letters, model=server.model, settings=settings, **place)
        # The server holds back the bytes of a last character that is not complete.
        return [episode.messages[1]["content"].rstrip("\ufffd") for episode in evaluation.episodes]

    url = f"{server.url}/v1"
    local = first_replies({"device": "cpu"})
    assert first_replies({"eval.request": {"repetition_penalty": False}}, url=url) != local
    assert first_replies({}, url=url) == local


@BOTH
def test_with_a_fixed_lag_it_gets_the_old_weights_also_after_resuming(weights, train):
    settings = {**weights, "sampling.lag": 2, "sampling.max_kl": 9, "eval.every": 2}
    train(steps=2, out="run", settings=settings)
    result = train(steps=4, out="run", resume=True, settings=settings)
    assert [row["staleness/lag"] for row in result.metrics[1:]] == [0, 1, 2, 2]


@BOTH
def test_overlap_keeps_its_bound_and_few_adapters(weights, train, relay, server):
    loaded = []
    front = relay(
        lambda route, body: loaded.append(len(server.adapters())) if "load_" in route else None
    )
    settings = {"sampling.overlap": True, "sampling.lag": 2, "rollout.lockstep": False}
    settings |= {**weights, "sampling.url": front.url, "sampling.max_kl": 9}
    lags = [row["staleness/lag"] for row in train(steps=6, settings=settings).metrics]
    assert 0 < max(lags) <= 2 and max(loaded, default=0) <= 4


def test_a_weight_sync_works_while_the_server_is_busy_with_other_replies(train, server):
    body = {"model": server.model, "prompt": [[5], [6], [7]], "max_tokens": 400, "ignore_eos": True}
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            server.post("/v1/completions", **body)

    with ThreadPoolExecutor() as pool:
        busy = pool.submit(keep_busy)
        try:
            result = train(steps=2, settings={"vllm.retries": 0})
        finally:
            done.set()
    busy.result()
    assert max(row["staleness/kl"] for row in result.metrics) < 1e-6


def test_a_group_and_all_its_turns_stay_on_one_of_several_servers(train, relay):
    fronts = [relay(), relay()]
    train(steps=1, settings={"sampling.url": ",".join(front.url for front in fronts)})
    tokenizer = tiny.tokenizer()
    tasks = []
    for front in fronts:
        prompts = [body["prompt"] for route, body in front.calls if sampling(route, body)]
        assert len(prompts) == 2 * 8 * 2
        tasks.append({tokenizer.decode(ids).split("<|im_end|>")[0] for ids in prompts})
    assert [len(seen) for seen in tasks] == [2, 2] and not tasks[0] & tasks[1]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_server_on_a_cpu_gets_seeds_only_without_chunked_prefill(is_chunked, train, relay):
    def claim_chunked_prefill(route, body):
        if not (is_chunked and route.startswith("/server_info")):
            return None
        info = front.ask(route)
        info["vllm_config"]["scheduler_config"]["enable_chunked_prefill"] = True
        return 200, "application/json", json.dumps(info).encode()

    front = relay(claim_chunked_prefill)
    train(steps=1, settings={"sampling.url": front.url, "batch.prompts": 1})
    seeds = [body["seed"] for route, body in front.calls if sampling(route, body)]
    assert {seed is None for seed in seeds} == {is_chunked}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_layer_that_the_server_ignores_stops_the_run_at_the_start(precision, train, server):
    targets = ["embed_tokens", "k_proj", "lm_head"]
    with pytest.raises(gh.UsageError) as error:
        train(settings={"lora.targets": targets, "precision": precision, "vllm.folder": "shared"})
    assert "ignores LoRA weights on model.embed_tokens, lm_head, so" in str(error.value)
    assert "Set lora.targets = ['k_proj']" in str(error.value)
    assert (server.adapters(), list(Path("shared").iterdir())) == ([], [])
    assert not Path("runs").exists()


def test_an_evaluation_names_the_ignored_layer_of_a_trained_adapter(train, server):
    local = {"sampling.url": None, "lora.targets": ["k_proj", "lm_head"], "batch.prompts": 1}
    run = train(steps=1, settings=local).path
    with pytest.raises(gh.UsageError, match=r"weights on lm_head, so .* `grpohub export`"):
        gh.evaluate(Letters, model=run, settings={"device": "cpu", "sampling.url": server.url})


def test_replies_wait_for_a_connection_when_open_files_are_few(train, relay, monkeypatch):
    monkeypatch.setattr("grpohub.backends.vllm.sampler.max_connections", lambda: 2)
    connections = threading.Semaphore(2)

    def refuse_a_third(route, body):
        if not sampling(route, body):
            return None
        if not connections.acquire(blocking=False):
            return 400, "text/plain", b"too many connections"
        time.sleep(0.05)
        connections.release()
        return None

    settings = {"sampling.url": relay(refuse_a_third).url, "batch.prompts": 1, "lora.rank": 0}
    assert train(steps=1, settings=settings).metrics[-1]["step"] == 1


def test_a_weight_sync_that_hangs_ends_at_its_limit_with_the_step_saved(train, relay):
    def hang(route, body):
        if route == "/v1/load_lora_adapter" and body["lora_name"].endswith("-2"):
            time.sleep(12)
            return OK
        return None

    with pytest.raises(gh.RunError, match=r"version 2 of the weights within vllm\.timeout = 10"):
        train(out="run", settings={"sampling.url": relay(hang).url, "vllm.timeout": 10})
    assert Path("run/checkpoints/step-000002").is_dir()


@BOTH
def test_a_server_that_comes_back_without_its_weights_gets_them_again(weights, train, server):
    class Restarts(Letters):
        resets = 0

        def reset(self, **arguments):
            Restarts.resets += 1
            if Restarts.resets == 2 + 2 * 32:
                server.forget()
            return super().reset(**arguments)

    result = train(Restarts, settings={**weights, "optimizer.warmup": 0})
    assert max(row["staleness/kl"] for row in result.metrics) < 1e-6


def test_a_server_that_does_not_suit_is_refused_with_the_right_command(
    train, server, relay, tmp_path
):
    def refused(**arguments):
        with pytest.raises(gh.UsageError, match="--logprobs-mode processed_logprobs") as error:
            train(**arguments)
        assert not Path("runs").exists()
        return str(error.value)

    message = refused(settings={"lora.rank": 20, "rollout.max_context": 600})
    assert "--max-lora-rank is 16" in message and "--max-model-len is 512" in message
    assert f"vllm serve {server.model} " in message and "--max-lora-rank 32" in message
    assert "holds other weights" in refused(model=Path(server.model).with_name("base"))
    other = tiny.save_model("llama", tmp_path / "other")
    assert "another architecture" in refused(model=other, settings={"lora.rank": 0})

    def raw(route, body):
        if route.startswith("/server_info"):
            info = {"model_config": {"logprobs_mode": "raw_logprobs", "max_model_len": 9}}
            info = {"vllm_config": {**info, "lora_config": None}, "vllm_env": {}}
            return 200, "application/json", json.dumps(info).encode()
        return None

    message = refused(settings={"sampling.url": relay(raw).url})
    assert "is raw_logprobs" in message and "lacks --enable-lora" in message
    plain = relay(lambda route, body: (404, "text/plain", b"") if "info" in route else None)
    assert "lacks VLLM_SERVER_DEV_MODE=1" in refused(settings={"sampling.url": plain.url})
    address = f"http://me:hush@127.0.0.1:{torchrun.free_port()}"
    assert "hush" not in refused(settings={"sampling.url": address})


def test_two_ranks_train_through_it(server, read_lines):
    sets = [f"sampling.url={server.url}", "device=cpu", "eval.every=0"]
    flags = [f"--model={server.model}", "--steps=18", "--out=run", *(f"--set={s}" for s in sets)]
    torchrun.finish(torchrun.start("-m", "grpohub", "train", f"{letters.__file__}:Letters", *flags))
    rows = read_lines(Path("run/metrics.jsonl"))
    assert max(row["staleness/kl"] for row in rows) < 1e-6
    # Requests to the CPU build have no seed, so the reward of a single step is left to chance.
    rewards = [row["reward/mean"] for row in rows]
    assert statistics.mean(rewards[-5:]) > rewards[0] + 0.15


def test_sharded_ranks_send_it_lagged_weights(server, read_lines):
    common = {"sampling.url": server.url, "sampling.lag": 1, "learner.fsdp": True, "device": "cpu"}
    # At these learning rates, one step of lag gives a KL near the default limit.
    common["sampling.max_kl"] = 9
    runs = {"lora": common, "all-weights": common | ALL_WEIGHTS}
    Path("script.py").write_text(
        "import grpohub as gh, letters\n"
        f"for out, sets in {runs!r}.items():\n"
        f"    gh.train(letters.Letters, model={server.model!r}, steps=3, out=out, settings=sets)"
    )
    # Each sync is checked against the trainer's log-probs, and all weights against checksums too.
    torchrun.finish(torchrun.start("script.py"))
    for out in runs:
        rows = read_lines(Path(out, "metrics.jsonl"))[1:]
        assert [row["staleness/lag"] for row in rows] == [0, 1, 1]
        assert rows[0]["staleness/kl"] < 1e-6 < rows[2]["staleness/kl"]


def test_the_qwen_recipes_run_with_a_tiny_model_put_in(server, read_lines):
    def recipe(name):
        return Path(__file__).parents[2] / f"docs/recipes/reverse-text-qwen-{name}.toml"

    small = {"device": "cpu", "steps": 2, "batch.prompts": 2, "eval.tasks": 2}
    small |= {"sampling.max_tokens": 8, "batch.drop": False}
    gh.sft(config=recipe("sft"), model=server.model, out="runs/qwen-warm", settings=small)
    for name, where in {"one-gpu": {}, "two-gpus": {"sampling.url": server.url}}.items():
        gh.train(config=recipe(name), out=name, settings=small | where, quiet=True)
    small |= {"sampling.url": server.url, "vllm.folder": "shared"}
    flags = [f"--config={recipe('two-machines')}", *(f"--set={k}={v}" for k, v in small.items())]
    torchrun.finish(torchrun.start("-m", "grpohub", "train", "--out=two-machines", *flags))
    for name in ("one-gpu", "two-gpus", "two-machines"):
        last = read_lines(Path(name, "metrics.jsonl"))[-1]
        assert last["tokens/trained"] > 0 and last["staleness/kl"] < 1e-4
        assert last["staleness/lag"] <= (name != "one-gpu")


def test_a_server_killed_mid_step_is_retried_and_leaves_a_run_to_resume(train, server, caplog):
    class Kills(Letters):
        steps = 0

        def step(self, action):
            Kills.steps += 1
            if Kills.steps == 2 * 64 + 5:
                server.kill()
            return super().step(action)

    with pytest.raises(gh.RunError, match="did not sample in 3 tries"):
        train(Kills, out="run", settings={"vllm.retries": 2})
    assert caplog.text.count("Trying again") == 1 and "stopped at step 2" in caplog.text
    resumed = train(Kills, out="run", resume=True, settings={"sampling.backend": "local"})
    assert [row["step"] for row in resumed.metrics] == [1, 2, 3]


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_reverse_text_learns_on_a_server_that_the_run_starts_and_stops(real, own_server, served):
    before = set(psutil.pids())
    settings = {**own_server, "device": "cpu", "eval.tasks": 16, "eval.every": 99, "lora.rank": 8}
    settings |= {"rollout.max_context": 256, "optimizer.warmup": 1}
    # A random model can learn only which letters are common, which is worth about 0.07.
    tiny_one = {"optimizer.lr": 0.02, "steps": 30, "model": served.model}
    settings |= {"optimizer.lr": 8e-4, "steps": 12, "batch.prompts": 2} if real else tiny_one
    keys = []

    def knock(metrics):
        if metrics["step"] == 1:
            keys.extend(map(own_servers.check_guarded, own_servers.under(psutil.Process())))

    result = gh.train("reverse-text", settings=settings, callbacks=[knock])
    (key,) = keys
    files = (path for path in result.path.rglob("*") if path.is_file())
    assert not [path for path in files if key.encode() in path.read_bytes()]
    assert rise(result) > (0.05 if real else 0.025)
    assert max(row["staleness/kl"] for row in result.metrics[1:]) < 1e-4
    new = (p.info for p in psutil.process_iter(["pid", "cmdline"]) if p.pid not in before)
    assert not [info for info in new if "vllm" in " ".join(info["cmdline"] or ()).lower()]
