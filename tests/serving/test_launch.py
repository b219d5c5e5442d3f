"""The vLLM tests that need no running server."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from starlette.responses import PlainTextResponse

import grpohub as gh
import torchrun
import vision
from grpohub.backends.vllm.build import server_requirements
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.backends.vllm.gpus import check_devices, parallel_flags
from grpohub.backends.vllm.middleware.grpohub_auth import RequireKey
from grpohub.backends.vllm.process import LaunchConfig
from grpohub.backends.vllm.server_log import first_error
from grpohub.backends.vllm.settings import check_settings, find_program
from grpohub.config.schema import Settings, Vllm
from grpohub.model.device import Placement
from grpohub.types.model_source import Source
from letters import Letters

REQUIREMENTS = ServerRequirements(
    "org/model", "bfloat16", lora_rank=20, adapters=3, context=99, max_model_len=99, max_num_seqs=7
)
GB = 2**30
CRASH_LOG = """\
(APIServer pid=7) WARNING 12-27 10:20:01 [interface.py:9] ImportError: an optional kernel is absent
(EngineCore pid=8) ERROR 12-27 10:20:32 [core.py:1] EngineCore failed to start.
(EngineCore pid=8) ERROR 12-27 10:20:32 [core.py:1] Traceback (most recent call last):
(EngineCore pid=8) ERROR 12-27 10:20:32 [core.py:1]     raise ValueError(
(EngineCore pid=8) ERROR 12-27 10:20:32 [core.py:1] ValueError: No available memory for the cache.
"""
CRASH_LOG += "(APIServer pid=7)   File 'client.py', line 1, in start\n" * 40
CRASH_LOG += "(APIServer pid=7) RuntimeError: Engine core initialization failed.\n"


def program(body):
    Path("fake").write_text(f"#!/bin/sh\n{body}\n")
    Path("fake").chmod(0o755)
    return str(Path("fake").absolute())


@pytest.fixture
def three_gpus(monkeypatch):
    card = SimpleNamespace(total_memory=140 * GB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)


@pytest.mark.parametrize(("weights_gb", "share"), [(8, "0.3"), (56, "0.5"), (500, "0.9")])
def test_its_share_of_the_trainers_gpu_grows_to_hold_the_model(weights_gb, share, three_gpus):
    launch = LaunchConfig(sys.executable, [], [], torch.device("cuda"), weights_gb * GB)
    assert launch.command(REQUIREMENTS, 8)[-2:] == ["--gpu-memory-utilization", share]


@pytest.mark.parametrize(("arguments", "share"), [([], "0.3"), (["-dp", "2"], "0.5")])
def test_each_data_parallel_replica_gets_room_for_the_whole_model(arguments, share, three_gpus):
    launch = LaunchConfig(sys.executable, arguments, [0, 1], torch.device("cuda"), 56 * GB)
    command = launch.command(REQUIREMENTS, 8)
    assert command[command.index("--gpu-memory-utilization") + 1] == share


def test_it_shares_the_trainers_gpu_or_takes_its_own_and_the_users_flags_come_last(
    three_gpus, monkeypatch
):
    for name, value in {
        "CUDA_VISIBLE_DEVICES": "4,6,7",
        "TORCHELASTIC_RUN_ID": "",
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }.items():
        monkeypatch.setenv(name, value)
    shared = LaunchConfig(sys.executable, ["--seed", "3"], [], torch.device("cuda:1"), GB)
    assert " ".join(shared.command(REQUIREMENTS, 8)[1:]) == (
        "serve org/model --dtype bfloat16 --logprobs-mode processed_logprobs "
        "--generation-config vllm --max-model-len 99 --max-num-seqs 7 "
        "--structured-outputs-config.backend guidance --enable-lora "
        "--max-lora-rank 32 --max-loras 3 "
        "--host 127.0.0.1 --port 8 --middleware grpohub_auth.RequireKey "
        "--gpu-memory-utilization 0.3 --seed 3"
    )
    dedicated = LaunchConfig(sys.executable, [], [1, 2], torch.device("cuda"), GB)
    assert dedicated.command(REQUIREMENTS, 8)[-2:] == ["--tensor-parallel-size", "2"]
    assert [x.variables(REQUIREMENTS)["CUDA_VISIBLE_DEVICES"] for x in (shared, dedicated)] == [
        "6",
        "6,7",
    ]
    assert "RANK" not in dedicated.variables(REQUIREMENTS)


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ("--data-parallel-size 2", "--tensor-parallel-size 2 --api-server-count 1"),
        ("-dp=4", "--tensor-parallel-size 1 --api-server-count 1"),
        ("--tensor_parallel_size 1", "--data-parallel-size 4 --api-server-count 1"),
        ("-pp 2", "--tensor-parallel-size 2"),
        ("-tp 2 -dp 2", "--api-server-count 1"),
    ],
)
def test_the_gpus_that_the_users_flags_leave_are_put_to_use(arguments, flags):
    assert parallel_flags([1, 2, 3, 4], arguments.split()) == flags.split()


@pytest.mark.parametrize(
    ("gpus", "arguments", "message"),
    [
        ([3], "", "names GPU 3, but there are 3"),
        ([1, 1], "", "names a GPU twice"),
        ([0, 1, 2], "-dp 2", "--data-parallel-size 2, which does not fit the 3 GPUs"),
        ([0, 1], "-tp 1 -dp 1", "does not fit the 2 GPUs"),
        ([0], "-tp", "takes a positive integer"),
        ([0, 2], "", "names GPU 0, but a rank trains on it"),
    ],
)
def test_gpus_that_cannot_work_are_refused(gpus, arguments, message):
    with pytest.raises(gh.UsageError, match=message):
        check_devices(gpus, arguments.split(), present=3, ranks=1)


def requirements_of(*envs, device="cpu", lora_rank=16, positions=131_072, revision=None):
    model = SimpleNamespace(
        source=Source("org/model", revision=revision),
        placement=Placement(torch.device(device), torch.float32),
        lora_rank=lora_rank,
        context_length=positions,
        image_processor=None,
    )
    return server_requirements(model, [Settings.model_validate(env) for env in envs])


@pytest.mark.parametrize(("overlap", "rank"), [(True, 0), (True, 16), (False, 0)])
def test_a_server_reports_each_tokens_weights_if_all_are_synced_in_flight(overlap, rank):
    arguments = requirements_of({"sampling": {"overlap": overlap}}, lora_rank=rank).arguments
    assert ("--enable-scale-out" in arguments) == (overlap and not rank)


def test_a_new_server_is_sized_for_the_run_and_not_for_the_models_whole_context():
    four_turns = {"rollout": {"max_turns": 4}, "sampling": {"max_tokens": 1000}}
    assert requirements_of(four_turns).max_model_len == 8192 + 4000
    assert requirements_of(four_turns, positions=2048).max_model_len == 2048
    assert requirements_of({"rollout": {"max_turns": 999}}).max_model_len == 32_768
    assert requirements_of({"rollout": {"max_context": 300}}).max_model_len == 300
    assert requirements_of({}, {"rollout": {"max_context": 50_000}}).max_model_len == 50_000
    batch = {"batch": {"prompts": 5, "group_size": 8}, "eval": {"tasks": 4}}
    assert requirements_of(batch).max_num_seqs == 40
    assert requirements_of(batch | {"sampling": {"overlap": True, "lag": 2}}).max_num_seqs == 120
    assert requirements_of(batch | {"rollout": {"concurrency": 6}}).max_num_seqs == 6


def test_a_server_loads_the_commit_that_the_trainer_has():
    assert "--revision 12fd25f " in requirements_of({}, revision="12fd25f").command
    assert "--revision" not in requirements_of({}).command


def test_a_server_on_a_gpu_gets_16_bits_for_lora():
    assert requirements_of({}, device="cuda").dtype in ("bfloat16", "float16")
    assert requirements_of({"vllm": {"devices": [1]}}).dtype in ("bfloat16", "float16")
    assert requirements_of({}, device="cuda", lora_rank=0).dtype == "float32"
    assert requirements_of({}).dtype == "float32"


@pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run there")
def test_the_program_is_found_beside_the_interpreter(monkeypatch):
    path = program("")
    monkeypatch.setattr(sys, "executable", str(Path("python").absolute()))
    assert find_program(Vllm(command="fake")) == path


def test_the_first_error_is_that_of_a_subprocess_and_not_its_exit_status():
    cause = "ModuleNotFoundError: No module named 'torchvision'"
    wrappers = "subprocess.CalledProcessError: exit 1\nRuntimeError: Error raised in subprocess:"
    assert first_error(f"{wrappers}\n{cause}\n") == cause


def test_the_first_error_may_be_one_of_argparse_or_pydantic():
    usage = "vllm serve: error: unrecognized arguments: --x"
    assert first_error(f"usage: vllm serve [-h]\n{usage}\n") == usage
    lines = ["pydantic_core.ValidationError: 1 validation error for ModelConfig", "  Too long."]
    log = "".join(f"\x1b[0;36m(APIServer pid=7)\x1b[0;0m {line}\n" for line in lines)
    assert first_error(log) == "\n".join(lines)


@pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run there")
def test_a_server_that_cannot_start_shows_its_log_or_is_stopped_at_the_limit(llama):
    def start(body, **more):
        settings = {"sampling.backend": "vllm", "vllm.command": program(body), "device": "cpu"}
        gh.train(Letters, model=llama, settings=settings | more, quiet=True)

    with pytest.raises(gh.UsageError, match=r"(?s)did not start.*no such flag"):
        start("echo no such flag; exit 2")
    Path("log").write_text(CRASH_LOG)
    with pytest.raises(gh.UsageError, match=r"log:\nValueError: No available.*\nLower rollout"):
        start("cat log; exit 1")
    with pytest.raises(gh.UsageError, match="Remove --data-parallel-size"):
        start("echo ValueError: Data-parallel LoRA requires VLLM_ALLOW_RUNTIME_LORA_UPDATING=0.")
    with pytest.raises(gh.UsageError, match=r"not up within vllm\.timeout = 2.*\nCompiling"):
        start("echo $$ >pid; echo Compiling; exec sleep 99", **{"vllm.timeout": 2})
    assert not psutil.pid_exists(int(Path("pid").read_text()))


@pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run there")
def test_a_server_that_answers_without_its_key_is_refused(llama):
    Path("health").touch()
    serve = f"exec {sys.executable} -m http.server --bind 127.0.0.1 $2"
    command = program(f'while [ "$1" != --port ]; do shift; done; {serve}')
    settings = {"sampling.backend": "vllm", "vllm.command": command, "device": "cpu"}
    with pytest.raises(gh.UsageError, match="answers without its key"):
        gh.train(Letters, model=llama, settings=settings, quiet=True)


@pytest.mark.parametrize(
    ("key", "header", "status"),
    [("k", "Bearer k", 200), ("k", "Bearer x", 401), ("k", "", 401), ("", "Bearer ", 401)],
)
def test_the_middleware_passes_only_requests_with_the_key(key, header, status, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", key)
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "headers": [(b"authorization", header.encode())]}
    asyncio.run(RequireKey(PlainTextResponse("hello"))(scope, None, send))
    assert (sent[0]["status"], sent[1]["body"] == b"hello") == (status, status == 200)


@pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run there")
def test_a_hybrid_models_server_starts_again_once_with_the_sequences_that_fit(llama):
    error = "ValueError: max_num_seqs (32) exceeds available Mamba cache blocks (21). Each decode"
    command = program(f"echo $@ >>starts; echo '{error}'; exit 1")
    settings = {"sampling.backend": "vllm", "vllm.command": command, "device": "cpu"}
    with pytest.raises(gh.UsageError, match=r"(?s)did not start.*Mamba cache blocks"):
        gh.train(Letters, model=llama, settings=settings, quiet=True)
    assert re.findall(r"--max-num-seqs (\d+)", Path("starts").read_text()) == ["32", "21"]


@pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run there")
@pytest.mark.parametrize(("fitting", "lengths"), [(9000, [24_584, 9000]), (8000, [24_584])])
def test_a_server_gets_room_for_pictures_as_far_as_its_cache_allows(fitting, lengths):
    model = vision.save_model("smolvlm", Path("model"), max_position_embeddings=2**17)
    error = f"ValueError: To serve one request, the estimated maximum model length is {fitting}."
    command = program(f"echo $@ >>starts; echo '{error}'; exit 1")
    settings = {"sampling.backend": "vllm", "vllm.command": command, "device": "cpu"}
    with pytest.raises(gh.UsageError, match="did not start"):
        gh.train(Letters, model=model, settings=settings | {"vision.max_pixels": 256}, quiet=True)
    starts = Path("starts").read_text()
    assert re.findall(r"--max-model-len (\d+)", starts) == list(map(str, lengths))
    assert '--enable-scale-out --mm-processor-kwargs {"size": {"longest_edge": 16}}' in starts


@pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run there")
def test_a_server_and_its_workers_end_when_the_trainer_is_killed():
    from grpohub.backends.vllm import guard

    command = [sys.executable, guard.__file__, program("sleep 99 & echo $$ $! >pids; wait")]
    code = f"import subprocess as s; s.Popen({command!r}, stdin=s.PIPE).wait()"
    trainer = subprocess.Popen([sys.executable, "-c", code])
    while not (Path("pids").exists() and Path("pids").read_text()):
        time.sleep(0.05)
    processes = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]
    trainer.kill()
    trainer.wait()
    alive = psutil.wait_procs(processes, 10)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize(
    ("ranks", "devices", "message"),
    [(4, [2], "vllm.folder, which is not set"), (2, [1, 2], "names GPU 1, but a rank trains")],
)
def test_mistakes_under_torchrun_show_before_a_model_loads(
    ranks, devices, message, three_gpus, monkeypatch
):
    place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": 2}
    for name, value in (place | {"TORCHELASTIC_RUN_ID": ""}).items():
        monkeypatch.setenv(name, str(value))
    vllm = {"command": sys.executable, "devices": devices}
    settings = Settings(device="cuda", sampling={"backend": "vllm"}, vllm=vllm)
    with pytest.raises(gh.UsageError, match=message):
        check_settings(settings, Source("org/model"))


TWO_RUNS = """
import os, sys
import grpohub as gh
from letters import Letters

os.chdir(f"machine{os.environ['RANK']}")
for folder in (os.path.abspath("../shared"), "/proc/self/cwd/unshared"):
    settings = {"sampling.backend": "vllm", "vllm.command": "./vllm", "vllm.folder": folder}
    try:
        gh.train(Letters, model=sys.argv[1], settings=settings | {"device": "cpu"}, quiet=True)
    except (gh.UsageError, gh.RunError) as error:
        print("error:", error)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_rank_0_hears_why_another_machines_server_cannot_start(llama):
    note = "echo $$ >>pids; cat /proc/$$/environ >variables; cat /proc/$$/status >status"
    for machine, body in enumerate(["exec sleep 99", "echo ValueError: No such card.; exit 1"]):
        Path(f"machine{machine}").mkdir()
        Path(program(f"{note}; {body}")).rename(f"machine{machine}/vllm")
    Path("runs.py").write_text(TWO_RUNS)
    layout = {"ranks": 1, "machines": 2, "port": torchrun.free_port()}
    machines = [torchrun.start("runs.py", llama, machine=n, **layout) for n in range(2)]
    output, _ = map(torchrun.finish, machines)
    assert re.search(
        rf"did not start.* is on {socket.gethostname()}.*\nValueError: No such", output
    )
    assert re.search("on rank 1, .* does not see what rank 0 writes in /proc/self/cwd", output)
    assert not any(map(psutil.pid_exists, map(int, Path("machine0/pids").read_text().split())))
    inherited = re.findall(r"(?:^|\0)(\w+)=", Path("machine1/variables").read_text())
    ours = re.compile(r"VLLM_|(GLOO|NCCL)_SOCKET_IFNAME|PYTHONPATH|LC_CTYPE")
    assert not [name for name in inherited if name not in os.environ and not ours.match(name)]
    ignored = int(re.search(r"SigIgn:\s*(\w+)", Path("machine1/status").read_text())[1], 16)
    assert not ignored & 1 << signal.SIGTERM - 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("sampling.url=localhost:8000", "must look like http://127.0.0.1:8000"),
        ("vllm.args=--api-key=hush", "gives its server a key"),
        ("vllm.args=--port 9", "--port is grpohub's to choose"),
        ("vllm.command=absent", "there is no program 'absent'"),
        ("vllm.devices=[99]", "names GPU 99"),
    ],
)
def test_mistakes_show_before_a_model_loads(flag, message, cli):
    sets = ["sampling.backend=vllm", f"vllm.command={sys.executable}", flag]
    done = cli("train", "reverse-text", "--model=a/b", *(f"--set={entry}" for entry in sets))
    assert (done.code, message in done.err, "hush" in done.err) == (2, True, False), done.err
