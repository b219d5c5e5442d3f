"""The commands of docs/support-tickets.md, with the real model, converter and server."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers

import grpohub as gh
from grpohub.config.schema import DEFAULT_MODEL

pytestmark = pytest.mark.own_venv

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / ".venv-llama_cpp"
NOT_RUN = ("git ", "python3 -m venv", "converter/bin/pip", "hf ")
"""install.sh does the first three, and nothing is uploaded."""


def ask(url, body=None):
    with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=600) as response:
        return json.load(response)


def serve(command, url, environ, stack):
    log = stack.enter_context(Path("server.log").open("w"))  # noqa: SIM115
    server = subprocess.Popen(shlex.split(command), env=environ, stdout=log, stderr=log)
    stack.enter_context(server)
    stack.callback(server.kill)
    for _ in range(300):
        assert server.poll() is None, Path("server.log").read_text()
        with suppress(OSError):
            return ask(f"{url}/health")
        time.sleep(1)
    raise TimeoutError("llama-server did not start")


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    for name in ("converter", "llama.cpp"):
        (folder / name).symlink_to(INSTALLED / name)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    path = [str(Path(sys.executable).parent), str(INSTALLED / "server/bin"), os.environ["PATH"]]
    environ = os.environ | {"PATH": os.pathsep.join(path), "CHECKOUT": str(ROOT)}
    page = (ROOT / "docs/support-tickets.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    printed = {}
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.chdir(folder)
        for line in script.replace("\\\n", "").replace("8080", str(port)).splitlines():
            if line.startswith("llama-server"):
                serve(line, url, environ, stack)
            elif not line.startswith(NOT_RUN):
                output = subprocess.check_output(line, shell=True, env=environ, text=True)
                print(f"$ {line}\n{output}")
                printed[line.split()[0]] = output
        yield SimpleNamespace(folder=folder, url=url, curl=json.loads(printed["curl"]))
    shutil.rmtree(folder / "triage")
    (folder / "triage.gguf").unlink()


def evaluation(tutorial, name):
    folder = tutorial.folder / "evals" / name
    episodes = map(json.loads, (folder / "episodes.jsonl").read_text().splitlines())
    messages = {episode["task_id"]: episode["messages"] for episode in episodes}
    return json.loads((folder / "summary.json").read_text()), messages


def test_grpo_improves_on_the_warm_up(tutorial):
    lines = (tutorial.folder / "runs/tickets/metrics.jsonl").read_text().splitlines()
    first, *_, last = (row for row in map(json.loads, lines) if "eval/reward" in row)
    assert last["eval/reward"] > first["eval/reward"] + 2 * first["eval/stderr"]


def test_llama_cpp_scores_as_the_run_does_and_gives_its_replies(tutorial):
    local, local_messages = evaluation(tutorial, "local")
    served, served_messages = evaluation(tutorial, "llama.cpp")
    same = sum(served_messages[task] == local_messages[task] for task in local_messages)
    print(f"local {local}\nserved {served}\n{same} of {len(local_messages)} replies are the same")
    assert served["tasks"] == local["tasks"] > 50 and served["unscored"] == 0
    assert abs(served["reward"] - local["reward"]) < local["stderr"]
    # llama.cpp keeps its KV cache in 16 bits, which can turn a close choice.
    assert same >= 0.9 * len(local_messages)


def test_llama_cpp_makes_the_trained_tokens_of_a_ticket_with_or_without_the_system_prompt(tutorial):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    prompts = [messages[:2] for messages in evaluation(tutorial, "local")[1].values()]
    awkward = {"role": "user", "content": "Order 12345\n\n  für 1,5 € \U0001f4e6 's"}
    for system, user in [*prompts, (prompts[0][0], awkward)]:
        trained = tokenizer.apply_chat_template([system, user], add_generation_prompt=True)
        for messages in ([system, user], [user]):
            text = ask(f"{tutorial.url}/apply-template", {"messages": messages})["prompt"]
            made = ask(f"{tutorial.url}/tokenize", {"content": text, "add_special": True})
            assert made["tokens"] == trained["input_ids"]
    (choice,) = tutorial.curl["choices"]
    assert choice["finish_reason"] == "stop"
    assert list(json.loads(choice["message"]["content"])) == ["team", "priority", "order"]


def test_an_evaluation_samples_without_llama_cpps_truncation(tutorial):
    def first_tokens(request):
        settings = {"eval.temperature": 10, "eval.tasks": 8, "sampling.max_tokens": 1}
        settings |= {"env.path": str(tutorial.folder / "tickets.csv"), "eval.request": request}
        config = tutorial.folder / "tickets.toml"
        scores = gh.evaluate(url=f"{tutorial.url}/v1", model="m", config=config, settings=settings)
        return {episode.reply for episode in scores.episodes}

    assert len(first_tokens({})) > 4
    assert first_tokens(dict.fromkeys(["top_p", "top_k", "min_p"], False)) == {'{"'}


def test_the_export_has_a_model_card_and_no_local_path(tutorial):
    card = huggingface_hub.ModelCard.load(tutorial.folder / "triage/README.md")
    assert card.data.base_model == DEFAULT_MODEL
    assert "json-fields" in card.text and "earlier run" in card.text
    for file in (tutorial.folder / "triage").iterdir():
        content = file.read_bytes()
        for private in (tutorial.folder, ROOT, huggingface_hub.constants.HF_HOME):
            assert str(private).encode() not in content, file


def test_transformers_4_computes_with_the_exports_own_rope(tutorial):
    code = (
        "from transformers import AutoConfig, __version__\n"
        "print(__version__[0], AutoConfig.from_pretrained('triage').rope_theta)"
    )
    command = [INSTALLED / "converter/bin/python", "-c", code]
    assert subprocess.check_output(command, cwd=tutorial.folder).split() == [b"4", b"100000"]
