from pathlib import Path

import pytest

import grpohub as gh

FILE = Path(__file__).parents[2] / "plugins/countdown/grpohub_countdown.py"
TASK = gh.Task("1", "?", data={"numbers": [2, 3, 4], "target": 14})


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("2 + 3 * 4", 1),
        ("(3 + 4) * 2 = 14", 1),
        ("2 * 3 * 4", 0.15),
        ("14", 0),
        ("2 * 3 + 4 + 4", 0),
        ("4 / (3 - 3)", 0),
        ("2 ** 3 ** 4", 0),
        ("open('ran', 'w')", 0),
        ("\x00", 0),
        ("(" * 150, 0),
        ("", 0),
    ],
)
def test_the_reward_parses_and_never_runs_the_reply(reply, expected):
    episode = gh.Episode(TASK, [{"role": "assistant", "content": reply}])
    assert gh.get_reward(f"{FILE}:reaches_target")(episode) == pytest.approx(expected)
    assert not Path("ran").exists()


def test_its_splits_share_no_numbers():
    env = gh.make(f"{FILE}:Countdown")
    train, held_out = ({str(t.data["numbers"]) for t in env.tasks(s)} for s in ("train", "eval"))
    assert held_out and not train & held_out
