import difflib
import re
from pathlib import Path

import pytest

import grpohub as gh
from configs import spec_of
from grpohub.rollout.environments import training_order
from grpohub.tools.check.near_misses import check_near_misses
from grpohub.tools.check.scripted import ScriptRunner

NAMES = ["ash", "birch", "cedar", "elm", "hazel", "larch", "maple", "oak", "pine", "willow"]


class Sorting(gh.SingleTurnEnv):
    def tasks(self, split):
        numbers = range(20) if split == "train" else range(20, 24)
        return [self.sorting_task(n) for n in numbers]

    def sorting_task(self, number):
        words = [NAMES[(number + 3 * step) % 10] + "s" * (number // 10) for step in range(4)]
        return gh.Task(str(number), f"Sort: {', '.join(words)}", " ".join(sorted(words)))


class Doubling(gh.SingleTurnEnv):
    def tasks(self, split):
        numbers = range(100, 120) if split == "train" else range(200, 204)
        return [gh.Task(str(n), f"Double {n}.", 2 * n) for n in numbers]


class Worked(Doubling):
    def solve(self):
        return f"Twice a number is that number added to itself. <answer>{self.task.answer}</answer>"


class Drawing(Doubling):
    def tasks(self, split):
        return [gh.Task(t.id, t.prompt) for t in super().tasks(split)]

    def solve(self):
        return f'<svg> <circle r="{self.task.id}"/> </svg>'


class Drill(gh.Env):
    """Ten questions, each of which pays a tenth."""

    max_turns = 10
    tasks = Doubling.tasks

    def step(self, action):
        self.asked += 1
        return "Again.", (action == self.solve()) / 10, self.asked == 10, False, {}

    def reset(self, *, seed=None, options=None):
        self.asked = 0
        return super().reset(seed=seed, options=options)

    def solve(self):
        return str(self.task.answer)


def findings(env, settings=()):
    spec = spec_of(env, settings=dict(settings))
    order = training_order(spec)
    return list(check_near_misses(ScriptRunner(spec), [order.task(n) for n in range(6)]))


def near_misses(env, **rewards):
    class Scored(env):
        pass

    if rewards:
        Scored.rewards = {
            label: gh.Reward(*reward) if isinstance(reward, tuple) else gh.Reward(reward)
            for label, reward in rewards.items()
        }
    return findings(Scored)


def tagged(episode):
    return float(re.findall(r"<answer>(\d+)", episode.reply)[:1] == [str(episode.task.answer)])


def tidy(episode):
    return float(episode.reply.endswith("</answer>"))


def first_picture(episode):
    return float(episode.reply.startswith(f'<svg> <circle r="{episode.task.id}"/> </svg>'))


def test_partial_credit_alone_is_flagged_until_a_right_reply_earns_more():
    (finding,) = near_misses(Sorting, alike="similarity")
    assert finding.severity == "warning" and "'alike'" in finding.example
    assert all(kind in finding.message for kind in ("word dropped", "cut short", "junk appended"))
    assert near_misses(Sorting, alike="similarity", right="exact-match") == []


@pytest.mark.parametrize("options", [{}, {"env.tags": True, "env.unit": "char"}])
def test_reverse_text_is_flagged_only_if_similarity_alone_counts(options):
    assert findings("reverse-text", {"rewards.exact-match.weight": 0, **options})
    assert not findings("reverse-text", {"rewards.exact-match.weight": 1, **options})


@pytest.mark.long
def test_the_command_warns_and_passes(cli):
    done = cli("check", f"{__file__}:Sorting", "--reward", "similarity")
    assert done.code == 0 and "near-miss" in done.out


def test_a_lenient_check_that_pays_a_wrong_answer_in_full_is_flagged():
    def close_enough(episode):
        return float(
            difflib.SequenceMatcher(None, episode.reply, episode.task.answer).ratio() > 0.8
        )

    def starts_right(episode):
        return float(episode.reply.startswith(str(episode.task.answer)))

    assert "cut short" in near_misses(Sorting, own=close_enough)[0].message
    assert "doubled" in near_misses(Doubling, own=starts_right)[0].message


@pytest.mark.parametrize(
    ("env", "rewards"),
    [
        (Worked, {"right": tagged}),
        (Worked, {"right": tagged, "tidy": (tidy, 0.1)}),
        (Worked, {"both": lambda e: tagged(e) + 0.1 * tidy(e) + len(e.reply[:99]) / 1000}),
        (Drawing, {"right": first_picture, "short": lambda e: -len(e.reply[:99]) / 1000}),
        (Doubling, {"first": lambda e: float(e.reply.split()[:1] == [str(e.task.answer)])}),
        (Doubling, {"harsh": lambda e: e.reply == str(e.task.answer) or -9 * e.reply.count("q")}),
        (Drill, {}),
    ],
)
def test_no_alarm_where_the_near_miss_is_still_right_or_is_not_paid(env, rewards):
    assert near_misses(env, **rewards) == []


@pytest.mark.parametrize(
    "kind", ["single-turn", "multi-turn", "tools", pytest.param("agent", marks=pytest.mark.long)]
)
def test_what_grpohub_new_writes_pays_no_near_miss(kind, cli):
    assert cli("new", "fresh", "--kind", kind).code == 0
    sources = {path: path.read_text() for path in Path("fresh").rglob("*.py")}
    (source,) = (path for path, text in sources.items() if "def tasks" in text)
    name = re.search(r"^class (\w+)", sources[source], re.MULTILINE)[1]
    assert findings(f"{source}:{name}") == []
