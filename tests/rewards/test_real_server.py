"""Against a real OpenAI-compatible server, such as llama.cpp or vLLM, with a model that sees."""

import io
import os

import pytest
from PIL import Image, ImageDraw

import grpohub as gh

URL, MODEL = os.environ.get("JUDGE_URL"), os.environ.get("JUDGE_MODEL")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (URL and MODEL), reason="set JUDGE_URL and JUDGE_MODEL to a server"),
]
TASK = gh.Task("t", "Draw a red circle.")


def circle(colour):
    image, png = Image.new("RGB", (224, 224), "white"), io.BytesIO()
    ImageDraw.Draw(image).circle((112, 112), 90, fill=colour)
    image.save(png, "PNG")
    return gh.Episode(TASK, [], attachments={"drawing": (png.getvalue(), "image/png")})


def test_pictures_get_probabilities():
    question = "Does the image show a red circle?"
    judge = gh.get_reward("judge", url=URL, model=MODEL, image="drawing", question=question)
    red, blue = judge(circle("red")), judge(circle("blue"))
    assert 1 > red > 0.5 > blue > 0


def test_text_gets_a_probability_and_too_much_of_it_the_lowest_score():
    judge = gh.get_reward("judge", url=URL, model=MODEL, max_characters=10**7)
    assert 0 < judge(gh.Episode(TASK, [], reply="Here it is: O")) < 1
    assert judge(gh.Episode(TASK, [], reply="1 2 3 " * 100_000)) == 0
