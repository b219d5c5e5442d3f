import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import grpohub as gh
from grpohub.api.mcp import entries
from mcp_envs import TASK, Served, call, plain, results

URL = "http://127.0.0.1:1/mcp"


def build(servers):
    return type("Variant", (Served,), {"mcp_servers": servers})()


ENTRY = plain(env={"PORT": 8080})
PASTED = {**ENTRY, "type": "stdio", "disabled": False, "autoApprove": [], "cwd": None}


@pytest.mark.parametrize(
    "servers",
    [
        ENTRY,
        {"one": ENTRY},
        {"mcpServers": {"one": PASTED, "two": {"command": "absent", "disabled": True}}},
        {"inputs": [], "servers": {"one": {**ENTRY, "transport": "stdio"}}},
    ],
)
def test_the_forms_of_clients_configs_work(servers):
    assert results(gh.play(build(servers), TASK, [call("variable", name="PORT")])) == ["8080"]


@pytest.mark.parametrize(
    ("servers", "message"),
    [
        ([{"comand": "x"}], r"mcp_servers\[0\]: unknown key 'comand'; did you mean 'command'"),
        ({"git": {"url": URL, "header": {"a": "b"}}}, r"\['git'\].*did you mean 'headers'"),
        ([{"args": ["x"]}], "either 'command' or 'url'"),
        ([{"command": "x", "url": URL}], "either 'command' or 'url'"),
        ([{"url": URL, "env": {"A": "b"}}], "'env' does not go with 'url'"),
        ([{"command": "x", "args": "-y z"}], "args: Input should be a valid list"),
        ([{"command": ["x", "y"]}], "command: Input should be a valid string"),
        ([{"command": "npx -y server"}], "put the rest into 'args'"),
        ([{"command": "no-such-program"}], "'no-such-program' was not found"),
        ([{"command": "sh", "cwd": "nowhere"}], "'nowhere' is not a folder"),
        ([{"url": "ws://127.0.0.1"}], "url: URL scheme should be 'http' or 'https'"),
        ([{"url": URL, "type": "stdio"}], "type: Input should be 'http'"),
        ([{"url": URL, "timeout": 60}], "rollout.timeout"),
        ([{"url": URL, "headers": {"A": "Bearer ${KEY}"}}], r"\$\{KEY\} is not filled in"),
        ([{"command": "sh", "env": {"A": "${env:KEY}"}}], r"\$\{env:KEY\} is not filled in"),
        ([URL], "an entry is a dict"),
        ("servers.json", "must be a list of dicts"),
    ],
)
def test_a_mistake_is_refused_when_the_environment_is_built(servers, message):
    with pytest.raises(gh.UsageError, match=message):
        build(servers)


@pytest.mark.parametrize("value", [["a-long-key-0123456789"], "a-long-key-0123456789\N{EM DASH}"])
def test_a_refusal_does_not_quote_a_header(value):
    with pytest.raises(gh.UsageError, match=r"headers\.X") as raised:
        build([{"url": URL, "headers": {"X": value}}])
    assert (
        "0123456789" not in str(raised.getrepr(style="native", chain=True)).split("UsageError")[1]
    )


@pytest.mark.parametrize("version", [None, "1.26.0"])
def test_a_missing_or_old_sdk_names_the_extra(version, monkeypatch):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version or real("not-installed"))
    entries._check_sdk.cache_clear()
    with pytest.raises(gh.UsageError, match="extra `mcp`: pip install") as raised:
        build([ENTRY])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["mcp"][0] in str(raised.value)


def test_an_environment_without_servers_does_not_import_the_sdk():
    code = "import sys, grpohub; grpohub.ToolEnv().tool_schemas; sys.exit('mcp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
