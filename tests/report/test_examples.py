"""A prompt's worked examples are never taken for the model's replies."""

import pytest

import grpohub as gh
from grpohub.runs.trackers.completions import completions
from grpohub.types.episode import prompt_length, replies_of, turn_count
from report.run_folders import new_run


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


PROMPT = [user("Double 1."), assistant("2"), user("Double 4.")]


def episode(reply, prompt=PROMPT):
    return gh.Episode(gh.Task("four", prompt), [*PROMPT, assistant(reply)], reward=0.0)


@pytest.mark.parametrize("prefill", [[], [assistant("It is")]])
def test_the_prompt_ends_at_the_first_reply(prefill):
    played = episode("It is 8", PROMPT + prefill)
    assert (prompt_length(played), turn_count(played)) == (3, 1)
    assert replies_of(played) == [assistant("It is 8")]


def test_a_trackers_completion_is_only_the_reply():
    with new_run() as folder:
        folder.add_episodes(1, [("env", [episode("8")])], [[{"": 0.0}]])
        ((*_, prompt, completion),) = completions(folder.episodes, 1)
    assert prompt.endswith("user: Double 4.")
    assert completion == "assistant: 8"


def test_the_report_shows_them_once_and_previews_the_task(report):
    group = [("env", [episode("8"), episode("9")])]
    with new_run() as folder:
        folder.add_episodes(1, group, [[{"": 0.0}, {"": 0.0}]])
        folder.add_evaluation(0, group)
    page = report("run")
    assert page.locator(".group .prompt pre").all_inner_texts() == ["Double 1.", "2", "Double 4."]
    assert page.locator(".group .episode pre").all_inner_texts() == ["8", "9"]
    assert page.locator("span.preview").all_inner_texts() == ["Double 4."]
