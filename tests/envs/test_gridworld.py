import io
import json

import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import grpohub as gh
from grpohub_gridworld.grid import Grid
from grpohub_gridworld.layouts import Layout

ROWS = ["@#G.", "....", "X...", "...."]
TASK = gh.Task("1", "?", data={"rows": ROWS})


def run_replies(moves, **options):
    return gh.play(gh.make("gridworld", **options), TASK, moves.split())


def shortest(rows):
    """By flooding a set of cells, independently of the environment's search."""
    cells = {(r, c): mark for r, row in enumerate(rows) for c, mark in enumerate(row)}
    reached = {cell for cell in cells if cells[cell] == "@"}
    for moves in range(len(cells)):
        if any(cells[cell] == "G" for cell in reached):
            return moves
        near = {(r + a, c + b) for r, c in reached for a, b in ((0, 1), (1, 0), (0, -1), (-1, 0))}
        reached |= {cell for cell in near if cells.get(cell, "#") in ".G"}
    return None


@pytest.mark.filterwarnings("ignore:.*(spec|space)")
def test_the_grid_and_its_text_form_keep_gymnasiums_contract():
    check_env(Grid(Layout(tuple(ROWS)), dense=True))
    check_env(gh.make("gridworld"))


@settings(max_examples=25)
@given(st.integers(3, 12), st.floats(0, 0.4), st.floats(0, 0.2))
def test_every_grid_is_solved_by_a_shortest_path(size, walls, hazards):
    options = {"size": size, "walls": walls, "hazards": min(hazards, 0.59 - walls)}
    found = gh.evaluate("gridworld", solve=True, settings={"env": options, "eval.tasks": 4})
    assert (found.metrics["success"], found.metrics["steps_over_optimum"]) == (1, 0)
    for episode in found.episodes:
        assert len(episode.step_rewards) == shortest(episode.task.data["rows"])
        assert "".join(episode.task.data["rows"]).count("#") == round(walls * size**2)


def test_evaluation_grids_never_appear_in_training():
    env = gh.make("gridworld", size=3)
    train, held_out = (
        {str(t.data) for t in env.tasks(split)[:3000]} for split in ("train", "eval")
    )
    assert len(held_out) > 100 and not train & held_out


def test_rewards_equal_values_worked_by_hand():
    detour = "right hello down right right up"
    assert run_replies(detour).step_rewards == pytest.approx([-0.1, -0.1, 0.23, 0.23, 0.23, 1.23])
    assert run_replies(detour, reward="sparse").step_rewards == [0, -0.1, 0, 0, 0, 1]
    assert run_replies(detour).metrics == {
        "success": 1,
        "hazard": 0,
        "unreadable": 1,
        "steps_over_optimum": 2,
    }
    assert run_replies("down up").step_rewards == pytest.approx([0.23, -0.27])
    assert (
        run_replies("down down up").step_rewards[1:],
        run_replies("down down").metrics["hazard"],
    ) == ([-1], 1)


def test_only_the_first_move_of_a_reply_counts():
    assert run_replies("Down,right,right,up upward").step_rewards == pytest.approx([0.23, -0.1])


def test_views_tell_what_is_there():
    assert run_replies("up").messages[-1]["content"] == "Goal: 2 right. Wall: right."
    assert run_replies("down").messages[-1]["content"] == "Goal: 2 right, 1 up. Hazard: down."
    assert (
        run_replies("down", view="map").messages[-1]["content"]
        == ". # G .\n@ . . .\nX . . .\n. . . ."
    )


@pytest.mark.parametrize("moves", ["down right right up", "down right left right left right"])
def test_a_picture_of_the_path_is_attached_however_it_ends(moves):
    data, media_type = run_replies(moves).attachments["path"]
    picture = Image.open(io.BytesIO(data))
    on_path, off_path = picture.getpixel((32, 48)), picture.getpixel((112, 112))
    assert (media_type, on_path, off_path) == ("image/png", (0x1F, 0x6F, 0xEB), (255, 255, 255))


def test_pictures_are_saved_with_the_run(llama):
    result = gh.train("gridworld", model=llama, steps=1, quiet=True, settings={"eval.every": 0})
    first = json.loads((result.path / "episodes/step-000001.jsonl").read_text().splitlines()[0])
    assert Image.open(result.path / first["attachments"]["path"]["path"]).size == (129, 129)
