"""A real server, and a relay in front of it that records calls and injects faults."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import grpohub as gh
import tiny
import torchrun
from grpohub.tools.export import export
from letters import Letters
from own_servers import ON_A_CPU, PROGRAM

# vLLM's CPU attention takes no smaller heads.
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
LORA = "--enable-lora --max-loras 3"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(url, body=None):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with DIRECT.open(request, timeout=120) as reply:
            return reply.status, reply.headers.get_content_type(), reply.read()
    except urllib.error.HTTPError as error:
        return error.code, "text/plain", error.read()


class Served:
    def __init__(self, model, flags):
        self.model = str(model)
        self.flags = flags
        self.process = None
        policy = tiny.load_policy(model, Path, rank=0)
        policy.save_weights(Path(model).with_name("first"), policy.weights(), untied=True)

    def start(self):
        port = torchrun.free_port()
        log = Path(self.model).with_name("server.log")
        self.url = f"http://127.0.0.1:{port}"
        flags = f"--host 127.0.0.1 --port {port} --enforce-eager --max-model-len 512"
        flags += " --structured-outputs-config.backend guidance"
        flags += f" --logprobs-mode processed_logprobs {self.flags}"
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        variables |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", **ON_A_CPU}
        path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        if "parallel" in self.flags:
            # The workers may outnumber the cores.
            variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
        with log.open("a") as output:
            self.process = subprocess.Popen(
                [PROGRAM, "serve", self.model, *flags.split()],
                env=os.environ | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        for _ in range(1200):
            assert self.process.poll() is None, log.read_text()[-4000:]
            with contextlib.suppress(OSError):
                return call(f"{self.url}/health")
            time.sleep(0.5)
        pytest.fail("the server did not start")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def post(self, route, **body):
        assert call(self.url + route, json.dumps(body).encode())[0] == 200

    def forget(self):
        """Reset the weights and the adapters, as a restart would."""
        first = str(Path(self.model).with_name("first"))
        # Without a pause, the scheduler would count on encoded pictures that the reload drops.
        self.post("/pause?mode=wait")
        self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": first})
        self.post("/resume")
        self.post("/update_weight_version", new_version="default")
        for name in self.adapters():
            self.post("/v1/unload_lora_adapter", lora_name=name)

    def adapters(self):
        return [card["id"] for card in json.loads(call(f"{self.url}/v1/models")[2])["data"][1:]]


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Its model is an export, whose own sampling defaults must not reach a run."""
    folder = tmp_path_factory.mktemp("served")
    base = tiny.save_model("llama", folder / "base", **SHAPE)
    settings = {"device": "cpu", "eval.every": 0}
    run = gh.train(Letters, model=base, steps=1, out=folder / "run", settings=settings, quiet=True)
    export(run.path, folder / "export")
    defaults = {"do_sample": True, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.5}
    (folder / "export/generation_config.json").write_text(json.dumps(defaults))
    # It then loads LoRA weights for the head and the embeddings, and silently ignores them.
    targets = "--lora-target-modules qkv_proj o_proj gate_up_proj down_proj"
    # Only without chunked prefill does a server on a CPU take seeds, so that the tests repeat.
    flags = f"--dtype float32 --no-enable-chunked-prefill {LORA} {targets}"
    server = Served(folder / "export", flags)
    yield server
    if server.process:
        server.kill()


@pytest.fixture
def server(served):
    if served.process is None or served.process.poll() is not None:
        served.start()
    served.forget()
    return served


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Start a server for a tiny model. Only the latest keeps running, to save memory."""
    running = {}

    def start(name, flags="", save=tiny.save_model, dtype="bfloat16", **shape):
        if (name, flags) not in running:
            stop()
            folder = tmp_path_factory.mktemp("served") / name
            model = save(name, folder, **SHAPE | shape)
            running[name, flags] = Served(model, f"--dtype {dtype} {flags}")
            running[name, flags].start()
        running[name, flags].forget()
        return running[name, flags]

    def stop():
        while running:
            running.popitem()[1].kill()

    yield start
    stop()


@pytest.fixture
def relay(server):
    """`fault(route, body)` may change the body, or give (status, type, bytes) in its place."""
    relays = []

    def start(fault=lambda route, body: None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                body = json.loads(data) if data else None
                self.server.calls.append((self.path, body))
                answer = fault(self.path, body)
                data = None if self.command == "GET" else json.dumps(body or {}).encode()
                with contextlib.suppress(OSError):
                    status, kind, content = answer or call(server.url + self.path, data)
                    self.send_response(status)
                    self.send_header("Content-Type", kind)
                    self.end_headers()
                    self.wfile.write(content)

            do_POST = do_GET

            def log_message(self, *arguments):
                pass

        class Relay(ThreadingHTTPServer):
            request_queue_size = 256

        relays.append(front := Relay(("127.0.0.1", 0), Handler))
        front.calls = []
        front.ask = lambda route: json.loads(call(server.url + route)[2])
        front.url = f"http://127.0.0.1:{front.server_port}"
        threading.Thread(target=front.serve_forever, daemon=True).start()
        return front

    yield start
    for front in relays:
        front.shutdown()


@pytest.fixture
def train(server):
    def run(env=Letters, settings=(), **arguments):
        settings = {"device": "cpu", "sampling.url": server.url, "eval.every": 0, **dict(settings)}
        return gh.train(
            env, settings=settings, **{"model": server.model, "quiet": True, **arguments}
        )

    return run


@pytest.fixture
def own_server(monkeypatch):
    """The settings of a run that starts its own server."""
    for name, value in ON_A_CPU.items():
        monkeypatch.setenv(name, value)
    return {"sampling.backend": "vllm", "vllm.command": PROGRAM, "vllm.args": "--enforce-eager"}
