"""Small run folders, written by the trainer's own writer.

A run without metrics has no curves, and its page opens much faster for lack of Plotly.
"""

import io
import json
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

import grpohub as gh
from grpohub.runs.folder import locked
from grpohub.types.episode import Attachment

HOSTILE = "</script><script>window.hit = 1</script><img src=x onerror='window.hit = 2'><!--"
CALL = {"function": {"name": "look", "arguments": '{"at": "<b>sky</b>"}'}}


@contextmanager
def new_run(name="run", settings="seed = 0\n"):
    with locked(Path(name)) as folder:
        folder.start({}, {"command": "train"})
        folder.set_config(settings)
        yield folder


def reply(text, reward=0.0, task="1", **fields):
    """An episode of one question and one answer."""
    messages = [
        {"role": "user", "content": f"Question {task}?"},
        {"role": "assistant", "content": text},
    ]
    return gh.Episode(gh.Task(task, "?"), messages, reward=reward, **fields)


def write_group(episodes, name="run"):
    """A run of one step and one group, whose advantages are its rewards minus their mean."""
    mean = sum(episode.reward for episode in episodes) / len(episodes)
    with new_run(name) as folder:
        folder.add_episodes(1, [("env", episodes)], [[{"": e.reward - mean} for e in episodes]])


def png(shade):
    file = io.BytesIO()
    Image.new("RGB", (20, 20), (shade, 0, 0)).save(file, "PNG")
    return file.getvalue()


def tool_episode(step, member):
    """Thinking, a tool call and attachments. Member 2 is unscored."""
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "Hm."},
        {"role": "tool", "content": "Blue."},
        {"role": "assistant", "content": f"{HOSTILE} {step} {member}"},
    ]
    attachments = {
        "drawing": Attachment(png(step % 256), "image/png"),
        "source": Attachment(b"<svg onload='window.hit = 3'/>", "image/svg+xml"),
    }
    is_unscored = member == 2
    return gh.Episode(
        gh.Task(HOSTILE, "?"),
        messages,
        attachments=attachments,
        reward=None if is_unscored else member + step / 100,
        error=f"the judge failed: {HOSTILE}" if is_unscored else None,
    )


def write_run(name="run", steps=3, seed=0, lr=0.1, level=0.0, metrics=True):
    """A mix of the environments sea and sky, with a group of three for each at every step."""
    settings = f"seed = {seed}\nsteps = 3\nenvironment = {json.dumps(HOSTILE)}\nlr = {lr}\n"
    with new_run(name, settings) as folder:
        for step in range(1, steps + 1):
            if metrics:
                row = {"step": step, "reward/mean": level + step, f"metrics/{HOSTILE}": 1}
                folder.add_metrics(row)
            groups = [(env, [tool_episode(step, n) for n in range(3)]) for env in ("sea", "sky")]
            folder.add_episodes(step, groups, [[{"": -0.5}, {"": 0.5}, {}]] * 2)


def write_evaluations(rewards, name="run", settings="seed = 0\n", metrics=True):
    """`rewards` has, for each step, each task's rewards: one for each of its samples."""
    with new_run(name, settings) as folder:
        for step, tasks in rewards.items():
            groups = [
                ("env", [reply(f"{task} at {step}", reward, task) for reward in samples])
                for task, samples in tasks.items()
            ]
            scored = [r for samples in tasks.values() for r in samples if r is not None]
            if metrics:
                folder.add_metrics({"step": step, "eval/reward": sum(scored) / len(scored)})
            folder.add_evaluation(step, groups)
