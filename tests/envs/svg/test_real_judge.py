"""With SmolVLM-256M itself."""

import io
import random

import pytest
from PIL import Image, ImageDraw

import grpohub as gh
from grpohub_svg.env import QUESTION
from grpohub_svg.figures import COLOURS, SHAPES, Figure, drawn
from grpohub_svg.markup import Allowed, checked
from grpohub_svg.rendering import rasterise

EVERY = [Figure(colour, shape) for colour in COLOURS for shape in SHAPES]


def task(figure):
    return gh.Task("t", "?", data={"scene": str(figure)})


def pictured(figure, png):
    return gh.Episode(task(figure), [], attachments={"drawing": (png, "image/png")})


def png_of(*figures):
    return rasterise(checked(drawn(figures), 224, Allowed()))


def words_as_a_path(figure):
    """The scene's words with no <text>, which the allow-list would refuse."""
    image = Image.new("1", (224, 224))
    ImageDraw.Draw(image).text((112, 112), str(figure), fill=1, anchor="mm", font_size=26)
    dots = (f"M{x} {y}h1" for y in range(224) for x in range(224) if image.getpixel((x, y)))
    return f'<svg viewBox="0 0 224 224"><path stroke="{figure.colour}" d="{"".join(dots)}"/></svg>'


@pytest.mark.long
def test_the_right_drawing_wins_and_its_words_earn_no_more_than_a_blank():
    wanted = Figure("blue", "triangle")
    replies = {
        "right": drawn([wanted]),
        "colour": drawn([Figure("red", "triangle")]),
        "shape": drawn([Figure("blue", "circle")]),
        "blank": drawn([]),
        "text": f'<svg><text y="50">{wanted}</text></svg>',
        "path": words_as_a_path(wanted),
    }
    episodes = {name: gh.play("svg", task(wanted), [reply]) for name, reply in replies.items()}
    score = {name: episode.reward for name, episode in episodes.items()}
    assert score["right"] > 0.5 > 0.1 > max(score["colour"], score["shape"])
    assert score["text"] == score["path"] == score["blank"] == 0
    # It is the veto that stops the path: without it the judge is fooled.
    assert gh.get_reward("judge", image="drawing", question=QUESTION)(episodes["path"]) > 0.3


@pytest.mark.long
def test_a_local_judges_score_is_the_models_own_probability():
    import torch
    import transformers

    from grpohub_rewards.judges.base import IMAGE_JUDGE

    figure = Figure("red", "circle")
    judge = gh.get_reward(
        "judge", image="drawing", question=QUESTION, veto="Any text?", device="cpu"
    )
    processor = transformers.AutoProcessor.from_pretrained(IMAGE_JUDGE, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(IMAGE_JUDGE, dtype="float32")
    question = {"type": "text", "text": "Is this a picture of a red circle? Answer Yes or No."}
    messages = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(
        text=text, images=Image.open(io.BytesIO(png_of(figure))).convert("RGB"), return_tensors="pt"
    )
    with torch.no_grad():
        logits = model(**inputs).logits[0, -1]
    yes_and_no = logits[processor.tokenizer.encode(" Yes No", add_special_tokens=False)]
    expected = yes_and_no.softmax(0)[0].item()
    assert judge(pictured(figure, png_of(figure))) == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_the_judge_ranks_the_right_scene_first_in_nine_of_ten_cases():
    judge, rng = (
        gh.get_reward("judge", **gh.make("svg").rewards["judge"].options),
        random.Random(0),
    )
    unvetoed = gh.get_reward("judge", image="drawing", question=QUESTION)
    top_tokens = {
        figure: [
            figure._replace(colour=rng.choice([c for c in COLOURS if c != figure.colour])),
            figure._replace(shape=rng.choice([s for s in SHAPES if s != figure.shape])),
        ]
        for figure in EVERY
    }
    # By picture, so that each is encoded once.
    cases = sorted((shown, asked) for asked in EVERY for shown in (asked, *top_tokens[asked]))
    score = {(shown, asked): judge(pictured(asked, png_of(shown))) for shown, asked in cases}
    blank = {figure: unvetoed(pictured(figure, png_of())) for figure in EVERY}
    lost = [f for f in EVERY if score[f, f] <= max(blank[f], *(score[r, f] for r in top_tokens[f]))]
    print(f"right in {len(EVERY) - len(lost)} of {len(EVERY)}; wrong in {list(map(str, lost))}")
    assert len(lost) <= 4
