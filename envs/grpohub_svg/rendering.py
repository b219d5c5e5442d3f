"""From a reply to a picture, with resvg in a process that can be killed."""

import io
import tempfile
from pathlib import Path
from typing import Any

import resvg_py
from PIL import Image, ImageFont

import grpohub as gh
from grpohub_svg.markup import Allowed, BadDrawing, checked, drawing_in

SECONDS = 0.7
MEMORY = 2**29
FAINTEST = 245
"""A picture with no channel darker than this is blank."""


def rasterise(svg: str, text: bool = False) -> bytes:
    """A PNG on white. Call it directly only with SVG that no model wrote."""
    options: dict[str, Any] = {"background": "white", "dpi": 96, "skip_system_fonts": True}
    if not text:
        return resvg_py.svg_to_bytes(svg, **options)
    # All text is set in the font that comes with Pillow, so that it is the same on every machine.
    font: Any = ImageFont.load_default(size=16)
    kinds = ("font", "serif", "sans_serif", "cursive", "fantasy", "monospace")
    options |= {f"{kind}_family": font.getname()[0] for kind in kinds}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "font.otf")).write_bytes(font.font_bytes)
        return resvg_py.svg_to_bytes(svg, font_files=[str(file)], **options)


# Limits on the markup are not enough: a 200-byte path with tiny dashes takes minutes.
_rasterise_isolated = gh.isolated(rasterise, SECONDS, MEMORY)


def render(reply: str, side: int, allowed: Allowed) -> bytes:
    """The reply's drawing as a square PNG. Raises `BadDrawing` for whatever a reply can cause."""
    svg = checked(drawing_in(reply), side, allowed)
    try:
        png = _rasterise_isolated(svg, allowed.text)
    except TimeoutError:
        raise BadDrawing(f"rendering took over {SECONDS:g} s") from None
    except (MemoryError, ChildProcessError):
        raise BadDrawing("the renderer crashed or ran out of memory") from None
    except ValueError as error:
        raise BadDrawing(f"the renderer refused it: {error}") from None
    if min(Image.open(io.BytesIO(png)).convert("RGB").tobytes()) >= FAINTEST:
        raise BadDrawing("the picture is blank")
    return png
