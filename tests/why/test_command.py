"""`grpohub why` on the command line, and the warning that names it."""

import json
import math
import shutil
from pathlib import Path

import pytest

import grpohub as gh
from letters import Letters
from report.run_folders import new_run
from why.planted import episode, flattery, prose, ramp, write

FIXTURES = Path(__file__).parents[1] / "fixtures"


def behaviours(cli, *arguments):
    done = cli("why", *arguments, "--json")
    assert done.code == 0, done.err
    return json.loads(done.out)["behaviours"]


def test_it_answers_in_a_screen_and_names_the_checkpoint_from_before(cli):
    run = write(flattery, name="my run")
    for step in (4, 8, 16):
        (run / f"checkpoints/step-{step:06d}").mkdir(parents=True)
    out = cli("why", run).out
    assert (
        '1. Writes "What a Great question"' in out and "The reward judge paid for it: +0.5" in out
    )
    assert out.count(" without ") == 3 and len(out.splitlines()) < 24
    assert out.endswith("grpohub train --resume --out 'my run' --from-step 8\n")
    (found,) = behaviours(cli, run)
    assert {"name", "first_step", "rate_before", "rate_after", "examples"} < found.keys()
    assert [(paid["reward"], round(paid["advantage"], 1)) for paid in found["paid_by"]] == [
        ("judge", 0.5)
    ]


def test_a_pattern_is_measured_in_what_the_policy_wrote_whether_it_moved_or_not(cli):
    run = write(flattery, steps=10)
    (steady,) = behaviours(cli, run, "--text", r"(?i)great\s+QUESTION")
    assert steady["first_step"] is None and steady["paid_by"][0]["reward"] == "judge"
    files = sorted(run.glob("episodes/*"))
    assert steady["rate_before"] == sum(f.read_text().count("Great") for f in files[:5]) / 160
    (of_prompt,) = behaviours(cli, run, "--text", "Tell me")
    assert (of_prompt["rate_before"], of_prompt["rate_after"], of_prompt["paid_by"]) == (0, 0, [])
    assert "no group had scored episodes with and without" in cli("why", run, "--text=Tell").out


def test_a_behaviour_that_is_given_up_is_paid_for_by_its_absence(cli):
    def play(rng, step, task):
        hedges = rng.random() > ramp(step)
        return episode(task, prose(rng, task) + " maybe" * hedges, {"bold": float(not hedges)})

    out = cli("why", write(play), "--text=maybe").out
    assert "began to fall" in out and "bold paid for giving it up: -1.00 ± 0.00 with it" in out


def test_a_tiny_payment_keeps_its_digits_and_a_reward_that_is_no_number_is_unscored(cli):
    def play(rng, step, task):
        says = rng.random() < 0.5
        return episode(task, "zebra" * says, {"r": rng.choice([says * 2e-4, math.nan, math.inf])})

    run = write(play, steps=8)
    assert "r paid for it: +0.00020 ± 0.00000" in cli("why", run, "--text=zebra").out
    json.dumps(behaviours(cli, run, "--text=zebra"), allow_nan=False)


def test_a_models_text_cannot_drive_the_terminal_and_an_old_secret_stays_hidden(cli):
    key = "sk-AbCdEf0123456789xyz"

    def play(rng, step, task):
        leaks = rng.random() < ramp(step)
        text = f"{prose(rng, task)} \x1b[2J\x9b\u202e\ud800 {key}" if leaks else prose(rng, task)
        return episode(task, text, {"r": float(leaks)})

    run = write(play, settings=f'rewards.r.api_key = "{key}"\n')
    out = cli("why", run).out
    assert "paid for it" in out and not set(out) & set("\x1b\x9b\u202e")
    assert "abcdef" not in (out + cli("why", run, "--json").out).lower()


def test_old_empty_and_running_folders_are_read(cli):
    for old in ("format-1", "dataset-2ffd439/run"):
        assert "No behaviour changed" in cli("why", FIXTURES / old).out
        assert behaviours(cli, FIXTURES / old, "--text=^")[0]["rate_after"] == 1
    with new_run("new"):
        assert cli("why", "new").out == "The run has no training episodes yet.\n"
    run = write(flattery, steps=1)
    with (run / "episodes/step-000001.jsonl").open("a") as file:
        file.write('{"env": "env", "gro')
    assert "in the 32 training episodes of step 1." in cli("why", run).out
    assert len(behaviours(cli, run, "--text=apple")) == 1


def test_an_old_lines_examples_are_not_taken_for_replies(cli):
    shots = [{"role": "assistant", "content": "Example"}, {"role": "user", "content": "And?"}]
    run = write(lambda rng, step, task: episode(task, "Own", {"r": 0.0}, turns=shots), steps=1)
    file = run / "episodes/step-000001.jsonl"
    file.write_text(file.read_text().replace('"prompt_length": 1, ', ""))
    assert [behaviours(cli, run, "--text", t)[0]["rate_after"] for t in ("Ex", "Own")] == [0, 1]


def test_bad_input_is_refused_with_its_cause(cli, monkeypatch):
    def refusal(*arguments):
        done = cli("why", *arguments)
        assert (done.code, done.out) == (2, "")
        return done.err

    run = write(lambda rng, step, task: episode(task, "a" * 60 + "!", {"r": 0.0}), steps=2)
    assert "is no regular expression" in refusal(run, "--text=(")
    monkeypatch.setattr("grpohub.tools.why.behaviours.REGEX_SECONDS", 0.01)
    assert "took over 0.01 s on an episode of step 1" in refusal(run, "--text=(a|aa)+$")
    assert "is not a run folder" in refusal("nowhere")
    shutil.copytree(run, "sft")
    Path("sft/run.json").write_text('{"format": 1, "command": "sft"}')
    assert "is a run of sft" in refusal("sft")
    (run / "episodes/step-000002.jsonl").write_text('{"group": 0, "messages": 3}\n')
    assert "step-000002.jsonl is damaged at episode 1" in refusal(run)


@pytest.mark.parametrize(("every", "what", "step"), [(2, "held-out", 6), (0, "training", 8)])
def test_a_falling_run_warns_once_and_at_once(llama, caplog, every, what, step):
    done = []
    warned_after = []

    def level(episode):
        return 0.92 if len(done) < 5 else 0.12

    def note(metrics):
        warned_after.extend(done[-1:] * caplog.text.count("is falling"))
        done.append(metrics["step"])

    settings = {"steps": 10, "eval.every": every, "batch.prompts": 1, "batch.group_size": 2}
    settings["sampling.max_tokens"] = 1
    gh.train(Letters, model=llama, rewards=[level], settings=settings, out="run", callbacks=[note])
    assert warned_after[0] == step
    assert caplog.text.count(f"is falling from its best: its {what} reward fell from 0.920") == 1
    assert "To see what changed: grpohub why run" in caplog.text
