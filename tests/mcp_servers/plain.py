"""A server of the protocol's first version, which starts quickly and misbehaves on request."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

FLAGS = sys.argv[1:]
ODD = {"any": True, "pair": {"type": "array", "items": [{"type": "string"}]}}
TOOLS = [
    {"name": "send", "inputSchema": {"type": "object", "properties": {"answer": {}}}},
    {"name": "variable", "inputSchema": {"type": "object", "properties": {"name": {}}}},
    {"name": "hang", "inputSchema": {"type": "object"}},
    {"name": "die", "inputSchema": {"type": "object", "properties": ODD}},
]


def record(event, pid):
    with Path("events.txt").open("a") as file:
        file.write(f"{event} {pid}\n")


def call(name, arguments):
    if name == "hang":
        record("hangs", os.getpid())
        while arguments.get("compute"):
            pass
        time.sleep(600)
    if name == "die":
        print("out of luck", file=sys.stderr, flush=True)
        os._exit(3)
    if name == "variable":
        text = os.environ.get(arguments["name"], "unset")
        return {"result": {"content": [{"type": "text", "text": text}]}}
    return arguments["answer"]


def answer(method, parameters):
    if "modern" in FLAGS and method == "initialize":
        versions = {"supported": ["2026-07-28"], "requested": parameters["protocolVersion"]}
        return {"error": {"code": -32022, "message": "Unsupported", "data": versions}}
    if "modern" in FLAGS and method == "server/discover":
        return {"result": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "plain", "version": "1"}}
        return {"result": {"protocolVersion": "2024-11-05", **about}}
    if method == "tools/list":
        page = int(parameters.get("cursor", 0))
        if page == len(TOOLS) - 1:
            record("ready", os.getpid())
            return {"result": {"tools": TOOLS[page:]}}
        following = 0 if "endless" in FLAGS else page + 1
        return {"result": {"tools": [TOOLS[page]], "nextCursor": str(following)}}
    if method == "tools/call":
        return call(parameters["name"], parameters.get("arguments"))
    # So do servers on early versions of the SDK.
    sys.exit(f"unknown method {method}")


record("started", os.getpid())
if "stubborn" in FLAGS:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for is_daemon in (False, True):
        record("started", subprocess.Popen(["sleep", "600"], start_new_session=is_daemon).pid)
if "noisy" in FLAGS:
    print("a banner", flush=True)
    print("chatter\n" * 200_000, file=sys.stderr)
if "broken" in FLAGS or Path("broken").exists():
    sys.exit(f"no database for {os.environ.get('API_KEY')}")
if "mute" in FLAGS:
    print("please log in", file=sys.stderr, flush=True)
    time.sleep(600)
while "slow" in FLAGS and time.process_time() < 0.15:
    pass
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        body = answer(request["method"], request.get("params") or {})
        if "modern" in FLAGS and "result" in body:
            body["result"] |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
if "stubborn" in FLAGS:
    time.sleep(600)
