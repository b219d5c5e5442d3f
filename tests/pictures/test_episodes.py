"""Pictures in tasks and observations, and a step of training for each way to show them."""

import base64
import io
import logging
import threading

import openai
import PIL.Image
import PIL.ImageFile
import pytest

import grpohub as gh
from grpohub.rollout.tasks import Split, held_out, warn_of_overlap
from grpohub_svg.env import Svg
from grpohub_svg.figures import Figure, drawn
from vision import picture, png, user

SMALL = {
    "batch.prompts": 1,
    "batch.group_size": 4,
    "sampling.max_tokens": 4,
    "eval.every": 0,
    "default_rewards": False,
    "device": "cpu",
}
A = picture(0)


def opened(data):
    return PIL.Image.open(io.BytesIO(data))


def with_broken_stream():
    """Pillow raises the first time that it loads this file, and not the second."""
    data = bytearray(png(PIL.Image.linear_gradient("L").rotate(30)))
    data[300:340] = b"\xff" * 40
    return opened(data)


class Shows(gh.Env):
    """The reply "show" gets the task's `data["then"]` as its observation."""

    def step(self, action):
        return self.task.data["then"], 1.0, action != "show", False, {}

    def solve(self):
        return "stop"


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: user(png(A)[:200]), "damaged"),
        (lambda: user(opened(png(A)[:200])), "damaged"),
        (lambda: user(with_broken_stream()), "damaged"),
        # The file is cut short, so decoding it first would give another error.
        (lambda: user(opened(png(PIL.Image.new("1", (9000, 8000)))[:100])), "over the limit"),
        (lambda: {"role": "user", "content": [{"type": "audio"}]}, "audio and video"),
    ],
)
def test_a_bad_picture_names_its_task_and_is_never_scored(make, cause, later):
    task = gh.Task("t7", "?", data={"then": [make()]}) if later else gh.Task("t7", [make()])
    for _ in range(2):
        episode = gh.play(Shows, task, ["show", "stop"])
        assert episode.reward is None
        assert "task 't7'" in episode.error and cause in episode.error


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP"])
def test_an_episode_that_draws_on_its_tasks_picture_leaves_the_task_as_it_was(kind):
    class Scribbles(gh.SingleTurnEnv):
        rewards = {"env": 1.0}

        def step(self, action):
            self.task.prompt[0]["content"][0]["image"].paste(picture(1))
            return super().step(action)

    A.save("a", kind)
    with PIL.Image.open("a") as lazy:
        task = gh.Task("1", [user(lazy)])
        for _ in range(2):
            (part,) = gh.play(Scribbles, task, ["x"]).messages[0]["content"]
            assert opened(part["image"]).tobytes() == A.tobytes()


def test_no_picture_is_decoded_on_an_event_loop(monkeypatch):
    class Agent(gh.AgentEnv):
        async def run(self, policy):
            await policy.chat([user(png(picture(12)))])
            async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as ai:
                await ai.chat.completions.create(model="any", messages=[sent(picture(13))])

    threads = []
    load = PIL.ImageFile.ImageFile.load

    def spy(self):
        threads.append(threading.current_thread().name)
        return load(self)

    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", spy)
    task = gh.Task("1", [user(opened(png(picture(10))))], data={"then": [user(png(picture(11)))]})
    for env in (Shows, Agent):
        assert gh.play(env, task, ["show", "stop"]).error is None
    assert threads and not {"grpohub-loop", "grpohub-endpoint"} & set(threads)


@pytest.mark.parametrize(("eval_seed", "warns"), [(0, True), (1, False)])
def test_splits_overlap_if_their_pictures_have_the_same_pixels(eval_seed, warns, caplog):
    class Quiz(gh.SingleTurnEnv):
        def tasks(self, split):
            return [gh.Task("1", [user(picture(0 if split == "train" else eval_seed))])]

    with caplog.at_level(logging.WARNING):
        warn_of_overlap(Split(Quiz(), "train"), held_out(Split(Quiz(), "eval"), 1, 0, "quiz"))
    assert ("are training tasks too" in caplog.text) == warns


def sent(image, **fields):
    url = f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}], **fields}


class Sketches(Svg):
    """A random model draws nothing, so a drawing is added to each of its replies."""

    def step(self, action):
        return super().step(drawn([Figure(("red", "blue", "gray")[self._turns], "circle")]))


class Browser(gh.ToolEnv):
    """A random model calls no tool, so each of its replies counts as a call."""

    max_turns = 3

    def tasks(self, split):
        return [gh.Task("page", "Look.")]

    def step(self, action):
        return super().step(self.write_call("screenshot"))

    @gh.tool
    def screenshot(self):
        return ["The page:", picture(self.metrics["tool_calls"])]


class Looker(gh.AgentEnv):
    """It sends a second picture, and then drops the first."""

    def tasks(self, split):
        return [gh.Task("page", "Look.")]

    def run(self, policy):
        with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:

            def ask(*messages):
                answer = client.chat.completions.create(model="any", messages=messages)
                return answer.choices[0].message

            reply = ask(sent(A))
            ask(sent(A), reply, sent(picture(1)))
            ask({"role": "user", "content": ""}, reply, sent(picture(1)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("env", "settings", "counts"),
    [
        ("gridworld", {"env.view": "image", "rollout.max_turns": 3}, [3]),
        (Sketches, {"env.revisions": 2, "env.examples": False}, [2]),
        (Browser, {}, [2]),
        (Looker, {}, [2, 1]),
    ],
    ids=["gridworld", "svg", "tool", "agent"],
)
def test_a_step_trains_on_the_pictures_that_the_sampler_saw(
    env, settings, counts, vision_folder_of, trained_on
):
    model = str(vision_folder_of("qwen3-vl"))
    run = gh.train(
        env, model=model, steps=1, rewards={"noise": 1}, settings=SMALL | settings, quiet=True
    )
    metrics = run.metrics[-1]
    assert metrics["reward/unscored"] == 0
    assert metrics["staleness/kl"] < 1e-6
    found = [[len(branch.input.images) for branch in sample.branches] for sample in trained_on]
    assert found == [counts] * 4


@pytest.mark.long
def test_a_text_only_model_names_the_task_whose_tool_gave_a_picture(llama):
    with pytest.raises(gh.UsageError, match=r"task 'page'.*reads only text"):
        gh.evaluate(Browser, model=llama, settings={"sampling.max_tokens": 2})


@pytest.mark.long
def test_a_text_only_model_names_the_task_whose_agent_sent_a_picture(llama):
    with pytest.raises(gh.RunError, match=r"task .{1,2}page.*reads only text"):
        gh.train(Looker, model=llama, steps=1, rewards={"noise": 1}, settings=SMALL, quiet=True)
