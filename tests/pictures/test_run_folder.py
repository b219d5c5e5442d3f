"""What a run and a saved evaluation keep of pictures, and what the terminal shows of them."""

import io
from pathlib import Path

import PIL.Image
import pytest

import grpohub as gh
from grpohub.runs.trackers.completions import completions
from pictures.shapes import LATER, Look
from report.run_folders import new_run
from vision import picture, png, user

SETTINGS = {
    "batch.prompts": 2,
    "batch.group_size": 2,
    "sampling.max_tokens": 4,
    "eval.tasks": 2,
    "checkpoint.every": 1,
}
LOOK = f"{Path(__file__).with_name('shapes.py')}:Look"


def pixels(folder, part):
    return PIL.Image.open(Path(folder, part["path"])).convert("RGB").tobytes()


def test_a_saved_evaluation_refers_to_one_file_for_each_picture(cli, read_lines):
    result = cli("eval", LOOK, "--solve", "--set", "eval.draws=3", "--out", "saved")
    assert result.code == 0
    assert "[picture]" in result.out
    lines = read_lines(Path("saved/episodes.jsonl"))
    assert len(lines) == 3 * Look.count
    assert len(list(Path("saved/attachments").iterdir())) == Look.count + 1
    for line in lines:
        before, shown, after = line["messages"][0]["content"]
        assert (before["text"], after["text"]) == ("Before", "after?")
        assert pixels("saved", shown) == picture(int(line["task_id"][1:])).tobytes()
        later = line["messages"][2]["content"][1]
        assert later == {"type": "image", **line["attachments"]["later"]}
        assert pixels("saved", later) == LATER.tobytes()
        assert len(str(line)) < 1000


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("JPEG", "CMYK"), ("GIF", "P")])
def test_an_agents_branches_and_a_messages_own_keys_hold_references_too(kind, mode, read_lines):
    file = io.BytesIO()
    picture(0).convert(mode).save(file, kind)
    first = [user(file.getvalue()) | {"thumbnails": [picture(1)]}]
    last = [user(file.getvalue(), "Again")]
    episode = gh.Episode(gh.Task("1", "?"), last, conversations=[first, last], roles=["", ""])
    with new_run() as folder:
        folder.add_episodes(1, [("env", [episode])], [[{"": 0.0}]])
    (line,) = read_lines(Path("run/episodes/step-000001.jsonl"))
    (message,), _ = line["conversations"]
    (part,) = message["content"]
    assert part == line["messages"][0]["content"][0]
    assert part["media_type"] == f"image/{kind.lower()}"
    assert Path("run", part["path"]).read_bytes() == file.getvalue()
    assert pixels("run", message["thumbnails"][0]) == picture(1).tobytes()
    assert len(list(Path("run/attachments").iterdir())) == 2
    assert episode.messages[0]["content"][0]["image"] == file.getvalue()


def test_a_trackers_table_has_a_placeholder_in_each_pictures_place():
    messages = [user("A", png(picture(0)), "B"), {"role": "assistant", "content": "C"}]
    with new_run() as folder:
        episode = gh.Episode(gh.Task("1", "?"), messages)
        folder.add_episodes(1, [("env", [episode])], [[{"": 0.0}]])
    ((*_, prompt, completion),) = completions(folder.episodes, 1)
    assert (prompt, completion) == ("user: A\n[picture]\nB", "assistant: C")


def test_play_and_info_show_a_placeholder(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\na\n"))
    shown = cli("play", LOOK).out
    assert "Before\n[picture]\nafter?" in shown
    assert "Now\n[picture]" in shown
    assert "[picture]" in cli("info", LOOK).out


@pytest.mark.long
def test_a_resumed_run_equals_an_uninterrupted_one(vision_folder_of):
    options = {"model": str(vision_folder_of("smolvlm")), "settings": SETTINGS}

    def files(run):
        patterns = ("episodes/*", "eval/*3.jsonl", "attachments/*", "checkpoints/*3/adapter_model*")
        found = [path for pattern in patterns for path in Path(run).glob(pattern)]
        return {str(path.relative_to(run)): path.read_bytes() for path in found}

    gh.train(Look, out="whole", steps=3, **options)
    gh.train(Look, out="cut", steps=1, **options)
    gh.train(Look, out="cut", steps=3, resume=True, **options)
    assert files("cut") == files("whole")
    assert len(list(Path("cut/attachments").iterdir())) == Look.count + 2 + 1
