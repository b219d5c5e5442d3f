"""The pictures of conversations."""

import json
import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

import grpohub as gh
from grpohub.tools.report import transcripts
from grpohub.types.episode import Attachment
from report.run_folders import HOSTILE, new_run, reply, write_group
from vision import picture, png, user

WIDTHS = "images => images.map(image => image.naturalWidth)"


def looking(*messages, task="1", **fields):
    answer = {"role": "assistant", "content": "Seen."}
    conversation = [each for message in messages for each in (message, answer)]
    return gh.Episode(gh.Task(task, "?"), conversation, reward=0.0, **fields)


def test_each_picture_is_in_its_place_and_in_the_file_once(report):
    first, later = png(picture(0, 30, 20)), png(picture(1, 1024, 40))
    messages = user("Before", first, "after"), user(later, first)
    write_group([looking(*messages, attachments={"last": Attachment(later, "image/png")})] * 3)
    page = report("run")
    pieces = page.locator(".prompt .message :is(pre, img)")
    shown = pieces.evaluate_all("all => all.map(e => e.naturalWidth ?? e.textContent)")
    assert shown == ["Before", 30, "after"]
    assert page.locator(".episode .message img").evaluate_all(WIDTHS) == [512, 30] * 3
    sources = set(page.locator("img").evaluate_all("images => images.map(image => image.src)"))
    assert [Path("page.html").read_text().count(source) for source in sources] == [1, 1]
    page.fill("#words", "base64")
    assert page.locator(".episode").count() == 0


def test_a_strip_shows_distinct_pictures_with_each_groups_best_and_worst(report):
    def drawing(seed, reward, task):
        attachments = {"drawing": Attachment(png(picture(seed, 8, 8)), "image/png")}
        return reply("Drawn.", reward, task, attachments=attachments)

    alike = [[drawing(task, 0.5, f"t{task}")] * 8 for task in range(4)]
    alike[0] = [alike[0][0], drawing(4, 0.5, "t0"), *alike[0][2:]]
    rewards = [3, 0, 7, 1, 2, 4, 5, 6]
    varied = [[drawing(10 * task + r, r, f"t{task}") for r in rewards] for task in range(6)]
    with new_run() as folder:
        for step, groups in ((1, alike), (2, varied)):
            folder.add_episodes(step, [("env", g) for g in groups], [[{}] * 8] * len(groups))
    page = report("run")
    first, second = page.locator(".strip").all()
    sources = first.locator("img").evaluate_all("images => images.map(image => image.src)")
    assert len(sources) == len(set(sources)) == 5
    assert first.locator("figcaption").first.inner_text() == "reward 0.5\nstep 1\nt0\nin 7 episodes"
    extremes = {f"reward {r}\nstep 2\nt{task}" for r in (0, 7) for task in range(6)}
    runners_up = {f"reward 6\nstep 2\nt{task}" for task in range(4)}
    assert set(second.locator("figcaption").all_inner_texts()) == extremes | runners_up
    assert "and 32 other pictures" in second.inner_text()

    figure = second.locator("figure").first
    left = figure.bounding_box()["x"]
    second.locator("figure").last.scroll_into_view_if_needed()
    assert figure.bounding_box()["x"] < left
    expect(second.get_by_role("button", name="Step 2")).to_be_in_viewport(ratio=1)


def test_held_out_tasks_with_one_id_and_text_are_told_apart_by_their_pictures(report):
    with new_run() as folder:
        groups = [("env", [looking(user(picture(0, width), "Which?"))]) for width in (20, 30)]
        folder.add_evaluation(0, groups)
        folder.add_evaluation(1, groups)
    assert report("run").locator(".task > summary img").evaluate_all(WIDTHS) == [20, 30]


@pytest.mark.parametrize(
    "name",
    ["../private.png", "attachments/link.png", "attachments/pipe", "attachments/cut.png", "\0", 3],
)
def test_a_picture_that_is_no_whole_file_of_the_run_is_only_named(report, name):
    write_group([looking(user(picture(0), HOSTILE))])
    picture(1).save("private.png")
    Path("run/attachments/link.png").symlink_to(Path("private.png").resolve())
    Path("run/attachments/cut.png").write_bytes(png(picture(1))[:200])
    os.mkfifo("run/attachments/pipe")
    file = Path("run/episodes/step-000001.jsonl")
    line = json.loads(file.read_text())
    line["messages"][0]["content"][0]["path"] = name
    file.write_text(json.dumps(line) + "\n")
    page = report("run")
    assert page.locator("img").count() == 0
    assert page.locator(".prompt pre").all_inner_texts() == [transcripts.MISSING_PICTURE, HOSTILE]
    assert "1 pictures of conversations are missing or damaged" in page.text_content("body")


def test_a_linked_folder_of_attachments_shows_only_the_files_that_a_run_wrote(report):
    write_group([looking(user(picture(0), picture(1)))])
    Path("run/attachments").rename("disk")
    Path("run/attachments").symlink_to(Path("disk").resolve())
    file = Path("run/episodes/step-000001.jsonl")
    line = json.loads(file.read_text())
    line["messages"][0]["content"][1]["path"] = "attachments/private.png"
    file.write_text(json.dumps(line) + "\n")
    picture(1, 40).save("disk/private.png")
    assert report("run").locator("img").evaluate_all(WIDTHS) == [32]


def test_one_episode_with_many_pictures_cannot_overfill_the_file(report, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_BYTES_WITH_PICTURES", 100_000)
    write_group([looking(user(*(picture(seed, 200, 200) for seed in range(40))))])
    page = report("run")
    shown = page.locator("img").count()
    assert shown > 0
    assert len(page.text_content("#data")) < 150_000
    assert f"{40 - shown} pictures did not fit" in page.text_content("body")
