"""The bundled environments that show pictures."""

import io
from pathlib import Path

import gymnasium
import numpy as np
import PIL.Image
import pytest
from gymnasium.utils.env_checker import check_env

import grpohub as gh
from grpohub_svg.figures import Figure, drawn
from vision import picture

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
        for image, text in zip(seen.messages[::2], told.messages[::2], strict=True):
            assert text["content"].endswith(as_map(shown(image)))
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


class Screen(gymnasium.Env):
    """Each step shows the next random picture."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 255, (24, 32, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array(picture(0)), {}

    def step(self, action):
        self.steps += 1
        return np.array(picture(self.steps)), 0.0, False, False, {}


def test_a_gym_environments_screen_is_shown_as_a_picture(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Screen-v0", Screen)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env = gh.make("gym:Screen-v0")
    episode = gh.play(env, env.tasks("eval")[0], ["1"])
    assert [shown(message) for message in episode.messages[::2]] == [picture(0), picture(1)]
    assert "Answer with one action" in episode.messages[0]["content"][0]["text"]


def test_a_gym_adapter_may_give_parts():
    Path("pole.py").write_text(
        "import PIL.Image, grpohub_gym\n"
        "class Pole(grpohub_gym.TextAdapter):\n"
        "    def describe(self, observation):\n"
        "        return [{'type': 'image', 'image': PIL.Image.new('RGB', (8, 8), 'red')}]\n"
    )
    env = gh.make("gym:CartPole-v1", adapter="pole.py:Pole")
    episode = gh.play(env, env.tasks("eval")[0], ["1"])
    assert [shown(m).getpixel((0, 0)) for m in episode.messages[::2]] == [(255, 0, 0)] * 2


def test_saying_that_a_drawing_is_done_does_not_make_its_plan_legible():
    plans = ("zq#x 9$kk@ vvvvvv", "I will draw a red circle.")

    garbled, plain = (revise(plan + RIGHT, "It is done.") for plan in plans)

    legibility = gh.get_reward("legibility", before="<svg")
    assert legibility(garbled) < 0.5 < legibility(plain)
