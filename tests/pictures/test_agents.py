"""Pictures in an agent's requests, through the real openai client and through `policy.chat`."""

import asyncio
import base64

import openai
import pytest

import grpohub as gh
from grpohub.endpoint import server
from vision import picture, png, user

A, B, C = (png(picture(seed)) for seed in range(3))


def uri(data):
    url = (
        data
        if isinstance(data, str)
        else f"data:image/png;base64,{base64.b64encode(data).decode()}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts, **fields):
    return {"role": "user", "content": [{"type": "text", "text": "What?"}, *parts], **fields}


def play(program, over_http=True, prompt="?"):
    """The episode of `program(ask)`, in which `ask` gives the reply to some messages."""

    class Agent(gh.AgentEnv):
        def run(self, policy):
            if not over_http:
                return program(lambda messages: asyncio.run(policy.chat(messages)))
            with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
                create = client.chat.completions.create
                return program(lambda m: create(model="any", messages=m).choices[0].message)

    return gh.play(Agent, gh.Task("look", prompt), ["ok"] * 4)


def images_of(conversation):
    lists = (m["content"] for m in conversation if isinstance(m["content"], list))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


both_ways = pytest.mark.parametrize("over_http", [True, False])


@both_ways
def test_a_call_continues_a_branch_only_if_it_has_the_same_pictures(over_http):
    def program(ask):
        result = asking(uri(B), role="tool", tool_call_id="1")
        reply = ask([asking(uri(A))])
        ask([asking(uri(A)), reply, result])
        ask([asking(uri(C)), reply, result])
        ask([asking(), reply, result])

    episode = play(program, over_http)
    assert list(map(images_of, episode.conversations)) == [[A, B], [C, B], [B]]


@both_ways
@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (uri("a.png"), "no path is read"),
        ({"type": "image", "image": "a.png"}, "no path is read"),
        (uri("file:a.png"), "no URL is fetched"),
        (uri(A[:200]), "damaged"),
        ({"type": "input_audio", "input_audio": {"data": ""}}, "audio and video are not"),
        ({"type": "video_url", "video_url": {"url": "data:"}}, "audio and video are not"),
    ],
)
def test_a_refused_part_names_the_task_and_is_not_the_models_failure(part, cause, over_http):
    picture(0).save("a.png")
    episode = play(lambda ask: ask([asking(), ask([asking()]), asking(part)]), over_http)
    assert episode.reward is None
    assert ("BadRequestError" in episode.error) == over_http
    assert "look" in episode.error and cause in episode.error


def test_chat_takes_the_tasks_own_prompt_with_its_files_but_no_other_file():
    picture(0).save("a.png")
    picture(1).save("b.png")
    prompt = [user("What?", "x", picture(2), C)]
    prompt[0]["content"][1] = {"type": "image", "image": "a.png"}
    episode = play(lambda ask: ask(prompt)["content"], False, prompt)
    assert (episode.error, images_of(episode.messages)[::2]) == (None, [A, C])
    other = asking({"type": "image", "image": "b.png"})
    assert "no path is read" in play(lambda ask: ask([*prompt, other]), False, prompt).error


def test_pictures_have_their_own_share_of_a_requests_size(monkeypatch):
    monkeypatch.setattr(server, "MAX_BODY_TEXT_BYTES", 1000)
    monkeypatch.setattr(server, "MAX_BODY_BYTES", 4 * len(A))

    def after_a_reply(*parts):
        return play(lambda ask: ask([asking(), ask([asking()]), asking(*parts)]).content)

    assert after_a_reply(uri(A), uri(B)).error is None
    too_many = after_a_reply(uri(A), uri(B), uri(C))
    assert too_many.reward is None and "with its pictures" in too_many.error
    too_long = after_a_reply(uri(A), {"type": "text", "text": "a" * 1000})
    assert too_long.reward == 0 and "limit of 1,000 bytes" in too_long.error


@pytest.mark.long
def test_a_picture_over_the_limit_on_bytes_gets_that_limits_error():
    episode = play(lambda ask: ask([asking(uri(A.ljust(33_000_000)))]))
    assert "the picture has 33,000,000 bytes, over the limit" in episode.error
