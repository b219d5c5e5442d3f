import errno
import json

import pytest

import grpohub as gh
from grpohub.runs import checkpoints


def save(run, step, write=lambda folder: None):
    return checkpoints.save(run, checkpoints.State(step=step, base="base"), write)


def test_a_failed_save_leaves_the_last_checkpoint_alone(tmp_path):
    def full_disk(folder):
        (folder / "half").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    whole = save(tmp_path, 1)
    with pytest.raises(gh.RunError, match="No space left"):
        save(tmp_path, 2, full_disk)
    assert list(whole.parent.iterdir()) == [whole] == [checkpoints.latest(tmp_path)]


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "is damaged"), (json.dumps({"format": 2, "step": 1, "base": "b"}), "upgrade grpohub")],
)
def test_a_damaged_or_newer_checkpoint_is_refused(text, message, tmp_path):
    (save(tmp_path, 1) / "state.json").write_text(text)
    with pytest.raises(gh.UsageError, match=message):
        checkpoints.read_state(checkpoints.latest(tmp_path))
