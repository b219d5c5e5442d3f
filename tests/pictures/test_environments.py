"""The bundled environments that show pictures."""

import io

import PIL.Image
import pytest
from gymnasium.utils.env_checker import check_env

import grpohub as gh
from grpohub_svg.figures import Figure, drawn

RED_CIRCLE = gh.Task("t", "?", data={"scene": "a red circle", "figures": [["red", "circle"]]})
RIGHT, WRONG = (drawn([Figure(colour, "circle")]) for colour in ("red", "blue"))
BROKEN = "<svg><circle"
MARKS = {"1f6feb": "@", "46b361": "G", "3f4650": "#", "e5534b": "X", "ffffff": "."}


def shown(message):
    (part,) = (part for part in message["content"] if part["type"] == "image")
    return PIL.Image.open(io.BytesIO(part["image"])).convert("RGB")


def as_map(image):
    centres = range(16, image.width, 32)
    rows = ([MARKS[bytes(image.getpixel((x, y))).hex()] for x in centres] for y in centres)
    return "\n".join(map(" ".join, rows))


def test_each_picture_of_the_grid_shows_what_the_map_says():
    envs = [gh.make("gridworld", view=view, size=6, walls=0.2) for view in ("image", "map")]
    for number in range(4):
        replies = ["hm", "down", "left", "up", "right"]
        seen, told = (gh.play(env, env.tasks("eval")[number], replies) for env in envs)
        assert seen.step_rewards == told.step_rewards
        for picture, text in zip(seen.messages[::2], told.messages[::2], strict=True):
            assert text["content"].endswith(as_map(shown(picture)))
        assert seen.messages[2]["content"][0]["text"].startswith("Answer with one word")


@pytest.mark.filterwarnings("ignore:.*(spec|space|render)")
@pytest.mark.parametrize(
    ("name", "options"), [("gridworld", {"view": "image"}), ("svg", {"revisions": 2})]
)
def test_they_keep_gymnasiums_contract(name, options):
    check_env(gh.make(name, **options))


def revise(*replies, revisions=2):
    env = gh.make("svg", revisions=revisions)
    env.rewards = {"env": 1.0}
    return gh.play(env, RED_CIRCLE, replies)


def test_the_model_sees_each_of_its_drawings():
    episode = revise(WRONG, RIGHT, WRONG)
    centres = [shown(message).getpixel((112, 112)) for message in episode.messages[2::2]]
    assert centres == [(0, 0, 255), (255, 0, 0)]
    assert (episode.stop, episode.turn_limit, episode.metrics["revisions"]) == ("terminated", 3, 2)


@pytest.mark.parametrize(
    ("replies", "rewards", "attachment"),
    [
        ([WRONG, WRONG, RIGHT], [0, 0, 1], "drawing"),
        ([RIGHT, RIGHT, WRONG], [0, 0, 0], "drawing"),
        ([RIGHT, "Good.", WRONG], [0, 1], "drawing"),
        (["Hm.", BROKEN, RIGHT], [0, 0, 1], "drawing"),
        ([RIGHT, BROKEN, "Good."], [0, 0, 0], "failure"),
        # The script runs out, as a limit on turns or context would end the episode.
        ([RIGHT], [0, 1], "drawing"),
    ],
)
def test_only_the_last_drawing_is_scored(replies, rewards, attachment):
    episode = revise(*replies)
    assert (episode.step_rewards, list(episode.attachments)) == (rewards, [attachment])
    assert episode.metrics["pixels"] == episode.reward == sum(rewards)


def test_a_failed_drawing_gets_its_reason_in_place_of_a_picture():
    assert "the <svg> is never closed" in revise(RIGHT, BROKEN).messages[-1]["content"]


def test_solve_draws_and_then_keeps_its_drawing():
    settings = {"env.revisions": 3, "eval.tasks": 2, "eval.draws": 1, "default_rewards": False}
    found = gh.evaluate("svg", solve=True, rewards={"env": 1}, settings=settings)
    assert [episode.step_rewards for episode in found.episodes] == [[0, 1]] * 2
