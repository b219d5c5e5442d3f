"""`check`, `compare` and a resume know a picture by its content."""

import itertools
import uuid
from pathlib import Path

import pytest

import grpohub as gh
from grpohub.app.task_digests import tasks_record
from grpohub.rollout.tasks import Split
from pictures.shapes import FIRST_SEEDS, Look
from vision import picture, png, user


def as_file(image):
    image.save(path := f"{uuid.uuid4()}.png")
    return path


class Quiz(gh.SingleTurnEnv):
    rewards = {"exact-match": 1.0}

    def tasks(self, split):
        seeds = range(FIRST_SEEDS[split], FIRST_SEEDS[split] + 8)
        return [self.task_of(f"{split}-{n}", n, "bcde"[n % 4]) for n in seeds]

    def task_of(self, name, seed, answer):
        return gh.Task(name, [user(picture(seed), "Which?")], answer)


class Drawn(Quiz):
    def task_of(self, name, seed, answer):
        return gh.Task(name, "Which?", answer, {"seed": seed})

    def reset(self, *, seed=None, options=None):
        prompt, info = super().reset(seed=seed, options=options)
        return [user(picture(self.task.data["seed"]), prompt)], info


@pytest.mark.parametrize("env", [Quiz, Drawn])
def test_tasks_with_one_text_and_other_pictures_pass_the_check(env):
    assert gh.check(env).findings == []


def test_the_same_picture_in_both_splits_is_found():
    class Leaky(Quiz):
        def task_of(self, name, seed, answer):
            return super().task_of(name, seed % 100, answer)

    with pytest.raises(AssertionError, match="eval-in-train: 8 of 8"):
        gh.check(Leaky)


def test_a_picture_that_changes_between_runs_is_found():
    seeds = itertools.count()

    class Restless(Quiz):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed, options=options)
            return [user(picture(next(seeds)), "Which?")], {}

    with pytest.raises(AssertionError, match="not-repeatable"):
        gh.check(Restless)


def test_a_damaged_picture_is_a_finding_that_names_its_task():
    class Damaged(Quiz):
        def task_of(self, name, seed, answer):
            data = png(picture(seed))
            return gh.Task(name, [user(data[:200] if seed == 106 else data, "Which?")], answer)

    with pytest.raises(AssertionError, match=r"bad-picture.*\n.*task 'eval-106': .* is damaged"):
        gh.check(Damaged)


@pytest.mark.parametrize("form", [lambda image: image, png, as_file], ids=["PIL", "bytes", "path"])
def test_a_resume_knows_a_prompts_picture_by_its_content(form):
    def record(seed):
        class Given(gh.SingleTurnEnv):
            def tasks(self, split):
                part = {"type": "image", "image": form(picture(seed))}
                return [gh.Task("1", [{"role": "user", "content": [part]}])]

        return tasks_record(Given(), "train", Split(Given(), "train"))

    assert record(0).matches(record(0))
    assert not record(0).matches(record(1))


def test_a_resume_knows_a_picture_in_the_data_unless_the_run_is_older_than_that():
    def record(seed):
        class Given(gh.SingleTurnEnv):
            def tasks(self, split):
                return [gh.Task("1", "Look.", data={"image": picture(seed)})]

        return tasks_record(Given(), "train", Split(Given(), "train"))

    assert not record(0).matches(record(1))
    assert record(0).model_copy(update={"images": None}).matches(record(1))


@pytest.mark.long
def test_compare_pairs_tasks_that_differ_only_by_their_pictures(vision_folder_of, cli, read_lines):
    look = f"{Path(__file__).with_name('shapes.py')}:Look"
    models = [f"--model={vision_folder_of(name)}" for name in ("smolvlm", "qwen3-vl")]
    result = cli("compare", look, *models, "--set=sampling.max_tokens=4", "--out=saved")
    assert result.code == 0, result.err
    shown = [
        [line["messages"][0]["content"][1]["path"] for line in read_lines(file)]
        for file in sorted(Path("saved").glob("?/episodes.jsonl"))
    ]
    assert shown[0] == shown[1]
    assert len(set(shown[0])) == Look.count
