"""Damaged checkpoints, failed saves, and run folders that are deleted under a run."""

import errno
import json
import shlex
import shutil
from pathlib import Path

import pytest

import grpohub as gh
import letters
from grpohub.backends.local.learning import torch_backend
from grpohub.runs import checkpoints, checksums

FILE = f"{letters.__file__}:Letters"
SMALL = {"batch.prompts": 2, "batch.group_size": 2, "eval.every": 0, "rollout.max_turns": 1}
NEWEST = Path("run/checkpoints/step-000003")
WEIGHTS = "adapter_model.safetensors"


def zero_half(file):
    data = file.read_bytes()
    half = len(data) // 2
    file.write_bytes(data[:-half] + bytes(half))


def truncate(file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2])


def files(folder):
    found = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def drop_checksums(checkpoint):
    state = json.loads((checkpoint / "state.json").read_text())
    del state["checksums"]
    (checkpoint / "state.json").write_text(json.dumps(state))


@pytest.fixture(scope="module")
def original(folder_of, tmp_path_factory):
    """A run with checkpoints of steps 2 and 3."""
    settings = {**SMALL, "checkpoint.every": 2, "device": "cpu"}
    out = tmp_path_factory.mktemp("original")
    return gh.train(FILE, model=folder_of("llama"), out=out, settings=settings, quiet=True).path


@pytest.fixture
def run(original):
    return shutil.copytree(original, Path("run"))


@pytest.mark.parametrize(
    ("damage", "name", "has_checksums"),
    [
        (zero_half, WEIGHTS, True),
        (truncate, "training.safetensors", True),
        (Path.unlink, "tokenizer.json", True),
        (truncate, "state.json", True),
        (truncate, WEIGHTS, False),
        (Path.unlink, "training.safetensors", False),
    ],
)
def test_a_resume_goes_back_past_a_damaged_checkpoint_and_deletes_nothing(
    damage, name, has_checksums, run, original, cli
):
    if not has_checksums:
        for checkpoint in checkpoints.every(run):
            drop_checksums(checkpoint)
    damage(NEWEST / name)
    before = files(run)
    done = cli("train", "--resume", "--out=run")
    assert done.code == 0, done.err
    assert f"warning: {NEWEST / name} is" in done.err
    assert "last good checkpoint, that of step 2" in done.err and "run/damaged-1" in done.err
    assert files(NEWEST)[WEIGHTS] == files(original / "checkpoints/step-000003")[WEIGHTS]
    kept = [name for name in before if not name.startswith((".", "checkpoints/step-000002"))]
    assert files("run/damaged-1") == {name: before[name] for name in kept}


def test_without_a_good_checkpoint_nothing_changes_and_the_advice_works(run, cli):
    zero_half(NEWEST / WEIGHTS)
    zero_half(run / "checkpoints/step-000002/training.safetensors")
    before = files(run)
    done = cli("train", "--resume", "--out=run")
    assert (done.code, "has no good checkpoint" in done.err, files(run)) == (2, True, before)
    advice = shlex.split(done.err[done.err.index("--model") :])
    assert advice == ["--model", "run:2"]
    assert cli("train", "--config=run/config.toml", "--steps=1", *advice).code == 0


@pytest.mark.parametrize(("damage", "name"), [(zero_half, WEIGHTS), (Path.unlink, "state.json")])
def test_a_damaged_checkpoint_does_not_load_as_a_model(damage, name, run, cli):
    damage(NEWEST / name)
    for command in (
        ["eval", FILE, "--model=run"],
        ["eval", FILE, f"--model={NEWEST}"],
        ["train", FILE, "--model=run"],
        ["train", FILE, "--set=teacher.model=run"],
        ["export", "run", "--out=model"],
    ):
        done = cli(*command)
        assert done.code == 2, command
        assert name in done.err and done.err.endswith("/run:2\n")


def test_each_file_is_read_once_and_the_optimizer_only_to_resume(run, cli, monkeypatch):
    read = []
    checksum_of = checksums.checksum_of
    monkeypatch.setattr(checksums, "checksum_of", lambda f: read.append(f) or checksum_of(f))
    assert cli("train", "--resume", "--out=run").code == 0
    assert read == [file.resolve() for file in sorted(NEWEST.iterdir()) if file.stem != "state"]
    (NEWEST / "training.safetensors").unlink()
    assert cli("eval", FILE, "--model=run").code == 0


def test_a_checkpoint_of_a_newer_format_is_not_taken_for_a_damaged_one(run, cli):
    state = json.loads((NEWEST / "state.json").read_text())
    (NEWEST / "state.json").write_text(json.dumps({**state, "format": 2}))
    done = cli("train", "--resume", "--out=run")
    assert (done.code, "upgrade grpohub" in done.err, NEWEST.exists()) == (2, True, True)


@pytest.mark.parametrize("every", [50, 2], ids=["the-only-save", "a-later-save"])
def test_the_advice_after_a_failed_last_save_finishes_the_run(
    every, original, cli, llama, monkeypatch
):
    write_tensors = torch_backend.write_tensors

    def fills_up(path, tensors):
        if "step-000003" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_tensors(path, tensors)

    settings = {**SMALL, "checkpoint.every": every, "device": "cpu"}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    with monkeypatch.context() as patch:
        patch.setattr(torch_backend, "write_tensors", fills_up)
        failed = cli("train", FILE, f"--model={llama}", "--out=it's a run", *flags)
    assert (failed.code, "No space left" in failed.err) == (1, True)
    program, *arguments = shlex.split(failed.err.split("To resume: ")[1].splitlines()[0])
    done = cli(*arguments)
    assert (program, done.code) == ("grpohub", 0), done.err
    weights = f"checkpoints/step-000003/{WEIGHTS}"
    assert files("it's a run")[weights] == files(original)[weights]


def test_a_run_stops_when_another_takes_the_name_of_its_deleted_folder(train, caplog):
    other = {}

    def replace_run(metrics):
        shutil.rmtree("run")
        train(FILE, SMALL, steps=1, seed=1, out="run")
        other.update(files("run"))

    with pytest.raises(gh.RunError, match="run was deleted, moved or replaced"):
        train(FILE, {**SMALL, "checkpoint.every": 1}, out="run", callbacks=[replace_run])
    assert files("run") == other
    assert "To resume" not in caplog.text


@pytest.mark.parametrize("is_stopping", [False, True], ids=["in-a-save", "before-ctrl-c"])
def test_no_checkpoint_lands_in_the_folder_of_another_run(
    is_stopping, original, train, monkeypatch, caplog
):
    write_tensors = torch_backend.write_tensors

    def replace_run():
        shutil.rmtree("run")
        shutil.copytree(original, "run")

    def replace_and_save(path, tensors):
        replace_run()
        Path(path).parent.mkdir()  # transformers makes the folder that it saves to
        write_tensors(path, tensors)

    def replace_and_stop(metrics):
        replace_run()
        raise KeyboardInterrupt

    monkeypatch.setattr(torch_backend, "write_tensors", replace_and_save)
    with pytest.raises(KeyboardInterrupt if is_stopping else gh.RunError):
        train(FILE, SMALL, steps=1, out="run", callbacks=[replace_and_stop] * is_stopping)
    assert files("run") == files(original)
    assert "To resume" not in caplog.text
