import sys

import pytest
import transformers

import grpohub as gh
import tiny
from configs import spec_of
from grpohub.chat.template_chat import TemplateChat
from grpohub.config.schema import DEFAULT_MODEL
from grpohub.rollout.environments import build_rollout_env
from grpohub.rollout.policies import DemonstrationPolicy
from grpohub.rollout.worker import run_tasks
from grpohub.types.trajectory import SeededTask
from grpohub_long_context import texts
from grpohub_long_context.env import LongContext

TASK = LongContext().tasks("eval")[0]


def block(code):
    return f"```python\n{code}\n```"


def run_solve(tokenizer, max_context, tasks, cls=LongContext):
    """Episodes with their tokens, under a limit on the context."""
    spec = spec_of(cls)
    chat = TemplateChat(tokenizer, {tokenizer.eos_token_id}, {})
    policy = DemonstrationPolicy(chat, sys.maxsize, max_context)
    seeded = [SeededTask(task, ("eval", n), n) for n, task in enumerate(tasks)]
    return [group.trajectories[0] for group in run_tasks(build_rollout_env(spec), policy, seeded)]


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.long)])
def test_solve_answers_over_a_text_100_times_the_context(real):
    tokenizer = (
        transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL) if real else tiny.tokenizer()
    )
    # The tiny tokenizer has about one token for each character.
    max_context = LongContext.defaults["rollout.max_context"] if real else 1024
    env = LongContext()
    tasks = env.tasks("eval")[: 30 if real else 6]
    start_of_text = env.text(tasks[0])[: None if real else 130_000]
    assert len(tokenizer.encode(start_of_text)) >= 100 * max_context
    for trajectory in run_solve(tokenizer, max_context, tasks):
        episode = trajectory.episode
        assert (episode.stop, episode.reward) == ("terminated", 1)
        assert len(trajectory.branches) == 1 + episode.metrics["llm_calls"] > 1
        assert max(len(branch.ids) for branch in trajectory.branches) <= max_context


def test_each_answer_is_the_only_one_that_the_whole_text_gives():
    env = LongContext(LongContext.Config(lines=300))
    for task in env.tasks("eval")[:30]:
        text, subject = env.text(task), task.data["subject"]
        assert len(text.splitlines()) == 300
        if task.data["kind"] == "count":
            likes = [fact for fact in texts.read(texts.LIKES, text) if fact["place"] == subject]
            assert str(len(likes)) == task.answer
            continue
        if task.data["kind"] == "combine":
            facts = texts.read(texts.MANAGERS, text)
            (subject,) = [fact["manager"] for fact in facts if fact["person"] == subject]
        homes = [
            fact["city"] for fact in texts.read(texts.HOMES, text) if fact["person"] == subject
        ]
        assert homes == [task.answer]


def test_evaluation_asks_about_other_people_and_places():
    train, held_out = (
        {task.data["subject"] for task in LongContext().tasks(split)[:256]}
        for split in ("train", "eval")
    )
    assert not train & held_out


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("llm(text)", "too long for llm"),
        ("llm(['a'])", "must be a string"),
        ("llm('')", "must be a string"),
        ("while True: llm('Hi')", "only 8 times"),
        ("print(text)", "more characters cut"),
        ("x = 1", "(no output)"),
    ],
)
def test_a_mistake_in_the_code_goes_back_to_the_model(code, complaint):
    class Clumsy(LongContext):
        def solve(self, messages=()):
            return block(code) if len(messages) == 2 else self.task.answer

    (trajectory,) = run_solve(tiny.tokenizer(), 1024, [TASK], Clumsy)
    assert complaint in trajectory.episode.messages[3]["content"]
    assert trajectory.episode.reward == 1


@pytest.mark.parametrize("max_context", [600, 4096], ids=["out of context", "out of turns"])
def test_a_sub_agents_reply_is_never_graded_as_the_answer(max_context):
    class Endless(LongContext):
        def solve(self, messages=()):
            return self.task.answer if len(messages) == 1 else block("llm('Hi')\nprint(text)")

    (trajectory,) = run_solve(tiny.tokenizer(), max_context, [TASK], Endless)
    assert trajectory.episode.metrics["llm_calls"] > 0
    assert (trajectory.episode.reply, trajectory.episode.reward) == ("", 0)


@pytest.mark.long
def test_it_passes_the_check():
    assert gh.check(LongContext).findings == []
