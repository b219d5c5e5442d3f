import io
import shlex

import pytest

import calculator
import grpohub as gh


@pytest.fixture
def play(cli, monkeypatch):
    def run(typed, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return cli("play", *arguments)

    return run


def test_a_person_sees_observations_and_rewards(play):
    env = gh.make("gridworld")
    env.reset(options={"task": env.tasks("eval")[3]})
    moves = []
    while not moves or not env.step(moves[-1])[2]:
        moves.append(env.solve())
    shown = play("\n".join(["what?", *moves]), "gridworld", "--task", "eval-3").out
    for part in ("Goal: ", "step reward -0.1", "You reached the goal.", "terminated", "success"):
        assert part in shown


def test_an_equals_sign_is_part_of_the_name_and_gives_no_weight(play):
    assert "unknown environment 'gridworld=2'" in play("", "gridworld=2").err


def test_tool_calls_are_typed_short_and_nothing_is_run(play):
    env = f"{calculator.__file__}:Calculator"
    shown = play('add([1, \\\n2], note="é")\nsubmit(3)\n', env, "--task", "1").out
    assert '{"sum":3,"note":"é"}' in shown and "step reward +1" in shown
    retyped = play("submit(int('3'))\nsubmit(3)\n", env, "--task", "1").out
    assert retyped.index("cannot be read") < retyped.index("step reward +1")


def test_giving_up_is_scored_and_a_wrong_task_is_refused(play):
    assert "max_turns" in play("", "reverse-text").out
    refused = play("", f"{calculator.__file__}:Calculator", "--task", "x")
    assert (refused.code, "ids look like '0'" in refused.err) == (2, True)


def test_sft_offers_a_next_command_that_goes_on_from_it(cli, llama):
    quick = ["--steps", 1, "--set", "eval.tasks=1"]
    warm = cli("sft", "gridworld", "--model", llama, "--set", "env.size=3", *quick)
    _, *arguments = shlex.split(warm.out.splitlines()[-1])
    assert ("loss" in warm.err, "env.size=3" in arguments) == (True, True)
    assert cli(*arguments, *quick).code == 0
