"""Pictures in what tools return."""

import asyncio
import base64
import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pydantic
import pytest

import grpohub as gh
from vision import picture, png

TASK = gh.Task("look", "Look.")
A, B = picture(0), picture(1)
BASE64 = base64.b64encode(png(A)).decode()
URI = f"data:image/png;base64,{BASE64}"


@dataclasses.dataclass
class Page:
    shot: PIL.Image.Image


class Tab(pydantic.BaseModel, arbitrary_types_allowed=True):
    shot: bytes
    cookie: str = pydantic.Field("secret", exclude=True)


def text(words):
    return {"type": "text", "text": words}


def image(source):
    return {"type": "image", "image": source}


def play(result, code=None, **members):
    class Browser(gh.ToolEnv):
        programmatic = code is not None

        @gh.tool
        def look(self):
            return result

    reply = Browser.write_call("python", code=code) if code else Browser.write_call("look")
    return gh.play(type("Browser", (Browser,), members), TASK, [reply, "Done."])


def seen(episode):
    """The tool's message as strings and PIL images."""
    assert episode.error is None
    content = episode.messages[2]["content"]
    if isinstance(content, str):
        return [content]
    return [p.get("text") or PIL.Image.open(io.BytesIO(p["image"])).copy() for p in content]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (A, [A]),
        (png(A), [A]),
        (np.array(A), [A]),
        (image(A), [A]),
        ([A, B], [A, B]),
        (('It says "hi"', A), ['It says "hi"', A]),
        ([text("a"), image(A), text("b"), text("c"), image(png(B))], ["a", A, "b\nc", B]),
        ([{"type": "image_url", "image_url": {"url": URI, "detail": "low"}}], [A]),
        ([{"type": "image", "data": BASE64, "mimeType": "image/png"}], [A]),
        ([{"type": "image", "source": {"type": "base64", "data": BASE64}}], [A]),
        (
            {"hits": [image(URI) | {"id": 1}]},
            ['{"hits":[{"type":"image","image":', A, ',"id":1}]}'],
        ),
        ([image(np.array(A))], [A]),
        ([text("a"), text("b")], ["a\nb"]),
        ({"title": "x", "shots": [A, B]}, ['{"title":"x","shots":[', A, ",", B, "]}"]),
        ([image(A) | {"id": 1}], ['[{"type":"image","image":', A, ',"id":1}]']),
        (Page(A), ['{"shot":', A, "}"]),
        (Tab(shot=png(A)), ['{"shot":', A, "}"]),
        ({"late": iter([A]), "early": B}, ['{"late":[', A, '],"early":', B, "}"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_picture_reaches_the_model_as_a_picture(result, expected):
    assert seen(play(result)) == expected


@pytest.mark.parametrize(
    "result",
    [
        [],
        ["a", "b"],
        [{"type": "file", "name": "a"}, {"type": ["x"]}],
        [{"type": "text", "text": "hit", "score": 1}],
        [{"type": "image", "url": "https://example.com/a.png"}, {"type": "video", "id": 3}],
        [{"type": "image", "image": "a.png", "title": "A"}],
        [{"type": "image", "path": "a.png"}],
        {"type": "text", "text": "a"},
        {"hits": [image("nginx:latest"), {"type": "video", "video": {"id": 1}}]},
        {"file": BASE64, "uri": URI},
    ],
)
def test_records_with_a_type_stay_json(result):
    (content,) = seen(play(result))
    assert json.loads(content) == result


@pytest.mark.parametrize("result", [BASE64, URI, URI[:80]], ids=["base64", "URI", "cut URI"])
def test_a_string_is_text_so_that_an_echo_cannot_void_an_episode(result):
    assert seen(play(result)) == [result]
    assert seen(play(result, "print(len(look()))")) == [str(len(result))]


def test_a_binary_file_that_the_model_asks_for_is_not_taken_for_a_damaged_picture():
    episode = play(b"\x7fELF\xff", solve=lambda self: "Done.")
    assert "utf-8" in episode.error
    assert "damaged" not in episode.error


def test_the_limit_cuts_the_text_and_keeps_every_picture():
    episode = play(["abc", A, "defg", B, "hi"], max_result_chars=5)
    assert seen(episode) == ["abc", A, "de", B, "[4 more characters cut]"]


def test_a_file_is_read_only_if_the_tool_itself_makes_a_path_of_it():
    class Echo(gh.ToolEnv):
        @gh.tool
        def echo(self, value: list[dict]):
            return value

    A.save("a.png")
    episode = gh.play(Echo, TASK, [Echo.write_call("echo", value=[image("a.png")])])
    assert "neither read as a path nor fetched" in episode.error
    assert [message["role"] for message in episode.messages] == ["user", "assistant"]
    assert seen(play([image(Path("a.png")), {"type": "image", "path": Path("a.png")}])) == [A, A]


@pytest.mark.parametrize("code", [None, "look()"])
@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (png(A)[:200], "damaged"),
        (PIL.Image.new("1", (9000, 9000)), "over the limit of 64,000,000"),
        ([A] * 257, "257 pictures"),
        ([text("a"), {"type": "audio", "audio": b"RIFF"}], "audio and video are not supported"),
        ([{"type": "video", "video": [A, B]}], "audio and video are not supported"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_shown_is_not_the_models_failure(result, cause, code):
    # With a `solve` that gets through, an ordinary `ValueError` would be blamed on the reply.
    episode = play(result, code, solve=lambda self: "Done.")
    assert episode.reward is None
    assert "task 'look': the result of the tool 'look'" in episode.error
    assert cause in episode.error
    assert "contextlib" not in episode.error


def test_an_async_tools_picture_is_taken_before_the_next_call_changes_it():
    class Painter(gh.ToolEnv):
        canvas = A.copy()

        @gh.tool
        async def paint(self, seed: int):
            self.canvas.paste(picture(seed))
            return self.canvas

    calls = "".join(Painter.write_call("paint", seed=seed) for seed in (1, 2))
    assert seen(gh.play(Painter, TASK, [calls, "Done."])) == [B]


def test_code_gets_a_label_for_a_picture_and_the_model_the_picture():
    episode = play({"shot": A, "n": 1}, "look()\nprint(look()['shot'])")
    assert seen(episode) == ["[picture 2]\n[picture 1]", A, "[picture 2]", A]


def test_code_that_asks_for_too_many_pictures_gets_an_error():
    first, *rest = seen(play([A] * 200, "look()\nlook()"))
    assert "at most 256 pictures" in first
    assert rest.count(A) == 200


def test_a_bare_python_session_refuses_a_picture():
    session = gh.PythonSession(functions={"look": lambda: [A]})
    with pytest.raises(gh.UsageError, match="'look' returned a picture"):
        asyncio.run(session.run("look()"))
