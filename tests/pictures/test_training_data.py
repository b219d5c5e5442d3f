"""GRPO and SFT on files with pictures, and the digests by which a resume knows those pictures."""

import io
import json
from pathlib import Path

import PIL.Image
import PIL.ImageFile
import pytest

import grpohub as gh
from grpohub.app.conversations import read_conversations
from grpohub.app.task_digests import tasks_record
from grpohub.rollout.tasks import Split
from grpohub.training.sft import FileExamples
from grpohub.types.images import Image
from grpohub.types.messages import Message
from letters import Letters
from vision import picture, png, user

SETTINGS = {"device": "cpu", "batch.prompts": 3, "eval.every": 0, "sampling.max_tokens": 4}
REPLY = {"role": "assistant", "content": "Ho"}


@pytest.fixture(autouse=True)
def files(elsewhere):
    Path("data").mkdir()
    for seed, name in enumerate("ab"):
        Path(f"data/{name}.png").write_bytes(png(picture(seed)))


@pytest.fixture
def model(vision_folder_of):
    return str(vision_folder_of("qwen3-vl"))


def write(*rows):
    Path("data/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data/rows.jsonl"


def asked(*images):
    return {"question": "Which?", "answer": "Ho", "images": list(images)}


def pictures_in(samples):
    """The names of the pictures that each sample's last branch shows."""
    names = {Image.of(f"data/{name}.png"): name for name in "ab"}
    return sorted(
        "".join(names[s.image] for s in each.branches[-1].input.images) for each in samples
    )


def image(path):
    return {"type": "image", "image": path}


TEXT = {"type": "text", "text": "Which?"}


@pytest.mark.parametrize(
    "row",
    [
        asked("a.png"),
        {"messages": [{"role": "user", "content": "Which?"}, REPLY], "image": "a.png"},
        {"messages": [{"role": "user", "content": "<image>Which?"}, REPLY], "images": ["a.png"]},
        {"messages": [{"role": "user", "content": [image(None), TEXT]}, REPLY], "image": "a.png"},
        {"messages": [{"role": "user", "content": [image("a.png"), TEXT]}, REPLY]},
        {"prompt": [{"role": "user", "content": [image("a.png"), TEXT]}], "completion": [REPLY]},
        {"instruction": "<image>Which?", "input": "", "output": "Ho", "images": ["a.png"]},
        {
            "conversations": [
                {"from": "human", "value": "<image>Which?"},
                {"from": "gpt", "value": "Ho"},
            ],
            "image": "a.png",
        },
    ],
)
def test_every_layout_of_sft_data_gives_the_same_messages(row):
    found = read_conversations(Path(write(row))).longest()
    expected = [user(Path("data/a.png"), "Which?"), REPLY]
    assert list(map(Message.from_dict, found)) == list(map(Message.from_dict, expected))


@pytest.mark.long
def test_sft_learns_to_tell_two_pictures_apart(model):
    rows = [asked(f"{name}.png") | {"answer": name} for name in "ab"]
    settings = SETTINGS | {"batch.prompts": 2, "optimizer.lr": 0.01, "lora.rank": 0}
    result = gh.sft(Letters, data=write(*rows), model=model, steps=60, settings=settings)
    settings = {"device": "cpu", "env.path": "data/rows.jsonl", "env.held_out": 1}
    episodes = gh.evaluate("dataset", model=result.path, settings=settings).episodes
    assert [episode.reply for episode in episodes] == ["a", "b"]


@pytest.mark.long
def test_sft_data_has_pictures_in_later_turns_and_a_resume_notices_a_changed_one(model, trained_on):
    turn = {"role": "user", "content": "<image>Which?"}
    data = write(
        {"messages": [turn, REPLY, turn, REPLY], "images": ["b.png", "a.png"]},
        {"messages": [turn, REPLY], "images": ["a.png"]},
        {"messages": [turn | {"content": "Hi"}, REPLY], "images": []},
    )
    gh.sft(Letters, data=data, model=model, steps=1, settings=SETTINGS, out="run")
    assert pictures_in(trained_on) == ["", "a", "ba"]
    gh.sft(Letters, steps=2, out="run", resume=True)
    Path("data/b.png").write_bytes(png(picture(2)))
    with pytest.raises(gh.UsageError, match=r"sft\.data"):
        gh.sft(Letters, steps=3, out="run", resume=True)


@pytest.mark.long
@pytest.mark.parametrize("method", [gh.train, gh.sft])
def test_a_dataset_trains_on_its_pictures(method, model, trained_on):
    path = write(asked("a.png"), asked("b.png", "a.png"), asked())
    Path("test.jsonl").write_text(json.dumps({"question": "Other?", "answer": "1"}))
    settings = SETTINGS | {"env.path": path, "env.eval_path": "test.jsonl"}
    if method is gh.train:
        settings |= {"batch.group_size": 2, "batch.drop": False}
    method("dataset", model=model, steps=1, settings=settings, out="run")
    assert sorted(set(pictures_in(trained_on))) == ["", "a", "ba"]
    Path("data/b.png").write_bytes(png(picture(2)))
    with pytest.raises(gh.UsageError, match="tasks"):
        method("dataset", steps=2, out="run", resume=True)


def test_a_text_only_model_is_refused_before_the_first_step(llama):
    data = write(asked(), asked("a.png"), asked())
    with pytest.raises(gh.UsageError, match=r"rows\.jsonl, line 2: .* the model reads only text"):
        gh.sft(Letters, data=data, model=llama, steps=1, settings=SETTINGS, out="run")
    assert not Path("run").exists()


def test_a_damaged_picture_is_named_with_its_line_once_it_is_used(model, monkeypatch):
    Path("data/b.png").write_bytes(png(picture(1))[:100])
    data = write(asked("a.png", "a.png"), asked("b.png"), asked())
    with monkeypatch.context() as patch:
        patch.delattr(PIL.ImageFile.ImageFile, "__init__")
        assert len(read_conversations(Path(data))) == 3
    with pytest.raises(gh.UsageError, match=r"rows\.jsonl, line 2: .*b\.png.* damaged"):
        gh.sft(Letters, data=data, model=model, steps=1, settings=SETTINGS)


def test_a_conversation_that_is_too_long_only_with_its_picture_is_refused_at_the_start(model):
    Path("data/large.png").write_bytes(png(picture(2, 700, 700)))
    data = write(*[asked("a.png") | {"answer": "Ho ho"}] * 5, asked("large.png"))
    settings = SETTINGS | {"batch.prompts": 1, "rollout.max_context": 80}
    with pytest.raises(gh.UsageError, match=r"line 6: .* lower vision\.max_pixels"):
        gh.sft(Letters, data=data, model=model, steps=6, settings=settings, out="run")
    assert not Path("run").exists()


def test_checking_the_lengths_decodes_few_pictures(model, monkeypatch):
    for seed in range(30):
        Path(f"data/{seed}.png").write_bytes(png(picture(seed, 40 + seed, 50)))
    data = write(*(asked(f"{seed}.png") for seed in range(30)))
    opened = []
    of = Image.of
    monkeypatch.setattr(Image, "of", lambda source: opened.append(source) or of(source))
    monkeypatch.setattr(FileExamples, "batch", lambda *_: pytest.fail("the first step"))
    with pytest.raises(pytest.fail.Exception, match="the first step"):
        gh.sft(Letters, data=data, model=model, steps=10, settings=SETTINGS)
    assert len({source for source in opened if isinstance(source, str)}) <= 2


def test_sft_data_of_version_2_stays_text():
    turn = {"role": "user", "content": "<image>\nWhich?"}
    data = write({"messages": json.dumps([turn, REPLY]), "file_name": "a.png"})
    assert read_conversations(Path(data), version=2).longest() == [turn, REPLY]


def digest_of(source):
    class Given(gh.SingleTurnEnv):
        def tasks(self, split):
            sources = [picture(0)] * 100 + [source] + [picture(0)] * 99
            prompts = ([{"role": "user", "content": [image(each), TEXT]}] for each in sources)
            return [gh.Task(str(number), prompt) for number, prompt in enumerate(prompts)]

    return tasks_record(Given(), "train", Split(Given(), "train"))


def test_any_environments_digest_follows_the_pixels_of_a_pil_image():
    assert digest_of(picture(1)) == digest_of(picture(1)) != digest_of(picture(2))


def test_a_damaged_pil_image_is_still_refused_after_its_digest_is_taken():
    data = png(picture(1))
    damaged = PIL.Image.open(io.BytesIO(data[:41] + bytes(20) + data[61:]))
    digest_of(damaged)
    with pytest.raises(ValueError, match="damaged"):
        Image.of(damaged)


@pytest.mark.parametrize("kind", [str, Path])
def test_any_environments_digest_follows_a_files_content_and_not_its_name(kind):
    before = digest_of(kind("data/a.png"))
    Path("data/a.png").rename("moved.png")
    Path("data/b.png").rename("data/a.png")
    assert digest_of(kind("moved.png")) == before != digest_of(kind("data/a.png"))
