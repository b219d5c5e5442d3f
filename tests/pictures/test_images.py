"""Reading a picture: the forms that it comes in, the ways that people save it, and its limits."""

import base64
import io
import os
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest

from grpohub.types import images
from grpohub.types.content import MAX_IMAGES
from grpohub.types.images import Image
from grpohub.types.message_parser import MessageSchema, parse_observation
from grpohub.types.messages import with_system
from vision import picture, png, user


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels_of(source):
    return np.array(Image.of(source).decode())


def claiming(width, height):
    """A small PNG file whose header gives this size."""
    data = bytearray(png(picture(0)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def test_every_form_of_a_picture_gives_its_pixels():
    original = picture(0)
    Path("a b.png").write_bytes(png(original))
    uri = "data:image/png;base64," + base64.encodebytes(png(original)).decode()
    files = [
        saved(original, "BMP"),
        saved(original, "TIFF"),
        saved(original, "WEBP", lossless=True),
    ]

    for source in (original, png(original), "a b.png", Path("a b.png"), uri, *files):
        assert (pixels_of(source) == np.array(original)).all()
        assert (pixels_of(Image.of(source).to_data_uri()) == np.array(original)).all()


def test_a_photo_that_the_camera_saved_on_its_side_is_upright():
    original = picture(0, 32, 16)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data = saved(original.transpose(PIL.Image.Transpose.ROTATE_90), "PNG", exif=exif)

    for source in (data, PIL.Image.open(io.BytesIO(data))):
        image = Image.of(source)
        assert (image.width, image.height) == (32, 16)
        assert (pixels_of(image.data) == np.array(original)).all()
        assert (np.array(PIL.Image.open(io.BytesIO(image.for_web().data))) == original).all()


def test_a_transparent_background_is_white_and_16_bits_keep_their_greys():
    drawing = PIL.Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    drawing.putpixel((1, 0), (0, 0, 0, 255))
    scan = PIL.Image.fromarray(np.array([[0, 128 * 257, 65535]], dtype=np.uint16))

    assert pixels_of(png(drawing))[0, :, 0].tolist() == [255, 0]
    assert pixels_of(png(scan))[0, :, 0].tolist() == [0, 128, 255]


def test_equal_pictures_are_held_once_and_a_change_to_the_pil_image_comes_too_late():
    original = picture(0)
    image = Image.of(original)
    assert Image.of(picture(0)) is image
    assert Image.of(image.data) is image
    assert pickle.loads(pickle.dumps(image)) == image

    original.putpixel((0, 0), (1, 2, 3))

    assert Image.of(original) != image
    assert (np.array(image.decode()) == picture(0)).all()


def test_a_picture_is_scaled_down_in_proportion_and_never_up():
    image = Image.of(picture(0, 400, 100))

    scaled = image.within(10_000)

    assert (scaled.width, scaled.height) == (200, 50)
    assert image.within(40_000) is image


@pytest.mark.parametrize("side", [8001, 10_000, 100_000])
def test_too_many_pixels_are_refused_before_decoding(side, monkeypatch):
    data = claiming(side, side)
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))

    with pytest.raises(ValueError, match="over the limit of 64,000,000"):
        Image.of(data)


def test_too_many_bytes_are_refused_before_reading(monkeypatch):
    with Path("large.png").open("wb") as file:
        file.truncate(images.MAX_IMAGE_BYTES + 1)
    monkeypatch.setattr(Path, "read_bytes", lambda _: pytest.fail("it was read"))

    with pytest.raises(ValueError, match=r"'large.png'.*over the limit of 32,000,000"):
        Image.of("large.png")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (png(picture(0))[:200], "damaged"),
        (saved(picture(0, 200, 200), "JPEG")[:2000], "damaged"),
        (b"", "damaged, or is none of PNG"),
        (saved(picture(0), "EPS"), "none of PNG"),
        (saved(picture(0), "GIF", save_all=True, append_images=[picture(1)]), "several frames"),
        ("missing.png", "'missing.png': there is no such file"),
        (os.devnull, "no such file"),
        ("https://example.invalid/a.png", "no picture is fetched from a URL"),
        ("data:image/png;base64,a", "not valid base64"),
        (None, "a PIL image, bytes or a path"),
    ],
    ids=range(10),
)
def test_what_is_no_whole_picture_is_refused(source, cause):
    with pytest.raises(ValueError, match=cause):
        parse_observation([{"role": "user", "content": [{"type": "image", "image": source}]}])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "content": [{"type": "input_audio"}]}, "audio and video are not"),
        ({"role": "user", "content": [{"type": "video", "video": "a"}]}, "audio and video are not"),
        (user(picture(0), role="assistant"), "an assistant message cannot have a picture"),
        (user(*[picture(0)] * (MAX_IMAGES + 1)), "over the limit of 256"),
    ],
)
def test_what_the_model_cannot_be_shown_is_refused(message, cause):
    with pytest.raises(ValueError, match=cause):
        parse_observation([message])


def test_an_agent_cannot_make_the_trainer_read_a_file():
    Path("secret.png").write_bytes(png(picture(0)))

    for part in ({"image": "secret.png"}, {"path": Path("secret.png")}, {"url": "secret.png"}):
        with pytest.raises(ValueError, match="no path is read"):
            MessageSchema.model_validate({"role": "user", "content": [{"type": "image", **part}]})


def test_rewards_get_a_string_unless_the_message_has_a_picture():
    given = [user("a", "b") | {"extra": 1}, user("a", png(picture(0)))]

    text, with_picture = (message.to_dict() for message in parse_observation(given))

    assert text == {"role": "user", "content": "a\nb", "extra": 1}
    assert with_picture == given[1]


def test_the_runs_system_prompt_keeps_a_picture_in_the_environments():
    messages = parse_observation([user("Own.", png(picture(0)), role="system")])

    (system,) = with_system("Run's.", messages)

    assert system.to_dict() == user("Run's.\n\nOwn.", png(picture(0)), role="system")
