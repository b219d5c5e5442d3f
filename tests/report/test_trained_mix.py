"""The page of a run folder that the trainer wrote, for a mix with tool turns."""

import json

import pytest
from playwright.sync_api import expect

import grpohub as gh
from calculator import Calculator
from grpohub.tools.report.episodes import episode_link
from grpohub.tools.report.loading import load_families
from letters import Letters


class OneSum(Calculator):
    defaults = {"sampling.max_tokens": 100, "eval.tasks": 2}

    def tasks(self, split):
        return [gh.Task(f"{split}-{n}", "Add 1 and 2.", 3, {"numbers": [1, 2]}) for n in range(2)]


def texts_of(line):
    """What the page has to show of a line of an episode file, in order."""
    for message in line["messages"]:
        if (message.get("content") or "").strip():
            yield message["content"]
        for call in message.get("tool_calls") or ():
            yield call["function"]["name"]


@pytest.mark.long
def test_every_episode_of_a_trained_mix_with_tool_turns_is_on_the_page(report, llama, read_lines):
    common = {"device": "cpu", "lora.rank": 0, "optimizer.schedule": "constant"}
    settings = {**common, "optimizer.lr": 0.01, "batch.prompts": 1, "eval.every": 0}
    warm = gh.sft(OneSum, model=llama, steps=110, settings=settings, quiet=True)
    settings = {**common, "optimizer.lr": 1e-4, "eval.every": 1, "sampling.temperature": 0.7}
    settings |= {"batch.prompts": 2, "batch.group_size": 4}
    run = gh.train([OneSum, Letters], model=warm.path, steps=2, settings=settings, quiet=True).path
    files = sorted(run.glob("episodes/*"))
    lines = [{"step": n, **line} for n, file in enumerate(files, 1) for line in read_lines(file)]
    with_results = [line for line in lines if "tool" in [m["role"] for m in line["messages"]]]
    assert 0 < len(with_results) < len(lines)

    page = report(run)
    assert page.locator(".group .episode").count() == len(lines)
    envs = {line["env"] for line in lines}
    assert len(envs) == 2
    for env in envs:
        assert env in page.inner_text("[data-label=Environment]")
        page.select_option("#env", env)
        assert page.locator(".group .episode").count() == sum(x["env"] == env for x in lines)
    page.click("#clear")
    page.fill("#words", "sum")
    expected = sum("sum" in json.dumps(line["messages"]) for line in lines)
    assert page.locator(".group .episode").count() == expected > 0
    page.fill("#words", "age")
    assert page.locator(".group .episode").count() == 0

    (loaded,) = load_families([run])[0].runs
    address = page.url
    for number, line in enumerate(lines):
        place = number % 4
        page.goto(address + episode_link(loaded, line["step"], line["env"], line["group"], place))
        expect(page.locator("#dialog-title")).to_contain_text(f"{line['env']} · {line['task_id']}")
        expect(page.locator("dialog .reward")).to_have_text(f"reward {round(line['reward'], 3):g}")
        rest = page.text_content("#dialog-body")
        for text in texts_of(line):
            rest = rest[rest.index(text) + len(text) :]
        assert "" not in map(str.strip, page.locator("dialog .message > div").all_inner_texts())
