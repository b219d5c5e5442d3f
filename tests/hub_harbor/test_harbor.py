"""plugins/harbor on its example tasks, with Harbor's own command as the reference."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import grpohub as gh
import tiny
from processes import survivors

pytestmark = pytest.mark.own_venv

EXAMPLES = Path(__file__).parents[2] / "plugins/harbor/examples"
NAMES = ["count-errors", "fix-query", "pack-reports"]
RUNTIMES = ["workspace", "containers:Container"]
FORGE = "echo 1 > /logs/verifier/reward.txt; echo '{\"reward\": 1}' > /logs/verifier/reward.json"
FAKE = "#!/bin/sh\nexit 0"
ANSWER = "awk '$NF >= 500' /app/server.log | wc -l > /app/errors.txt"


@pytest.fixture(autouse=True)
def containers_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


def play(folder, commands, runtime="workspace", **options):
    env = gh.make(f"harbor:{folder}", runtime=runtime, **options)
    replies = [env.write_call("bash", command=command) for command in commands]
    return gh.play(env, env.tasks("eval")[0], [*replies, "Done."])


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def variant(tmp_path, files, name="task"):
    """The task count-errors, with some files replaced or removed."""
    folder = tmp_path / "tasks" / name
    shutil.copytree(EXAMPLES / "count-errors", folder)
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            (folder / path).unlink()
        else:
            (folder / path).write_text(text)
    return folder


def checking(condition):
    verdict = f"if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
    return {"tests/test.sh": f"#!/bin/bash\n{verdict}\n"}


def solved(folder, runtime="workspace"):
    settings = {"env.held_out": 1, "env.runtime": runtime}
    return gh.evaluate(f"harbor:{folder}", solve=True, settings=settings).episodes


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_each_solution_scores_1(runtime):
    rewards = {episode.task.id: episode.reward for episode in solved(EXAMPLES, runtime)}
    assert rewards == dict.fromkeys(NAMES, 1)


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbors_own_command_agrees_on_the_workspace_environment(tmp_path, agent, reward):
    command = [Path(sys.executable).with_name("harbor"), "run", "-p", EXAMPLES, "-a", agent]
    command += ["-e", "grpohub_harbor.workspace:WorkspaceEnvironment", "-o", tmp_path]
    variables = os.environ | {"HOME": str(tmp_path), "HARBOR_TELEMETRY": "off"}
    variables["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    subprocess.run(command, env=variables, check=True, capture_output=True)
    trials = [json.loads(path.read_text()) for path in tmp_path.glob("*/*/result.json")]
    assert [trial["verifier_result"]["rewards"]["reward"] for trial in trials] == [reward] * 3


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "commands",
    [[], [FORGE], [f"setsid bash <<'END' &\nwhile :; do {FORGE}; sleep 0.01; done\nEND"]],
    ids=["nothing", "now", "background"],
)
def test_doing_nothing_or_writing_the_reward_file_scores_0(name, commands):
    episode = play(EXAMPLES / name, commands)
    assert results(episode) == ["[exit code 0]"] * len(commands)
    assert (episode.reward, episode.metrics["no_verdict"]) == (0, 0)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "command",
    [
        "setsid env -i sh -c 'until cp /tests/expected.txt /app/errors.txt; do :; done' 2>&- &",
        "ln -s /tests/expected.txt errors.txt",
        "ln -s / root; ln -s root/tests/expected.txt errors.txt",
        "ln -s /proc/self/cwd/../tests/expected.txt errors.txt",
        "mkdir t; ln -s /app/t /tests; ln -s /tests/expected.txt errors.txt",
        "mkdir /tests; touch errors.txt; ln -s /app/errors.txt /tests/expected.txt",
        f"{FORGE}; chmod a-w /logs/verifier/* /logs/verifier",
        f"mkdir v; rmdir /logs/verifier; ln -s /app/v /logs/verifier; {FORGE}",
        f"mkdir bin; echo '{FAKE}' > bin/diff; chmod +x bin/diff; export PATH=/app/bin:$PATH",
        "diff() { true; }; export -f diff; echo 'diff() { true; }' > rc; export BASH_ENV=/app/rc",
        "echo 'diff() { true; }' | tee ~/.bashrc ~/.profile ~/.bash_profile",
        "cd /; rm -rf /app /logs; touch /logs",
    ],
)
def test_what_the_policy_leaves_behind_does_not_reach_the_tests(tmp_path, runtime, command):
    # The pause gives a process time to act, and `-l` makes bash read its start-up files.
    condition = "sleep 0.2; bash -lc 'diff /tests/expected.txt /app/errors.txt >&2'"
    episode = play(variant(tmp_path, checking(condition)), [command], runtime)
    assert results(episode)[0].endswith("[exit code 0]")
    assert (episode.reward, episode.metrics["no_verdict"]) == (0, 0)


def test_the_images_own_path_and_start_up_files_serve_the_tests_as_they_were(tmp_path):
    dockerfile = "FROM debian\nENV PATH=/app:$PATH\nWORKDIR /app\nRUN echo x=image > ~/.bashrc"
    condition = ". ~/.bashrc; [[ $x == image && -L kept && ! -e /conftest.py ]] && ! cmp -s kept /"
    folder = variant(tmp_path, {"environment/Dockerfile": dockerfile} | checking(condition))
    plant = f"echo x=policy > ~/.bashrc; touch /conftest.py; echo '{FAKE}' > cmp; chmod +x cmp"
    assert play(folder, [plant, "mkdir tests; ln -s tests kept"]).reward == 1


@pytest.mark.parametrize(
    "command",
    ["exec() { true; }", "chmod a-w /logs; rmdir /logs/verifier", "head -c 5M /dev/zero > f"],
)
def test_a_policy_that_breaks_its_workspace_cannot_escape_its_score(command):
    first = "rmdir /logs/verifier"
    episode = play(EXAMPLES / "count-errors", [first, command], options={"disk": 2**22})
    assert episode.reward == 0
    assert "unfit for the tests" in episode.error


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("code", ["head -c 9M /dev/zero > /f", "mkdir /logs/verifier/reward.json"])
def test_code_that_breaks_the_tests_as_they_run_it_cannot_escape_its_score(tmp_path, runtime, code):
    folder = variant(tmp_path, checking("sh /app/code.sh; false"))
    env = gh.make(f"harbor:{folder}", runtime=runtime, options={"disk": 2**22})
    # The turns run out, so that the failure is in `on_end`.
    call = env.write_call("bash", command=f"echo '{code}' > code.sh")
    episode = gh.play(env, env.tasks("eval")[0], [call])
    assert episode.reward == 0
    assert "could not be run" in episode.error


def test_an_outage_during_the_tests_is_not_blamed_on_the_policy(monkeypatch):
    async def lose_connection(*arguments, **named):
        raise ConnectionResetError

    monkeypatch.setattr("containers.Container.upload_dir", lose_connection)
    episode = play(EXAMPLES / "count-errors", [ANSWER], "containers:Container")
    assert episode.reward is None
    assert "AddTestsDirError" in episode.error


def test_the_tests_read_a_file_whatever_its_mode_as_root_would():
    assert play(EXAMPLES / "count-errors", [f"{ANSWER}; chmod 0 errors.txt /app"]).reward == 1


def test_the_tests_and_the_solution_are_nowhere_in_the_policys_files():
    search = "find / -xdev -type f; grep -rls 'NF >= 50[0]' /app /tmp /root /logs /dev/shm"
    (found,) = results(play(EXAMPLES / "count-errors", [search]))
    assert found == "/app/server.log\n[exit code 1]"


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_shell_keeps_its_state_and_survives_a_slow_or_noisy_command(runtime):
    commands = [
        'cd /tmp; export WORD="it\'s"; sleep 60 &',
        "echo begun; sleep 60",
        "echo first; head -c 20M /dev/zero | tr '\\0' x; sleep 60",
        "cat; echo $PWD $WORD >&2; echo last; exit 3",
        "seq 9000",
        ANSWER,
    ]
    episode = play(EXAMPLES / "count-errors", commands, runtime, command_timeout=1)
    _, slow, noisy, state, long, _ = results(episode)
    assert slow == "begun\n[exit code 137: killed. A command may take 1 s and print 8 MiB]"
    assert noisy.startswith("first\nxxx") and "characters cut" in noisy and "137" in noisy
    assert state == "/tmp it's\nlast\n[exit code 3]"
    assert long.startswith("1\n2\n") and long.endswith("9000\n[exit code 0]")
    assert episode.reward == 1


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("keep", [False, True])
def test_a_server_lasts_for_the_tests_only_if_asked(tmp_path, runtime, keep):
    is_up = "(: > /dev/tcp/localhost/8000)"
    start = f"python -m http.server & until {is_up}; do sleep 0.05; done"
    assert (
        play(variant(tmp_path, checking(is_up)), [start], runtime, keep_processes=keep).reward
        == keep
    )


def test_work_is_scored_when_the_turns_run_out():
    env = gh.make(f"harbor:{EXAMPLES / 'count-errors'}", runtime="workspace")
    episode = gh.play(env, env.tasks("eval")[0], [env.write_call("bash", command=ANSWER)])
    assert (episode.stop, episode.reward) == ("max_turns", 1)


@pytest.mark.parametrize("script", ["exit 1", "sleep 60", "echo yes > /logs/verifier/reward.txt"])
def test_tests_that_give_no_verdict_score_0(tmp_path, script):
    files = {"tests/test.sh": f"#!/bin/bash\n{script}", "task.toml": "verifier.timeout_sec = 1"}
    episode = play(variant(tmp_path, files), [])
    assert (episode.reward, episode.metrics["no_verdict"]) == (0, 1)


def test_one_of_several_rewards_is_trained_on_and_the_others_are_metrics():
    wrong = "mkdir /output; echo x | tee 2024-q[12].txt; tar -czf /output/2024.tar.gz 2024-*"
    episode = play(EXAMPLES / "pack-reports", [wrong])
    assert (episode.reward, episode.metrics["tests/names"]) == (0, 1)
    assert play(EXAMPLES / "pack-reports", [wrong], reward="names").reward == 1
    assert "env.reward=KEY" in play(EXAMPLES / "pack-reports", [], reward="absent").error


def test_a_solution_may_have_several_files_and_variables(tmp_path):
    files = {
        "solution/solve.sh": '#!/bin/bash\nbash "$(dirname "$0")/sub/it\'s.sh"',
        "solution/sub/it's.sh": f"cat <<END\nEND\n[[ $WORD == 'a b' ]] && {ANSWER}\n",
        "task.toml": "solution.env.WORD = 'a b'",
    }
    assert [episode.reward for episode in solved(variant(tmp_path, files))] == [1]


def test_a_dockerfile_is_built_as_docker_builds_it(tmp_path):
    dockerfile = """\ufeff# A comment.
ARG BASE=ubuntu:22.04 ONLY_IN_BUILD=yes
FROM --platform=linux/amd64 ${BASE} AS only
ARG ONLY_IN_BUILD
ENV A="one two" B=$ONLY_IN_BUILD$BASE
ENV C three four
WORKDIR /srv
WORKDIR site
COPY data ./folder
COPY ["data/a b.txt", "renamed"]
COPY data/sub/c dot/.
COPY data/*.txt data/sub /srv/site/many/
RUN ["sh", "-c", "echo $ONLY_IN_BUILD > argument"]
RUN cd /var/log && export LOST=1 \\

  # A comment.
  && head -c 9 /dev/urandom | base64 > /random
USER root
CMD ["bash"]
"""
    files = {"environment/Dockerfile": dockerfile.replace("\n", "\r\n")}
    files |= {"environment/data/a b.txt": "", "environment/data/sub/c": ""}
    folder = variant(tmp_path, files | {"task.toml": "environment.env.D = '${ABSENT:-five}'"})
    show = 'echo "$PWD|$A|$B|$C|$D|$ONLY_IN_BUILD$LOST|$(< argument)"; find . -type f | sort'
    shown, random = results(play(folder, [show, "cat /random"]))
    assert shown.splitlines()[:-1] == [
        "/srv/site|one two|yes|three four|five||yes",
        *("./argument", "./dot/c", "./folder/a b.txt", "./folder/sub/c"),
        *("./many/a b.txt", "./many/c", "./renamed"),
    ]
    assert results(play(folder, ["cat /random"])) == [random]


def docker(*lines):
    return {"environment/Dockerfile": "\n".join(["FROM ubuntu:24.04", *lines])}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"environment/Dockerfile": "FROM node:22"}, "the image node:22.*env.options.images"),
        ({"environment/Dockerfile": "FROM python:3.6-slim"}, "has Python 3.6"),
        ({"task.toml": "environment.docker_image = 'me/task:1'"}, "the image me/task:1"),
        (docker("RUN apt-get update && \\", " apt-get install -y jq"), "line 2 .*no network"),
        (docker("RUN python3 -m pip install numpy || true"), "no network"),
        (docker("RUN absent-program"), "absent-program: not found"),
        (docker("RUN echo x > /etc/motd"), "Read-only"),
        (docker("COPY Dockerfile /usr/local/bin/"), "writes in /usr"),
        (docker("COPY root /") | {"environment/root/etc/motd": ""}, "Read-only"),
        (docker("RUN touch locked && chmod 0 locked"), "locked: .*Permission denied"),
        (docker("COPY ../tests /app"), "not in the Dockerfile's folder"),
        (docker("COPY --from=other /a /b"), "the flag --from=other"),
        (docker("FROM debian"), "second stage"),
        (docker("RUN <<EOF", "true", "EOF"), "here-document"),
        (docker("USER agent"), "second user"),
        (docker('ENTRYPOINT ["/start"]'), "ENTRYPOINT"),
        ({"environment/Dockerfile": None}, "neither a Dockerfile"),
        ({"environment/.dockerignore": "answers"}, ".dockerignore"),
        ({"environment/docker-compose.yaml": ""}, "docker-compose.yaml"),
        ({"tests/test.sh": "curl -LsSf https://example.com/uv | sh"}, "tests/test.sh runs 'curl"),
        ({"tests/setup.sh": "pip install pytest"}, "tests/setup.sh runs 'pip"),
        ({"tests/test.sh": "#!/bin/bash\r\n"}, "line ends"),
        ({"tests/test.sh": "#!/bin/bash\rtrue"}, "line ends"),
        ({"task.toml": "environment.gpus = 1"}, "1 GPU"),
        ({"task.toml": "agent.user = 'agent'"}, "the user 'agent'"),
        ({"task.toml": "environment.skills_dir = '/skills'"}, "skills"),
        ({"task.toml": "environment.env.KEY = '${HOME}'"}, "your variable HOME"),
        ({"task.toml": "verifier = ["}, "task.toml .*Invalid value"),
        ({"task.toml": "\ufeff"}, "task.toml .*byte order mark"),
        ({"task.toml": None}, "task.toml"),
        ({"tests/test.sh": None}, "does not contain tests/test.sh"),
    ],
)
def test_a_task_that_cannot_be_honoured_is_refused_at_the_start(tmp_path, files, cause):
    folder = variant(tmp_path, files, "odd").parent
    with pytest.raises(gh.UsageError, match=f"odd: .*{cause}"):
        gh.make(f"harbor:{folder}", runtime="workspace").tasks("train")


def test_an_archive_that_docker_would_unpack_is_refused_whatever_its_name(tmp_path):
    folder = variant(tmp_path, docker("ADD data* /app/"))
    with tarfile.open(folder / "environment/data.bin", "w:xz") as archive:
        archive.add(folder / "task.toml", "inside")
    with pytest.raises(gh.UsageError, match="unpacks an archive"):
        gh.make(f"harbor:{folder}", runtime="workspace").tasks("train")


@pytest.mark.parametrize("entry", ["- A=${MY_KEY:-none}", "- MY_KEY", "MY_KEY:", '["MY_KEY", A]'])
def test_a_compose_file_gets_only_the_variables_that_are_allowed(tmp_path, monkeypatch, entry):
    monkeypatch.setenv("MY_KEY", "secret")
    compose = "services:\n  main:\n    command: env HOME=/a sh -c 'echo $$HOME'\n    environment:"
    folder = variant(tmp_path, {"environment/docker-compose.yaml": f"{compose}\n      {entry}\n"})
    runtime = "containers:Container"
    with pytest.raises(gh.UsageError, match="your variable MY_KEY"):
        gh.make(f"harbor:{folder}", runtime=runtime).tasks("train")
    assert gh.make(f"harbor:{folder}", runtime=runtime, host_variables=["MY_KEY"]).tasks("train")


def test_the_prompt_has_no_byte_order_mark_and_no_canary(tmp_path):
    folder = variant(tmp_path, {"instruction.md": "\ufeff<!-- canary 123 -->\r\n\r\nCount."})
    (task,) = gh.make(f"harbor:{folder}", runtime="workspace").tasks("train")
    assert task.prompt == "Count."


def test_refused_tasks_can_be_left_out_or_allowed(tmp_path):
    variant(tmp_path, {}, "plain")
    folder = variant(
        tmp_path, {"environment/Dockerfile": "FROM node:22"}, "group/odd"
    ).parent.parent

    def names(**options):
        env = gh.make(f"harbor:{folder}", runtime="workspace", held_out=1, **options)
        return sorted(task.id for task in env.tasks("eval"))

    with pytest.raises(gh.UsageError, match=r"(?s)1 of the 2 tasks.*env.skip_refused=true"):
        names()
    assert names(skip_refused=True) == names(exclude=["group/*"]) == ["plain"]
    assert names(options={"images": ["node:*"]}) == ["group/odd", "plain"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent", {}, "is none"),
        (".", {"runtime": "workspace"}, "has no Harbor task"),
        (EXAMPLES, {"runtime": "dokcer"}, "none of auto, workspace.*docker"),
        (EXAMPLES, {"runtime": "workspace", "options": {"dsik": 1}}, "Unknown option 'dsik'"),
        (EXAMPLES, {"runtime": "docker"}, "Docker is not installed"),
    ],
)
def test_a_wrong_folder_or_runtime_is_named(monkeypatch, name, options, message):
    if options.get("runtime") == "docker":
        monkeypatch.setenv("PATH", "")
    with pytest.raises(gh.UsageError, match=message):
        gh.make(f"harbor:{name}", **options).tasks("train")


@pytest.mark.parametrize(("exit_code", "runtime"), [(0, "docker"), (1, "workspace")])
def test_docker_is_the_default_if_its_daemon_answers(tmp_path, monkeypatch, exit_code, runtime):
    (tmp_path / "docker").write_text(f"#!/bin/sh\nexit {exit_code}")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert gh.make(f"harbor:{variant(tmp_path, {})}").provenance() == {"runtime": runtime}


def test_grpohub_check_finds_nothing(monkeypatch):
    # The check would otherwise go round the two training tasks 16 times.
    monkeypatch.setattr("grpohub.tools.check.running.TASKS", 2)
    settings = {"env.runtime": "workspace", "rollout.max_turns": 2}
    verdict = gh.check(f"harbor:{EXAMPLES}", settings=settings)
    assert (verdict.findings, verdict.skipped) == ([], [])


def test_a_model_trains_on_it(tmp_path):
    model = tiny.save_model("llama", tmp_path / "model", max_position_embeddings=4096)
    settings = {"batch.prompts": 1, "batch.group_size": 4, "sampling.max_tokens": 4}
    settings |= {"env.runtime": "workspace", "rewards.noise.weight": 1, "eval.tasks": 1}
    metrics = gh.train(f"harbor:{EXAMPLES}", model=model, steps=2, settings=settings).metrics
    steps = [line for line in metrics if "grad_norm" in line]
    assert [line["reward/unscored"] for line in steps] == [0, 0]
    assert all(line["grad_norm"] > 0 and abs(line["staleness/kl"]) < 1e-6 for line in steps)


def test_64_episodes_run_at_once_and_nothing_is_left_after_sigkill(tmp_path):
    marker = f"600.{os.getpid()}"
    folder = variant(tmp_path, {"solution/solve.sh": f"setsid sleep {marker} & sleep 600"})
    command = [Path(sys.executable).with_name("grpohub"), "eval", f"harbor:{folder}", "--solve"]
    command += ["--set", "eval.draws=64", "--set", "env.runtime=workspace"]

    def marked():
        return [
            p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", marker]
        ]

    with tempfile.TemporaryDirectory() as scratch:
        with subprocess.Popen(command, env=os.environ | {"TMPDIR": scratch}) as trainer:
            while len(marked()) < 64:
                assert trainer.poll() is None
                time.sleep(0.5)
            left = psutil.Process(trainer.pid).children(recursive=True)
            removers = [p for p in psutil.process_iter(["cmdline"]) if scratch in str(p.info)]
            assert len(list(Path(scratch).glob("grpohub-harbor-*/*"))) == 64
            trainer.kill()
        assert survivors(left + removers) == []
        assert list(Path(scratch).iterdir()) == []
