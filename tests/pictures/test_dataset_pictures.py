"""The `dataset` environment takes pictures in the forms that they are published in."""

import base64
import io
import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import datasets
import huggingface_hub.constants
import numpy as np
import pandas as pd
import PIL.Image
import PIL.ImageFile
import polars as pl
import pytest

import grpohub as gh
from grpohub.api.env import forget_loads
from grpohub.types.content import ImagePart
from grpohub.types.message_parser import parse_observation
from grpohub_dataset import limits
from grpohub_dataset.hub import cache_folder
from vision import picture, png

A, B = png(picture(0)), png(picture(1))
NAMES = {picture(0).tobytes(): "[A]", picture(1).tobytes(): "[B]"}
ROW = {"prompt": "What?", "answer": "007"}
WAV = b"RIFF\0\0\0\0WAVEfmt "


@pytest.fixture(autouse=True)
def files(elsewhere):
    Path("data/img").mkdir(parents=True)
    Path("data/img/a.png").write_bytes(A)
    Path("data/img/b.png").write_bytes(B)


def encoded(data):
    return base64.b64encode(data).decode()


def uri(data):
    return f"data:image/png;base64,{encoded(data)}"


def hub(data):
    return {"bytes": data, "path": "only-a-label.png"}


def user(*parts, role="user"):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content}


def write(rows, name):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        pl.DataFrame(rows).write_parquet(path)
    elif path.suffix == ".xlsx":
        pd.DataFrame(rows).to_excel(path, index=False)
    else:
        pd.DataFrame(rows).to_csv(path, index=False)
    return name


def tasks(split="eval", **options):
    forget_loads()
    return gh.make("dataset", **{"held_out": 1} | options).tasks(split)


def load(rows, suffix=".jsonl", **options):
    return tasks(path=write(rows, f"data/rows{suffix}"), **options)


def seen(task):
    """What the core makes of the prompt, with each picture named by its pixels."""
    return " | ".join(
        "".join(
            NAMES[part.image.decode().tobytes()] if isinstance(part, ImagePart) else part.text
            for part in message.content
        )
        for message in parse_observation(task.prompt)
    )


@pytest.mark.parametrize(
    ("suffix", "columns", "expected"),
    [
        (".parquet", {"image": A}, "[A]What?"),
        (".parquet", {"image": hub(A)}, "[A]What?"),
        (".parquet", {"images": [hub(A), hub(B)]}, "[A][B]What?"),
        (".parquet", {"images": [{"bytes": None, "path": "img/b.png"}]}, "[B]What?"),
        (".jsonl", {"image": "img/a.png"}, "[A]What?"),
        (".jsonl", {"images": ["img/b.png", "./img/a.png"]}, "[B][A]What?"),
        (".jsonl", {"images": [{"image": "file://img/a.png"}]}, "[A]What?"),
        (".jsonl", {"image": uri(A)}, "[A]What?"),
        (".jsonl", {"images": [encoded(A), uri(B)]}, "[A][B]What?"),
        (".jsonl", {"image": "python:3.12", "file_name": "img/a.png"}, "[A]What?"),
        (".csv", {"Image": "img\\a.png"}, "[A]What?"),
        (".csv", {"file_name": "img/a.png"}, "[A]What?"),
        (".csv", {"images": "img/a.png; img/b.png"}, "[A][B]What?"),
        (".csv", {"images": "img/a.png,img/b.png"}, "[A][B]What?"),
        (".csv", {"images": '["img/a.png", "img/b.png"]'}, "[A][B]What?"),
        (".csv", {"images": ["img\\a.png", "img\\b.png"]}, "[A][B]What?"),
        (".csv", {"images": np.array(["img/a.png", "img/b.png"])}, "[A][B]What?"),
        (".csv", {"image": hub(A)}, "[A]What?"),
        (".csv", {"image": uri(B)}, "[B]What?"),
        (".xlsx", {"image": "img\\b.png"}, "[B]What?"),
        (".jsonl", {"image": "img/a.png", "context": "Look."}, "[A]Look.\n\nWhat?"),
    ],
)
def test_a_column_of_pictures_comes_before_the_text(suffix, columns, expected):
    (task,) = load([ROW | columns], suffix)
    assert (seen(task), task.answer) == (expected, "007")
    assert len(repr(task.data)) < 100


EMPTY = {"type": "image"}
SYSTEM = {"role": "system", "content": "Hi"}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Is <image> like\n<image>?", "Is [A] like\n[B]?"),
        ([{"from": "human", "value": "<image><image>\nSame?"}], "[A][B]\nSame?"),
        ([SYSTEM, {"role": "user", "content": "Same?"}], "Hi | [A][B]Same?"),
        ([user("Is", EMPTY, "like", EMPTY)], "Is[A]like[B]"),
        (
            [user("<image>?"), user("<image>", role="assistant"), user("And <image>")],
            "[A]? | <image> | And [B]",
        ),
    ],
)
def test_markers_and_empty_parts_place_the_pictures(suffix, prompt, expected):
    (task,) = load([{"problem": prompt, "answer": "1", "images": [uri(A), uri(B)]}], suffix)
    assert seen(task) == expected


@pytest.mark.parametrize(
    ("suffix", "part"),
    [
        (".jsonl", {"type": "image", "image": "img/a.png"}),
        (".jsonl", {"image": "img/a.png"}),
        (".jsonl", {"type": "image_url", "image_url": {"url": uri(A)}}),
        (".parquet", {"type": "image", "image": hub(A)}),
        (".csv", {"type": "image", "path": "img/a.png"}),
    ],
)
def test_an_image_part_holds_its_own_picture(suffix, part):
    message = user("Is", part, "red?")
    for prompt in ([message], message["content"]):
        cell = json.dumps(prompt) if suffix == ".csv" else prompt
        (task,) = load([{"prompt": cell, "answer": "1"}], suffix)
        assert (seen(task), task.data) == ("Is[A]red?", {"answer": "1"})


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"scan": "img/a.png"}, {"images": "scan"}, "[A]What?"),
        ({"x": uri(A), "y": uri(B)}, {"images": ["y", "x"]}, "[B][A]What?"),
        ({"x": uri(A), "y": uri(B)}, {"prompt": "{x} or {y}: {prompt}"}, "[A] or [B]: What?"),
        ({"item": {"scan": uri(A), "n": 1}}, {"images": "item.scan"}, "[A]What?"),
        ({"image": uri(A), "mask": uri(B)}, {"ignore": "mask"}, "[A]What?"),
        ({"image": uri(A)}, {"prompt": "Name <image>."}, "Name [A]."),
        ({"image": "lost.png"}, {"ignore": "image"}, "What?"),
        ({"image": uri(A)}, {"images": ""}, "What?"),
        ({"audio": "a.wav"}, {"ignore": "audio"}, "What?"),
    ],
)
def test_the_settings_choose_the_pictures(columns, options, expected):
    (task,) = load([ROW | columns], **options)
    assert seen(task) == expected
    assert len(repr(task.data)) < 100


def as_dataset(rows, feature):
    return datasets.Dataset.from_list(rows).cast_column("image", feature)


def lazily_opened(data):
    return PIL.Image.open(io.BytesIO(data))


MIXED = [ROW | {"image": hub(A)}, ROW | {"image": None}, ROW | {"image": hub(B)}]
PIL_ROWS = [ROW | {"image": image} for image in (picture(0), None, lazily_opened(B))]


@pytest.mark.parametrize(
    "make",
    [
        lambda: PIL_ROWS,
        lambda: pd.DataFrame(PIL_ROWS),
        lambda: pl.DataFrame(MIXED),
        lambda: pl.DataFrame([ROW] * 3).with_columns(
            image=pl.Series([picture(0), None, picture(1)], dtype=pl.Object)
        ),
        lambda: [ROW | {"image": path} for path in (Path("data/img/a.png"), "", "data/img/b.png")],
        lambda: as_dataset(MIXED, datasets.Image()),
        lambda: as_dataset(MIXED[::-1], datasets.Image()).select([2, 1, 0]).with_format("numpy"),
        lambda: as_dataset(MIXED, datasets.Image()).with_transform(lambda batch: batch),
        lambda: as_dataset(
            [ROW | {"image": images} for images in ([hub(A)], [], [hub(B)])],
            datasets.List(datasets.Image()),
        ),
    ],
)
def test_rows_from_python_mix_those_with_and_without_a_picture(make):
    found = tasks(rows=make())
    assert list(map(seen, found)) == ["[A]What?", "What?", "[B]What?"]
    assert found[1].prompt == [{"role": "user", "content": "What?"}]


def test_options_with_pictures_survive_the_way_to_another_process():
    config = pickle.loads(pickle.dumps(gh.make("dataset", rows=PIL_ROWS, held_out=1).config))
    assert seen(tasks(rows=config.rows)[0]) == "[A]What?"


@pytest.mark.parametrize("save", ["save_to_disk", "to_parquet"])
def test_a_hub_dataset_with_an_image_column(save):
    table = as_dataset(MIXED, datasets.Image())
    getattr(table, save)("hub" if save == "save_to_disk" else "hub/data/train-0.parquet")
    assert list(map(seen, tasks(path="hub"))) == ["[A]What?", "What?", "[B]What?"]


@pytest.mark.parametrize("metadata", ["metadata.csv", "metadata.jsonl"])
def test_an_image_folder_is_read_as_a_folder_a_file_or_a_glob(metadata):
    for split, data in (("train", A), ("test", B)):
        write([ROW | {"file_name": "0.png"}], f"set/{split}/{metadata}")
        Path(f"set/{split}/0.png").write_bytes(data)
    (train,) = tasks("train", path="set", eval_split="test")
    assert (seen(train), train.answer, train.data["file_name"]) == ("[A]What?", "007", "0.png")
    for options in (
        {"path": "set", "eval_split": "test"},
        {"eval_path": "set"},
        {"path": "set/test"},
        {"path": f"set/test/{metadata}"},
    ):
        assert list(map(seen, tasks(**options))) == ["[B]What?"]
    assert list(map(seen, tasks(path=f"set/*/{metadata}"))) == ["[B]What?", "[A]What?"]


def test_one_metadata_file_may_list_the_pictures_of_all_splits():
    write([ROW | {"file_name": f"{s}/0.png"} for s in ("train", "test")], "set/metadata.csv")
    for split, data in (("train", A), ("test", B)):
        Path("set", split).mkdir()
        Path("set", split, "0.png").write_bytes(data)
    found = (tasks(split, path="set", eval_split="test") for split in ("train", "eval"))
    assert [list(map(seen, each)) for each in found] == [["[A]What?"], ["[B]What?"]]


def test_an_image_folder_whose_card_names_its_subsets():
    write([ROW | {"file_name": "img/a.png"}], "data/metadata.jsonl")
    card = "---\nconfigs:\n- config_name: one\n  data_files: ['metadata.jsonl', 'img/*']\n---\n"
    Path("data/README.md").write_text(card)
    assert list(map(seen, tasks(path="data", subset="one"))) == ["[A]What?"]


def test_an_image_folder_in_an_archive():
    Path("set").mkdir()
    with zipfile.ZipFile("set/train.zip", "w") as archive:
        archive.writestr("a.png", A)
        archive.writestr("metadata.jsonl", json.dumps(ROW | {"file_name": "a.png"}))
    assert list(map(seen, tasks(path="set"))) == ["[A]What?"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What does docker run <image> do?", "image": "ghcr.io/a/b:1.2"},
        {"prompt": "Fix it.", "file_name": "rows.jsonl"},
        {"prompt": "Is <video> or <image> a tag?", "file_name": "src/main.py", "out": "plot.png"},
        {"prompt": "Which?", "image": 3, "images": []},
        {"prompt": "Fix:\n<video>\n<source src=a.mp4>"},
        {"prompt": "Which tag plays a song?\n<audio>\n<sound>"},
        {"prompt": "<image> is an SVG element. What gives its source?"},
        {"prompt": "usage: docker run\n<image> [command]", "image": "data:latest"},
        {"prompt": "Embed it in a <video> tag.", "video": "dQw4w9WgXcQ"},
        {"prompt": "Fix it.", "file_names": ["main.py", "icon.png"]},
        {"prompt": '[{"type": "image", "src": "a"}, {"type": "button"}]'},
    ],
)
def test_a_text_dataset_stays_text(row):
    (task,) = load([row | {"answer": "1"}])
    assert {"prompt": task.prompt, **task.data} == row | {"answer": "1"}


def test_a_few_rows_that_look_like_media_do_not_make_a_text_dataset_an_error():
    rows = [
        {"prompt": "Which tag embeds a film? <video>", "file_name": "logo.png"},
        {"prompt": "<image>\nWhat does this element lack?", "file_name": "jingle.mp3"},
        {"prompt": "Fix it.", "file_name": "main.py"},
    ]
    found = load([row | {"answer": "1"} for row in rows])
    assert [(task.prompt, task.data["file_name"]) for task in found] == [
        tuple(row.values()) for row in rows
    ]


def test_a_column_that_names_only_missing_pictures_is_refused_unless_a_template_shows_it():
    rows = [ROW | {"file_name": name} for name in ("x.png", "y.png")]
    with pytest.raises(gh.UsageError, match=r"line 1: the picture 'x\.png' is missing"):
        load(rows)
    assert load(rows, prompt="Type of {file_name}?")[0].prompt == "Type of x.png?"


def test_an_id_or_an_answer_may_be_a_pictures_path():
    (task,) = load([ROW | {"id": "img/a.png", "image": "img/a.png", "answer": "img/b.png"}])
    assert (seen(task), task.id, task.answer) == ("[A]What?", "img/a.png", "img/b.png")


def test_no_error_advises_to_hide_the_other_rows_pictures():
    with pytest.raises(gh.UsageError, match=r"line 2: .* has no picture for it\.$"):
        load([ROW | {"images": ["img/a.png"]}, ROW | {"prompt": "Is <image> red?"}])


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_version_takes_for_text_what_it_did_and_refuses_pictures(version):
    data = {"answer": "R0lGODlh", "file_name": "img/a.png", "scan": "img/b.png", "audio": "a.wav"}
    rows = [{"prompt": "<image>\nWhat?"} | data]
    for (task,) in (load(rows, version=version), tasks(rows=rows, version=version)):
        assert (task.prompt, task.data) == ("<image>\nWhat?", data)
    for columns in ({"image": "img/a.png"}, {"extra": {"scan": uri(A)}}, {"videos": ["a.mp4"]}):
        with pytest.raises(gh.UsageError, match=r"line 1: .* only from version 3"):
            load([ROW | columns], version=version)


def test_an_empty_column_of_pictures_keeps_its_place_in_the_digest_of_the_tasks():
    rows = [{"image": None} | ROW]
    assert tasks(rows=as_dataset(rows, datasets.Image())).fingerprint == load(rows).fingerprint


@pytest.mark.parametrize(
    ("suffix", "columns", "error"),
    [
        (".csv", {"image": "img/c.png"}, "'img/c.png' is missing: no file .*data/img/c.png"),
        (".csv", {"image": "img/a.pgn"}, "other rows have a picture in 'image', but 'img/a.pgn'"),
        (".csv", {"image": "https://example.com/1"}, "is a URL, and none is fetched"),
        (".csv", {"image": "img/../../a.png"}, "outside the data's folder"),
        (".csv", {"image": "/pictures/a.png"}, "outside the data's folder"),
        (".csv", {"image": "data:image/png;base64,A"}, "not valid base64"),
        (".csv", {"prompt": "<image><image>", "image": "img/b.png"}, "2 <image> .* 1 picture"),
        (".csv", {"prompt": "Is <image> red?"}, "an <image> marker, but the row has no picture"),
        (
            ".csv",
            {"prompt": "<video>Is it long?"},
            "<video>, and audio and video are not supported",
        ),
        (".csv", {"prompt": "<audio><image>", "image": "img/a.png"}, "<audio>, and audio"),
        (".csv", {"image": "clip.mp4"}, "audio and video are not supported"),
        (".csv", {"Image URL": "https://example.com/1"}, "pictures in 'Image URL'"),
        (".csv", {"scan": "img/b.png"}, "env.images=scan, or .* env.ignore=scan"),
        (".jsonl", {"image": "img/a.png", "mask": uri(B)}, "env.ignore=mask"),
        (".jsonl", {"image": "img/a.png", "images": ["img/b.png"]}, "env.ignore=images"),
        (".jsonl", {"extra": {"scan": uri(B)}}, "env.ignore=extra"),
        (".jsonl", {"image": [[0, 255], [255, 0]]}, "a picture is a PIL image, bytes or a path"),
        (".jsonl", {"videos": ["a.mp4"]}, "'videos' holds audio or video.*env.ignore=videos"),
        (".jsonl", {"file_name": "a.wav"}, "audio and video are not supported"),
        (".jsonl", {"prompt": [user(EMPTY, "?")]}, "1 <image> .* 0 picture"),
        (".jsonl", {"prompt": [user({"type": "input_audio"})]}, "audio and video are not"),
        (".jsonl", {"prompt": [user(EMPTY, {"type": "video"})]}, "audio and video are not"),
        (".jsonl", {"prompt": [user("?") | {"images": [uri(A)]}]}, "outside its image parts"),
        (
            ".jsonl",
            {"prompt": [user("?"), user({"image": uri(A)}, role="assistant"), user("?")]},
            "an assistant message cannot have a picture",
        ),
        (".parquet", {"speech": {"bytes": WAV, "path": None}}, "'speech' holds audio or video"),
        (".parquet", {"blob": B}, "env.images=blob"),
    ],
)
def test_a_bad_row_is_refused_at_load_with_its_place(suffix, columns, error):
    with pytest.raises(gh.UsageError, match=rf"rows\{suffix}, (line|row) [23]: .*{error}"):
        load([ROW | {"image": "img/a.png"}, ROW | columns], suffix)


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "Is <image> red?", "images": []},
        {"problem": "<image>\nIs it red?", "image": "000123"},
        {"problem": "Is it red? <image>"},
    ],
)
def test_a_marker_is_refused_in_a_file_without_any_picture_unless_it_is_declared_text(row):
    with pytest.raises(gh.UsageError, match=r"line 1: .* has no picture.*env\.ignore=images"):
        load([row | {"answer": "1"}])
    assert load([row | {"answer": "1"}], ignore="images")[0].prompt == row["problem"]


def test_a_column_that_no_row_has_is_refused():
    with pytest.raises(gh.UsageError, match=r"env\.images is 'foto', but no row has"):
        load([ROW], images="foto")


def test_an_accent_in_a_path_may_be_written_as_macos_does():
    Path("data/img/a.png").rename("data/caf\u00e9.png")
    assert seen(load([ROW | {"image": "cafe\u0301.png"}])[0]) == "[A]What?"


def test_a_dataset_from_the_hub_may_name_only_its_own_downloads(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path.cwd() / "cache"))
    own = Path.cwd() / "cache/datasets--a--b/snapshots/c/train/a.png"
    own.parent.mkdir(parents=True)
    own.write_bytes(A)
    folder = cache_folder("a/b", "c")
    assert folder.find(str(own)) == folder.find("train/a.png") == own
    with pytest.raises(ValueError, match="outside the data's folder"):
        folder.find(str(Path.cwd() / "data/img/a.png"))


def test_a_link_in_the_folder_allows_the_pictures_that_it_leads_to():
    rows = [ROW | {"image": path} for path in ("../img/a.png", str(Path.cwd() / "data/img/b.png"))]
    name = write(rows, "data/labels/rows.csv")
    with pytest.raises(gh.UsageError, match=r"ln -s \S*data/img \S*data/labels"):
        tasks(path=name)
    Path("data/labels/img").symlink_to(Path.cwd() / "data/img")
    assert list(map(seen, tasks(path=name))) == ["[A]What?", "[B]What?"]


def test_a_damaged_picture_fails_only_its_own_episode():
    Path("data/img/b.png").write_bytes(B[:100])
    rows = [ROW | {"id": name, "image": f"img/{name}.png"} for name in "ab"]
    settings = {"env.path": write(rows, "data/rows.csv"), "env.held_out": 1}
    whole, damaged = gh.evaluate("dataset", solve=True, settings=settings).episodes
    assert (whole.reward, damaged.task.id) == (1, "b")
    assert "b.png" in damaged.error and "damaged" in damaged.error


def test_a_damaged_picture_without_a_path_is_named_by_its_row():
    path = write([ROW | {"image": data} for data in (A, B[:100])], "data/rows.parquet")
    settings = {"env.path": path, "env.held_out": 1}
    _, damaged = gh.evaluate("dataset", solve=True, settings=settings).episodes
    assert "rows.parquet, row 2: the image file is damaged" in damaged.error


def test_the_same_text_with_another_picture_is_another_task():
    rows = [ROW | {"image": png(picture(seed))} for seed in range(200)]
    train, held_out = (tasks(split, rows=rows, held_out=0.25) for split in ("train", "eval"))
    ids = {task.id for task in (*train, *held_out)}
    assert 30 < len(held_out) < 70 and len(ids) == 200 and not any("-" in id for id in ids)
    moved = tasks(path=write(rows[::-1], "data/rows.parquet"), held_out=0.25)
    assert {task.id for task in moved} == {task.id for task in held_out}


def test_a_copy_of_an_evaluation_picture_is_left_out_of_training():
    Path("data/copy.png").write_bytes(A)
    test = write([ROW | {"image": "copy.png"}], "data/test.csv")
    train = write([ROW | {"image": f"img/{name}.png"} for name in "ab"], "data/train.csv")
    assert list(map(seen, tasks("train", path=train, eval_path=test))) == ["[B]What?"]


def test_the_fingerprint_follows_the_pictures_and_not_their_folder():
    before = load([ROW | {"image": "img/a.png"}]).fingerprint
    Path("data").rename("moved")
    assert tasks(path="moved/rows.jsonl").fingerprint == before
    Path("moved/img/a.png").write_bytes(B)
    assert tasks(path="moved/rows.jsonl").fingerprint != before


@pytest.mark.parametrize("source", ["parquet", "jsonl", "files", "dataset", "bytes", "opened"])
def test_loading_decodes_no_picture_and_keeps_none_in_memory(source, monkeypatch):
    pictures = [png(picture(seed, 100, 100)) for seed in range(150)]
    rows = [ROW | {"image": data} for data in pictures]
    if source == "parquet":
        options = {"path": write(rows, "rows.parquet")}
    elif source == "jsonl":
        options = {"path": write([ROW | {"image": uri(data)} for data in pictures], "rows.jsonl")}
    elif source == "files":
        for number, data in enumerate(pictures):
            Path(f"{number}.png").write_bytes(data)
        options = {"path": write([ROW | {"image": f"{n}.png"} for n in range(150)], "rows.csv")}
    elif source == "dataset":
        options = {"rows": as_dataset(rows, datasets.Image())}
    elif source == "opened":
        options = {"rows": [ROW | {"image": lazily_opened(data)} for data in pictures]}
    else:
        options = {"rows": rows}
    tasks(rows=[ROW])
    monkeypatch.setattr(limits, "BATCH_BYTES", 100_000)
    decoded = []
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", decoded.append)
    tracemalloc.start()
    found = tasks(**options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(found), decoded) == (150, [])
    assert peak < sum(map(len, pictures)) / 4


def test_a_trl_reward_gets_pil_images_in_its_prompts_and_columns():
    calls = []

    def reward(prompts, completions, image, **columns):
        calls.append((prompts[0][0]["content"], completions[0], image[0]))
        return [1.0] * len(completions)

    rows = as_dataset(MIXED[:2], datasets.Image())
    gh.evaluate(rows, solve=True, rewards=[reward], settings={"env.held_out": 1})
    parts = [{"type": "image", "image": picture(0)}, {"type": "text", "text": "What?"}]
    reply = [{"role": "assistant", "content": "007"}]
    assert (
        len(calls) == 2 and ("What?", reply, None) in calls and (parts, reply, picture(0)) in calls
    )
