"""Every flood here is bounded, so that a guard that fails cannot harm the machine."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import grpohub as gh
from processes import survivors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

SERVER = """
python -m http.server 8000 &
until (echo > /dev/tcp/localhost/8000) 2> /dev/null; do sleep 0.05; done
"""
FETCH = (
    "python -c 'import urllib.request as r; print(r.urlopen(\"http://localhost:8000/a\").read())'"
)


def children():
    return set(psutil.Process().children(recursive=True))


@pytest.fixture
def ws():
    """Also checks that closing leaves no process behind."""
    before = children()
    with gh.Workspace() as workspace:
        yield workspace
        jail = children() - before
    assert survivors(jail, seconds=0) == []


def test_a_command_gives_its_output_and_exit_code(ws):
    result = ws.run("echo é; printf '\\xff' > /dev/stderr; (exit 3)")
    assert (result.stdout, result.stderr) == ("é\n", "\N{REPLACEMENT CHARACTER}")
    assert (result.exit_code, result.timed_out) == (3, False)
    assert ws.run("true\nabsent").stderr == "bash: line 2: absent: command not found\n"


def test_files_the_working_folder_variables_and_functions_last(ws):
    ws.run("mkdir 'a b' && cd 'a b' && echo kept > f; plain=$'x\\ny'; export out=1; list=(p q)")
    ws.run("greet() { echo hello; }; alias hi=greet; unset USER; umask 077")
    result = ws.run('pwd; cat f; echo "$plain" ${list[1]} $USER; printenv out plain; hi; umask')
    assert result.stdout == "/workspace/a b\nkept\nx\ny q\n1\nhello\n0077\n"
    assert ws.run("cd -").stdout == "/workspace\n"


@pytest.mark.parametrize("end", ["exit 4", "trap true EXIT; (exit 4)", "set -eu; (exit 4); cd /"])
def test_the_state_lasts_however_a_command_ends(ws, end):
    assert ws.run(f"cd /tmp; x=1; {end}").exit_code == 4
    assert ws.run("false; echo $PWD $x$unknown").stdout == "/tmp 1\n"


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [
        ("kill -9 $$", 137),
        ("kill -9 -1; kill -9 1; kill -INT 1; kill -STOP 1", 0),
        ("prlimit --pid 1 --nofile=0", 1),
        ("exec true", 0),
        ("exec >&- 2>&- 250>&-", 0),
        ("cat; read line", 1),
        ("echo 'unclosed", 2),
        ("echo \0", 2),
        ("echo \ud800", 0),
        ("chmod 0 /", 0),
        ("head -c 20M /dev/zero; sleep 60", 137),
        ("head -c 20M /dev/zero >&2; sleep 60", 137),
        pytest.param("#" * 2**21, 2, id="too long"),
    ],
)
def test_a_command_that_misbehaves_costs_only_itself(ws, command, exit_code):
    ws.run("cd /tmp; x=1; echo kept > f")
    result = ws.run(command)
    assert (result.exit_code, result.timed_out) == (exit_code, False)
    after = ws.run("echo $x; cat f")
    assert (after.stdout, after.stderr) == ("1\nkept\n", "")


def test_a_flood_is_cut_at_the_limit_and_says_so(ws):
    result = ws.run("yes | head -c 20M")
    assert len(result.stdout) == 2**23
    assert "output passed the limit" in result.stderr


@pytest.mark.parametrize("wait", ["timeout 60 sleep 60", "kill -STOP $$", "while :; do :; done"])
def test_a_timeout_kills_the_command_and_spares_earlier_background_processes(ws, wait):
    ws.run("sleep 61 & earlier=$!")
    started = "sleep 62 & (sleep 62 &); setsid sleep 62 &"
    result = ws.run(f"echo begun; trap '' TERM; {started} {wait}", timeout=0.3)
    assert (result.stdout, result.exit_code, result.timed_out) == ("begun\n", 137, True)
    sleeps = "grep -lax '6[02]' -z /proc/[0-9]*/cmdline"
    assert not ws.run(f"while [[ $({sleeps}) ]]; do sleep 0.01; done").timed_out
    assert ws.run("kill -0 $earlier && echo alive").stdout == "alive\n"


def test_a_server_lasts_and_its_log_stays_out_of_later_results(ws):
    ws.write("a", "served")
    assert ws.run(SERVER).exit_code == 0
    for _ in range(2):
        result = ws.run(FETCH)
        assert (result.stdout, result.stderr) == ("b'served'\n", "")


def test_a_command_longer_than_an_argument_may_be_runs(ws):
    assert ws.run(f"wc -c <<'END'\n{'a' * 500_000}\nEND").stdout == "500001\n"


def test_everyday_shell_features_work(ws):
    result = ws.run("diff <(whoami) <(echo user) && yes | head -1 && mkdir /app && python -c 1")
    assert (result.stdout, result.stderr, result.exit_code) == ("y\n", "", 0)


def test_packages_are_found_after_a_command_replaces_pythonpath(ws):
    ws.write("src/mine.py", "import os, sys; print(*map(os.path.realpath, sys.path))")
    assert "/packages" in ws.run("PYTHONPATH=src python -m mine").stdout.split()


def test_memory_processes_and_disk_are_limited():
    with gh.Workspace(memory=2**27, disk=2**22) as ws:
        assert "MemoryError" in ws.run("python -c 'bytearray(2**28)'").stderr
        forks = "import os\nfor n in range(200):\n print(n, flush=True)\n os.fork() or os._exit(0)"
        assert 32 < int(ws.run(f"python -c '{forks}'").stdout.split()[-1]) < 64
        assert "No space left" in ws.run("head -c 3M /dev/zero | tee a /b > /dev/null").stderr
        with pytest.raises(OSError, match="No space left"):
            ws.write("c", bytes(2**20))
        with pytest.raises(OSError, match="only 4,194,304 bytes"):
            ws.write("c", bytes(2**23))
        ws.run("rm a; x=1")
        assert ws.run("echo $x > a; cat a").stdout == "1\n"


def test_the_system_cannot_be_changed_and_the_host_is_out_of_reach(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    with gh.Workspace() as ws, socket.create_server(("127.0.0.1", 0)) as server:
        for folder in ("/bin", "/lib", "/usr", "/usr/local", "/etc", "/packages", "/dev"):
            rename = f"python -S -c \"import os; os.rename('{folder}', '{folder}2')\""
            assert ws.run(f"{rename} || touch {folder}/planted").exit_code == 1
        assert ws.run("ls /proc/self/fd").stdout.split() == ["0", "1", "2", "250", "3"]
        assert "hunter2" not in ws.run("env; cat /proc/*/environ").stdout
        assert ws.run(f"ls {Path(__file__).resolve()}").exit_code != 0
        assert ws.run("ls /proc/1/fd/0 || head -c 0 /proc/1/mem").exit_code != 0
        assert ws.run(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}").exit_code == 1


def test_installed_packages_are_hidden_under_each_of_their_names(ws):
    found = ws.run("ls -d {/usr,/usr/local,}/lib/python3*/*-packages/*").stdout
    assert found == ""


def test_paths_start_at_the_folder_whatever_cd_has_done(ws):
    ws.run("cd /tmp")
    ws.write("new/é.txt", "a longer text")
    ws.write(Path("new/é.txt"), "é")
    ws.write("/tmp/raw", bytes(range(256)) * 4096)
    assert ws.run("cat /workspace/new/é.txt; cp raw /workspace").stdout == "é"
    assert ws.read("raw") == bytes(range(256)) * 4096


def test_links_do_not_lead_out_of_the_jail(ws, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("the host's")
    ws.run(f"ln -s {secret} link; ln -s /proc/1/root{secret} through; ln -s /proc/self/mem own")
    for path in ("link", "through", secret, f"../../..{secret}"):
        with pytest.raises(FileNotFoundError):
            ws.read(path)
    with pytest.raises(OSError):
        ws.read("own")
    ws.write(secret, "")
    ws.write("link", "the jail's")
    assert (ws.read(secret), secret.read_text()) == (b"the jail's", "the host's")


@pytest.mark.parametrize(
    "path",
    [
        "fifo",
        "/dev/zero",
        "/tmp",
        "loop",
        "/proc/self/comm",
        "a\0",
        pytest.param("a/" * 1500, id="deep"),
    ],
)
def test_what_is_no_regular_file_is_an_error_for_the_model(ws, path):
    ws.run("mkfifo fifo; ln -s loop loop")
    with pytest.raises(gh.ToolError, match="cannot be read"):
        ws.read(path)
    with pytest.raises(gh.ToolError, match="cannot be written"):
        ws.write(path, "x")
    assert ws.run("true").exit_code == 0


def test_the_folder_is_copied_with_its_links_as_links_and_is_never_changed(tmp_path):
    (tmp_path / "secret").write_text("the host's")
    folder = tmp_path / "project"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub/tool").write_text("echo ran")
    (folder / "sub/tool").chmod(0o500)
    (folder / "inner").symlink_to("sub/tool")
    (folder / "outer").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to("..")
    os.mkfifo(folder / "fifo")
    with gh.Workspace(folder) as ws:
        assert ws.run("./inner; cat outer up/secret").stdout == "ran\n"
        assert ws.run("echo changed > sub/tool && rm inner").exit_code == 0
    assert (folder / "inner").read_text() == "echo ran"


def test_a_folder_or_a_limit_that_cannot_be_used_is_refused(tmp_path):
    before = children()
    with pytest.raises(gh.UsageError, match="absent is not one"):
        gh.Workspace(tmp_path / "absent")
    with pytest.raises(gh.UsageError, match="memory in bytes"):
        gh.Workspace(memory=512)
    # Each of these takes a whole page in the jail, and less in the archive.
    for number in range(300):
        (tmp_path / str(number)).write_text("x")
    with pytest.raises(gh.UsageError, match=r"No space left.*larger `disk`"):
        gh.Workspace(tmp_path, disk=2**20)
    (tmp_path / "large").write_bytes(bytes(2**21))
    with pytest.raises(gh.UsageError, match="does not fit"):
        gh.Workspace(tmp_path, disk=2**20)
    assert children() <= before


def test_it_outlives_the_thread_that_made_it():
    with ThreadPoolExecutor(1) as pool:
        ws = pool.submit(gh.Workspace).result()
    with ws:
        assert ws.run("sleep 0.2; echo alive").stdout == "alive\n"


def test_closing_ends_a_command_that_another_thread_waits_for(ws):
    threading.Timer(0.2, ws.close).start()
    for _ in range(2):
        with pytest.raises(gh.UsageError, match="closed"):
            ws.run("sleep 600", timeout=600)


def test_a_jail_that_is_killed_from_outside_is_an_outage_and_no_result():
    before = children()
    with gh.Workspace() as ws:
        for process in children() - before:
            process.kill()
        with pytest.raises(gh.RunError, match="has ended"):
            ws.run("true")


def test_a_workspace_that_is_dropped_ends():
    before = children()
    gh.Workspace().run("sleep 600 &")
    assert children() <= before


KEPT = []
SLOW_SOLUTION = "sleep 1.2; echo 1 > score; sleep 600 &"


class Terminal(gh.ToolEnv):
    """It never closes its workspace."""

    defaults = {"rollout.timeout": 1}

    def tasks(self, split):
        return [gh.Task(split, "Write the file.")]

    def reset(self, **arguments):
        self.ws = gh.Workspace()
        KEPT.append(self.ws)
        return super().reset(**arguments)

    @gh.tool
    def bash(self, command: str) -> str:
        """Run a command."""
        self.ws.run(command)
        self.end(float(self.ws.read("score")))
        return ""


class PlainAgent(gh.AgentEnv):
    """It runs out of time, and so never closes its workspace."""

    defaults = Terminal.defaults
    tasks = Terminal.tasks

    def run(self, policy):
        KEPT.append(gh.Workspace())
        KEPT[-1].run("sleep 600 &")
        for _ in range(600):
            time.sleep(0.1)


class AsyncAgent(PlainAgent):
    async def run(self, policy):
        KEPT.append(await asyncio.to_thread(gh.Workspace))
        await asyncio.to_thread(KEPT[-1].run, "sleep 600 &")
        await asyncio.sleep(60)


@pytest.mark.parametrize(
    ("env", "stop"), [(Terminal, "terminated"), (PlainAgent, "timeout"), (AsyncAgent, "timeout")]
)
def test_an_episode_ends_its_workspace_and_commands_do_not_count_as_its_time(env, stop):
    KEPT.clear()
    call = env.write_call("bash", command=SLOW_SOLUTION) if env is Terminal else ""
    episode = gh.play(env, gh.Task("one", "Write the file."), [call])
    assert episode.stop == stop
    assert KEPT
    for workspace in KEPT:
        with pytest.raises(gh.UsageError, match="episode is over"):
            workspace.run("true")
    assert not [child for child in children() if child.name() in ("bwrap", "sleep")]


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
def test_it_works_for_an_ordinary_user():
    script = """
import os, tempfile
from grpohub import Workspace
os.setgid(54321)
os.setuid(54321)
with tempfile.TemporaryDirectory() as folder:
    open(f"{folder}/a", "w").write("copied")
    with Workspace(folder) as ws:
        ws.run("cp a b; touch /usr/bin/planted || echo ' safe' >> b")
        print(ws.read("b"), ws.run("sleep 9", timeout=0.1).timed_out)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd="/", text=True)
    assert output == "b'copied safe\\n' True\n"


@pytest.mark.parametrize("count", [2, pytest.param(64, marks=pytest.mark.long)])
def test_many_run_at_once_and_nothing_is_left_after_sigkill(count):
    script = f"""
import resource, threading, grpohub as gh
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 1024))
everyone = threading.Barrier({count}, action=lambda: print("all run", flush=True))
def work(number):
    with gh.Workspace() as ws:
        ws.write("number", str(number))
        ws.run("setsid sleep 600 &")
        assert ws.run("cat number").stdout == str(number)
        everyone.wait(120)
        ws.run("sleep 600", timeout=600)
for number in range({count}):
    threading.Thread(target=work, args=[number], daemon=True).start()
threading.Event().wait(120)
"""
    mounts = Path("/proc/mounts").read_text()
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"TMPDIR": folder}
        command = [sys.executable, "-c", script]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as host:
            line = host.stdout.readline()
            jails = psutil.Process(host.pid).children(recursive=True)
            host.kill()
        assert line == b"all run\n"
        assert len(jails) >= 3 * count
        assert survivors(jails) == []
        assert list(Path(folder).iterdir()) == []
    assert Path("/proc/mounts").read_text() == mounts
