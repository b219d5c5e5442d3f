import base64
import io
from pathlib import Path

import pytest
from PIL import Image

from grpohub_svg.markup import Allowed, BadDrawing
from grpohub_svg.rendering import render

RED, WHITE = (255, 0, 0), (255, 255, 255)
BOX = '<rect width="50" height="50" fill="red"/>'


def svg(body, attributes='viewBox="0 0 100 100"'):
    return f"<svg {attributes}>{body}</svg>"


def picture(reply, **allowed):
    return Image.open(io.BytesIO(render(reply, 100, Allowed(**allowed)))).convert("RGB")


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "PNG")
    return file.getvalue()


def doubling(levels):
    groups = (f'<g id="g{n + 1}"><use href="#g{n}"/><use href="#g{n}"/></g>' for n in range(levels))
    return svg(f'<defs><g id="g0">{BOX}</g>{"".join(groups)}</defs><use href="#g{levels}"/>')


@pytest.mark.parametrize(
    "reply",
    [
        svg(BOX),
        svg(BOX, ""),
        svg(BOX, 'xmlns="http://www.w3.org/2000/svg" width="100" height="100"'),
        svg(BOX, 'width="100%" height="100%"'),
        svg('<rect width="1cm" height="1cm" fill="red"/>', 'width="2cm" height="20mm"'),
        svg('<rect width="5e8" height="5e8" fill="red"/>', 'width="1e9" height="1000000000"'),
        svg(f'<defs><g id="b">{BOX}</g></defs><use xlink:href="#b"/>'),
        svg(f'<g id="loop">{BOX}<use href="#loop"/></g>'),
        svg(f"<svg>{BOX}</svg>"),
        svg('<rect width="200" height="200" fill="red"/>', 'viewbox="0 0 400 400"'),
        svg(f"<!-- -- Sky -- --><title>Sun & moon</title><metadata><x/></metadata>{BOX}"),
        svg('<style>.a{fill:red}</style><rect class="a" width="50" height="50"><animate/></rect>'),
        svg('<path d="M50 0H100V100H0V50H50z" fill="#fff"/>', 'style="background: red"'),
        svg(BOX) + f"\n- `{svg('...')}` defines the canvas",
        f'Use an <svg> tag. Not {svg("<g/>")}, but:\n```xml\n<?xml version="1.0"?>{svg(BOX)}\n```',
    ],
)
def test_ways_to_write_one_drawing_give_one_picture(reply):
    image = picture(reply)
    corners = [image.getpixel(point) for point in ((1, 1), (48, 48), (52, 52), (98, 1))]
    assert (image.size, corners) == ((100, 100), [RED, RED, WHITE, WHITE])


def test_a_wide_drawing_is_centred_on_the_square_canvas():
    image = picture(svg('<rect width="200" height="100" fill="red"/>', 'width="200" height="100"'))
    assert [image.getpixel((50, y)) for y in (20, 30, 70, 80)] == [WHITE, RED, RED, WHITE]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("A red box.", "there is no <svg>"),
        (svg(BOX)[:40], "never closed"),
        ("<svg " * 100_000, "never closed"),
        (svg("<rect>"), "not well-formed"),
        (svg("<desc>\ud800\x00</desc>"), "not well-formed"),
        (svg(""), "blank"),
        (svg(BOX, 'width="1e9" height="1e9"'), "blank"),
        (svg("<g>" * 1000 + BOX + "</g>" * 1000), "nest more than 32"),
        (svg("<g/>" * 2000), "more than 1,000 elements"),
        (svg(f"<desc>{'x' * 70_000}</desc>"), "over 65,536 bytes"),
        (svg('<use id="a" href="#b"/><use id="b" href="#a"/>'), "blank|refused"),
        (doubling(40), "took over|refused|crashed"),
        (
            svg(f'<path d="M0 0{"h99v1h-99" * 9}" stroke="red" stroke-linecap="round" '
                'stroke-width="50" stroke-dasharray="0.001"/>'),
            "took over|crashed",
        ),
        (svg("<text>a red circle</text>"), "<text> is not allowed"),
        (svg("<script>alert(1)</script>"), "<script> is not allowed"),
        (svg("<style>@import 'a.css'</style>"), "a file or a URL"),
        (svg('<circle r="40" filter="drop-shadow(9999999999 0)"/>'), "crashed"),
        (svg('<filter><feImage href="#a"/></filter>'), "<feImage> is not allowed"),
        (svg(BOX, 'onload="alert(1)"'), "scripts"),
        (svg('<image href="a.png"/>'), "<image> is not allowed"),
        (svg('<use href="a.svg#b"/>'), "a file or a URL"),
        (svg('<rect fill="url( a.svg#b)"/>'), "a file or a URL"),
        ('<!DOCTYPE svg [<!ENTITY a SYSTEM "a.txt">]>' + svg("&a;"), "entities"),
        (svg("&a;"), "undefined entity"),
    ],
    ids=lambda value: ascii(value)[-40:],
)  # fmt: skip
def test_a_bad_drawing_gives_its_reason_and_the_next_one_renders(reply, reason):
    with pytest.raises(BadDrawing, match=reason):
        picture(reply)
    assert picture(svg(BOX)).getpixel((1, 1)) == RED


def test_allowed_images_are_embedded_ones_only():
    (secret := Path("secret.png").resolve()).write_bytes(png("red"))
    nested = base64.b64encode(svg(f'<image href="{secret}"/>').encode()).decode()
    wrong = [secret, secret.as_uri(), "#secret.png", f"data:image/png;base64,{nested}"]
    for href in wrong:
        for name in ("href", "xlink:href"):
            with pytest.raises(BadDrawing, match="a file or a URL"):
                picture(svg(f'<image {name}="{href}" width="9" height="9"/>'), images=True)
    href = f"data:image/png;base64,{base64.b64encode(png('red')).decode()}"
    image = picture(svg(f'<image href="{href}" width="100" height="100"/>'), images=True)
    assert image.getpixel((50, 50)) == RED


@pytest.mark.parametrize("font", ["", 'font-family="Arial"', 'font-family="sans-serif"'])
def test_allowed_text_is_drawn(font):
    image = picture(svg(f'<text y="80" font-size="90" fill="red" {font}>H</text>'), text=True)
    assert RED in {colour for _, colour in image.getcolors()}
