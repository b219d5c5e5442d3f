import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import calculator
import countup
import grpohub as gh
from letters import Letters

FILE = Path(__file__).with_name("faulty.py")
ENVS = runpy.run_path(str(FILE))
Sums = ENVS["Sums"]


@pytest.mark.parametrize("env", ENVS["FAULTY"], ids=lambda env: env.__name__)
def test_each_fault_is_named_with_an_example_and_a_fix(env, cli):
    done = cli("check", f"{FILE}:{env.__name__}", "--json")
    verdict = json.loads(done.out)
    faults = {f["name"]: f for f in verdict["findings"] if f["severity"] == "fault"}
    assert faults.keys() - ENVS["ALSO"].get(env.__name__, set()) == {env.fault}, faults
    assert (done.code, verdict["ok"]) == (1, False)
    assert faults[env.fault]["example"] and faults[env.fault]["fix"]
    assert "Traceback" not in done.err


@pytest.mark.parametrize("env", [*ENVS["SOUND"], countup.Countup, calculator.Calculator])
def test_a_sound_environment_raises_no_alarm(env):
    verdict = gh.check(env)
    assert verdict.findings == []
    assert (
        all(score.reward < score.solve for score in verdict.policies) and len(verdict.policies) >= 6
    )


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("reverse-text", {"env.tags": True, "env.unit": "char"}),
        ("gridworld", {}),
        ("gym:FrozenLake-v1", {}),
        ("sec-search", {}),
        ("svg", {"default_rewards": False, "rewards.env.weight": 1}),
        pytest.param("svg", {}, marks=pytest.mark.slow),
    ],
)
def test_the_bundled_environments_pass(env, settings):
    assert gh.check(env, settings=settings).findings == []


def test_doing_the_work_of_every_task_is_no_list_of_answers():
    class Chores(gh.ToolEnv):
        max_turns = 2

        def tasks(self, split):
            return [gh.Task(f"{split}-{n}", f"Do chore {split}-{n}.") for n in range(4)]

        @gh.tool
        def do(self, chore: str) -> None:
            """Do a chore."""
            self.info[chore] = 1

        def on_reply(self, text):
            self.end(self.on_end("terminated"))

        def on_end(self, stop):
            return self.info.get(self.task.id, 0)

        def solve(self):
            return "Done." if self.info else self.write_call("do", chore=self.task.id)

    assert gh.check(Chores).findings == []


def test_without_a_model_it_imports_no_torch():
    code = "import grpohub, sys; grpohub.check('reverse-text'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_coming_near_is_a_warning_and_the_helper_raises_only_on_a_fault():
    class Skewed(Sums):
        def tasks(self, split):
            return [
                gh.Task(t.id, t.prompt, "no" if int(t.id) % 8 else "yes")
                for t in Sums().tasks(split)
            ]

    (finding,) = gh.check(Skewed).findings
    assert (finding.name, finding.severity) == ("constant-answer", "warning")
    with pytest.raises(AssertionError, match=r"(?s)fault list-answers.*example: task.*fix: "):
        gh.check(Sums, rewards=["contains"])


def test_a_number_that_python_reads_and_a_reward_does_not_is_a_warning():
    class Digits(Sums):
        rewards = {
            "own": gh.Reward(lambda e: float(e.reply.isdigit() and int(e.reply) == e.task.answer))
        }

    assert [(f.name, f.severity) for f in gh.check(Digits).findings] == [("odd-number", "warning")]


def test_a_mistake_in_the_command_is_no_fault_of_the_environment(cli):
    assert cli("check", "gym:Nowhere-v0").code == 2
    assert "give --model too" in cli("check", "reverse-text", "--out", "d.jsonl").err


@pytest.mark.parametrize(
    ("score", "verdict", "passes"),
    [
        (lambda e: float(e.reply == str(e.task.answer)), "too hard", 0),
        (lambda e: float(bool(e.completion_ids) or e.reply == str(e.task.answer)), "too easy", 1),
    ],
)
def test_a_model_that_always_fails_or_passes_is_told_so(score, verdict, passes, llama):
    class CustomReward(Sums):
        rewards, defaults = {"own": gh.Reward(score)}, {"sampling.max_tokens": 4}

    found = gh.check(CustomReward, model=llama)
    assert (found.learnability.verdict, found.learnability.varied) == (verdict, 0)
    assert found.learnability.pass_at_1 == found.learnability.pass_at_k == passes
    assert found.learnability.cut_off > 0.8
    assert [finding.severity for finding in found.findings] == ["warning"]


def test_train_filters_on_the_difficulty_that_check_wrote(cli, llama, read_lines):
    name = f"{sys.modules[Letters.__module__].__file__}:Letters"
    done = cli("check", name, "--model", llama, "--out", "d.jsonl")
    assert (done.code, "good. " in done.out) == (0, True), done.out
    rows = sorted(read_lines(Path("d.jsonl")), key=lambda row: row["reward"])
    settings = {"difficulty.file": "d.jsonl", "difficulty.above": rows[-3]["reward"]}
    run = gh.train(Letters, model=llama, steps=1, settings=settings, quiet=True)
    trained_on = {row["task_id"] for row in read_lines(run.path / "episodes/step-000001.jsonl")}
    assert trained_on == {row["task_id"] for row in rows[-2:]}
