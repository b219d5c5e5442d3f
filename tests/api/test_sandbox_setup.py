"""Which Python and packages a sandbox has, and what it says when it cannot start."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

import grpohub as gh
from grpohub.isolation.sandbox import diagnosis, files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

DENIED = "bwrap: setting up uid map: Permission denied"
APPARMOR_RULE = {"sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}
SECCOMP_FILTER = {"self/status": "NoNewPrivs:\t0\nSeccomp:\t2\n"}


@pytest.fixture
def folder():
    """Unlike `tmp_path`, it is open to the user that root's jails run as."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def library(folder, monkeypatch):
    """One more folder of system libraries, with packages in it."""
    site = f"python3.{files.system_python().minor_version}/site-packages"
    write(folder, {f"{site}/quiz/answers.txt": "42", f"{site}/helper.py": "VALUE = 7"})
    write(folder, {"project/answers.txt": "42", "libc.txt": ""})
    for name in ("LIBRARY_FOLDERS", "SYSTEM_PATHS"):
        monkeypatch.setattr(files, name, (*getattr(files, name), str(folder)))
    monkeypatch.syspath_prepend(folder / "project")
    # The jail's own /tmp would cover the folder, and so hide it for another reason.
    monkeypatch.setattr("grpohub.isolation.sandbox.jail.WRITABLE_FOLDERS", ())
    return folder


def test_installed_packages_and_the_trainers_import_path_are_hidden(library):
    code = f"import os\nprint([name for *_, names in os.walk('{library}') for name in names])"
    assert gh.Sandbox().run(code).stdout == "['libc.txt']\n"


def test_a_package_that_is_named_can_be_imported_and_no_other(library):
    sandbox = gh.Sandbox(packages=["helper"])
    result = sandbox.run("import helper\nprint(helper.VALUE)\nimport quiz")
    assert result.stdout == "7\n"
    assert "No module named 'quiz'" in result.stderr
    assert "helper" in sandbox.packages


@pytest.mark.parametrize("packages", [["absent_package"], ["../.."], "numpy"])
def test_packages_that_cannot_be_offered_are_refused(packages):
    with pytest.raises(gh.UsageError, match=r"has no package|takes a list of packages"):
        gh.Sandbox(packages=packages)


def test_the_trainers_numpy_works_in_a_system_python_of_its_version():
    if files.system_python().minor_version != sys.version_info.minor:
        pytest.skip("the system has another version of Python")
    if "numpy" not in (sandbox := gh.Sandbox()).packages:
        pytest.skip("the jail's user cannot read the trainer's packages")
    assert sandbox.run("import numpy\nprint(numpy.ones(3) @ numpy.ones(3))").stdout == "3.0\n"


def test_a_python_that_is_too_old_is_passed_over_or_else_refused(folder, monkeypatch):
    monkeypatch.setattr(files, "PROGRAM_FOLDERS", (str(folder),))
    write(folder, {"python3.9": "", "python3.12-config": ""})
    (folder / "python3").symlink_to("python3.9")
    with pytest.raises(gh.UsageError, match=r"3\.10 or later.*only .*python3\.9\..*dnf install"):
        gh.get_reward("unit-tests")
    write(folder, {"python3.10": ""})
    assert files.system_python().path.name == "python3.10"


def test_stdin_is_also_a_file_and_integers_have_any_length():
    assert (
        gh.Sandbox().run("print(int(open('/dev/stdin').read()) % 10)", "7" * 5000).stdout == "7\n"
    )


@pytest.mark.parametrize(
    ("message", "settings", "commands"),
    [
        (DENIED, APPARMOR_RULE, ["apparmor_parser -r"]),
        ("bwrap: No permissions to create new namespace", SECCOMP_FILTER, ["seccomp=unconfined"]),
        (DENIED, APPARMOR_RULE | SECCOMP_FILTER, ["seccomp=unconfined", "apparmor_parser -r"]),
        (DENIED, {"self/attr/current": "docker-default (enforce)"}, ["apparmor=unconfined"]),
        ("bwrap: ENOSPC", {"sys/user/max_user_namespaces": "0"}, ["-w user.max_user_namespaces"]),
        ("bwrap: Unknown option --disable-userns", APPARMOR_RULE, ["conda install"]),
        ("bwrap: Cannot allocate memory", APPARMOR_RULE | SECCOMP_FILTER, ["docs/code.md"]),
    ],
)
def test_a_failed_start_names_its_causes_and_no_others(
    folder, monkeypatch, message, settings, commands
):
    write(folder, {"bwrap": f"#!/bin/sh\necho '{message}' >&2\nexit 1", **settings})
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr(diagnosis, "PROC", folder)
    with pytest.raises(gh.RunError) as raised:
        gh.Sandbox().run("")
    summary, *causes = str(raised.value).splitlines()
    assert message in summary
    assert all(command in cause for command, cause in zip(commands, causes, strict=True))
