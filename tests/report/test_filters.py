"""The filter bar, and what it does to groups and pictures."""

from pathlib import Path

import grpohub as gh
from grpohub.types.episode import Attachment
from report.run_folders import CALL, new_run, reply, write_group, write_run


def replies(page):
    return page.locator(".group .episode [data-role=assistant] pre").all_inner_texts()


def test_after_back_the_run_and_the_filters_agree_with_the_episodes(report):
    write_group([reply("of the first run")], "first")
    write_group([reply("of the second run", 1), reply("filtered out", 0)], "second")
    page = report("first", "second")
    page.select_option("#run", "second")
    page.fill("#least", "1")
    Path("elsewhere.html").write_text("<p>Elsewhere")
    page.goto(Path("elsewhere.html").resolve().as_uri())
    page.go_back()
    assert (page.input_value("#run"), page.input_value("#least")) == ("second", "1")
    assert replies(page) == ["of the second run"]


def test_every_reward_that_the_page_shows_finds_its_episode(report):
    rewards = {"-0.6": -0.2 - 0.4, "0.667": 2 / 3, "0.00012": 0.000123, "0": 0.0, "1200": 1200}
    write_group([reply(f"gets {shown}", reward) for shown, reward in rewards.items()])
    page = report("run")
    assert set(page.locator(".reward").all_inner_texts()) == {f"reward {r}" for r in rewards}
    for shown in rewards:
        page.fill("#least", shown)
        page.fill("#most", shown)
        assert replies(page) == [f"gets {shown}"]

    page.click("#clear")
    page.locator("#most").press_sequentially("\N{MINUS SIGN}0,6")
    assert (replies(page), page.inner_text("#problems")) == (["gets -0.6"], "")
    page.fill("#least", "2")
    assert page.inner_text("#problems") == "Reward: 2 is above -0.6."
    page.fill("#most", "high")
    assert page.inner_text("#problems") == "Reward: “high” is not a number, and is ignored."
    assert replies(page) == ["gets 1200"]


def test_members_that_a_filter_hides_keep_their_place_and_their_advantage(report):
    write_group([reply("poor", 0), reply("good", 3), reply("fair", 0.75)])
    page = report("run")
    page.fill("#words", "fair")
    assert replies(page) == ["fair"]
    assert page.locator(".members .head > span").all_inner_texts() == [
        "reward 3 advantage +1.75",
        "reward 0.75 advantage -0.5",
        "reward 0 advantage -1.25",
    ]
    is_marked = [
        "Hidden by the filters" in text for text in page.locator("article").all_inner_texts()
    ]
    assert is_marked == [True, False, True]
    assert "mean reward 1.25 · 2 of 3 hidden by the filters" in page.inner_text(".group")


def test_a_search_finds_words_and_phrases_and_says_how_to_clear_it(report):
    texts = ["At the\nend", "the end. THE END", "f(x) = [1+2]"]
    write_group([reply(text, 3 - n) for n, text in enumerate(texts)])
    page = report("run")
    searches = {
        "the": texts[:2],
        " End  ": texts[:2],
        "end at": texts[:1],
        '"at the end"': texts[:1],
        '"end at"': [],
        "question": texts,
        "[1+2]": texts[2:],
        ".*": [],
    }
    found = {}
    for query in searches:
        page.fill("#words", query)
        found[query] = replies(page)
    assert found == searches

    assert "No training episode in this report matches" in page.inner_text("#episodes")
    page.click("#episodes >> text=Clear the filters")
    assert (page.input_value("#words"), replies(page)) == ("", texts)
    page.locator("#words").press_sequentially("end\n")
    assert page.locator("mark").all_inner_texts() == ["end", "end", "END"]


def test_a_search_finds_what_an_episode_holds_and_none_of_the_pages_labels(report):
    messages = [
        {"role": "user", "content": "x" * 20_001},
        {"role": "assistant", "content": "Hm.", "tool_calls": [CALL], "reasoning_content": "Why?"},
        {"role": "tool", "content": "Blue."},
        {"role": "assistant", "content": " \n\n\u200b"},
        {"role": "assistant", "content": ""},
    ]
    attachments = {
        "log": Attachment(b"Booted." + b"x" * 20_000, "text/plain"),
        "source": Attachment(b"<svg/>", "image/svg+xml"),
    }
    fields = {"rewards": {"format": 1}, "metrics": {"moves": 2}, "attachments": attachments}
    task = gh.Task("train-17", "?")
    write_group([gh.Episode(task, messages, reward=1, error="Oops", cut_off=True, **fields)])
    page = report("run")
    blank = '(only white space, 4 characters: " \\n\\n\\u{200b}")'
    assert replies(page) == ["Hm.", blank, "(empty)"]

    held = ["hm", "why", "look", "sky", "blue", "booted", "oops", "train-17", "17"]
    labels = ["rain", "war", "age", "assistant", "think", "tool", "cut", "format", "moves", "env"]
    labels += ["left", "shown", "svg", "log", "white", "empty"]
    assert all(label in page.inner_text(".group") for label in labels)
    finds = """words => words.filter(word => {
        setFilters({words: word});
        return document.querySelector(".episode");
    })"""
    assert page.evaluate(finds, held + labels) == held
    page.fill("#words", "o")
    assert page.locator("mark").all_inner_texts() == ["O", "o", "o", "o", "o", "o"]


def test_filters_narrow_a_mix_and_a_range_of_steps_filters_the_pictures_too(report):
    write_run(steps=4, metrics=False)
    page = report("run")

    def shown():
        return page.locator(".episode").count(), page.locator(".strip img").count()

    counts = [shown()]
    for narrow in (
        lambda: page.select_option("#env", "sky"),
        lambda: page.fill("#first-step", "2"),
        lambda: page.fill("#last-step", "3"),
    ):
        narrow()
        counts.append(shown())
    assert counts == [(24, 4), (12, 4), (9, 3), (6, 2)]
    assert page.locator(".strip > button").all_inner_texts() == ["Step 2", "Step 3"]

    page.click(".strip > button:text('Step 3')")
    assert page.locator(".group h3").inner_text().startswith("Step 3 sky")
    bar = page.locator("#filters").bounding_box()
    assert page.locator("#episodes h2").bounding_box()["y"] >= bar["y"] + bar["height"]

    page.select_option("#outcome", "unscored")
    assert page.locator(".episode .reward").all_inner_texts() == ["unscored"]
    assert "the judge failed: </script>" in page.inner_text(".episode .error")
    page.fill("#least", "0")
    assert shown() == (0, 0)


def test_a_reader_of_the_training_groups_stays_with_them_when_a_filter_changes(report):
    groups = [("env", [reply("text", task / 20, str(task))]) for task in range(20)]
    with new_run() as folder:
        folder.add_evaluation(1, groups)
        folder.add_episodes(1, groups, [[{"": 0}]] * 20)
    page = report("run")
    page.locator(".group").nth(8).scroll_into_view_if_needed()
    page.fill("#least", "0.7")
    bar = page.locator("#filters").bounding_box()
    gap = page.locator("#episodes h2").bounding_box()["y"] - bar["y"] - bar["height"]
    assert 0 <= gap < 50
