import pytest
from gymnasium.utils.env_checker import check_env

import grpohub as gh
from grpohub_svg.env import Svg
from grpohub_svg.figures import COLOURS, SHAPES, Figure, drawn

RED_CIRCLE = gh.Task("t", "?", data={"scene": "a red circle", "figures": [["red", "circle"]]})


def step(reply, task=RED_CIRCLE, **options):
    env = gh.make("svg", **options)
    env.reset(options={"task": task})
    return env, *env.step(reply)


@pytest.mark.filterwarnings("ignore:.*render")
def test_it_keeps_gymnasiums_contract():
    check_env(Svg())


@pytest.mark.parametrize("level", ["shape", "layout", "scene"])
def test_evaluation_scenes_are_held_out(level):
    train, held_out = (gh.make("svg", level=level).tasks(s)[:500] for s in ("train", "eval"))
    assert len(held_out) >= 10
    assert not {t.data["scene"] for t in train} & {t.data["scene"] for t in held_out}
    pairs = [
        {tuple(f[:2]) for t in tasks for f in t.data["figures"]} for tasks in (train, held_out)
    ]
    assert not pairs[0] & pairs[1]


@pytest.mark.parametrize(
    "options", [{}, {"level": "layout", "figures": 4, "reasoning": True}, {"size": 64}], ids=str
)
def test_solve_is_right_by_pixels(options):
    settings = {f"env.{key}": value for key, value in options.items()} | {"eval.tasks": 10}
    scores = gh.evaluate("svg", solve=True, rewards={"env": 1, "legibility": 0}, settings=settings)
    assert (scores.reward, scores.metrics) == (1, {"rendered": 1, "pixels": 1})
    assert scores.rewards["legibility"] == (
        pytest.approx(1, 0.05) if "reasoning" in options else None
    )


def test_the_pixel_check_takes_only_the_right_colour_and_shape():
    every = [Figure(colour, shape) for colour in COLOURS for shape in SHAPES]
    for wanted in (Figure("red", shape) for shape in SHAPES):
        task = gh.Task("t", "?", data={"figures": [wanted]})
        near = [f for f in every if f.colour == "red" or f.shape == wanted.shape]
        assert [f for f in near if step(drawn([f]), task)[2]] == [wanted]


def test_the_pixel_check_takes_any_size_but_minds_places_and_clutter():
    assert step('<svg><circle cx="20" cy="70" r="12" fill="#e11" stroke="black"/></svg>')[2] == 1
    assert step('<svg><ellipse cx="50" cy="50" rx="40" ry="15" fill="red"/></svg>')[2] == 0
    red, blue = Figure("red", "circle", "top left"), Figure("blue", "star", "bottom left")
    task = gh.Task("t", "?", data={"figures": [red, blue]})
    assert step(drawn([red, blue._replace(place="top right")]), task)[2] == 0.5
    clutter = [Figure("green", "square", "top right"), Figure("black", "square", "bottom left")]
    assert step(drawn([red, *clutter]))[2] == 0


def test_a_failed_drawing_has_its_reason_and_no_picture_for_the_judge():
    env, _, reward, ended, _, info = step("<svg><text>a red circle</text></svg>")
    assert (reward, ended, info) == (0, True, {"failure": "the element <text> is not allowed"})
    assert env.attachments == {"failure": (info["failure"].encode(), "text/plain")}


def test_the_pictures_are_saved_with_the_run(llama, read_lines):
    settings = {"eval.every": 0, "default_rewards": False, "rewards.env.weight": 1}
    run = gh.sft("svg", model=llama, steps=1, settings=settings, quiet=True).path
    saved = read_lines(run / "episodes/step-000001.jsonl")[0]["attachments"]["drawing"]
    assert (run / saved["path"]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("colour", "fill"),
    [
        ("green", "#4CAF50"),
        ("blue", "#3498db"),
        ("purple", "#9b59b6"),
        ("gray", "#ccc"),
        ("brown", "brown"),
    ],
)
def test_the_pixel_check_takes_other_shades(colour, fill):
    task = gh.Task("t", "?", data={"figures": [[colour, "circle"]]})
    assert step(drawn([Figure(fill, "circle")]).replace("saddle", ""), task)[2] == 1
