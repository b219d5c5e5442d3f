"""From a model's reply to SVG that is safe to hand to the renderer."""

import io
import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element, ParseError, tostring

import defusedxml
import defusedxml.ElementTree

MOST_BYTES, MOST_ELEMENTS, MOST_DEPTH = 65_536, 1000, 32
DEFAULT_SIDE = 100.0

SHAPES = {"path", "rect", "circle", "ellipse", "line", "polyline", "polygon"}
STRUCTURE = {"svg", "g", "defs", "use", "symbol", "clipPath", "title", "desc"}
PAINT = {"linearGradient", "radialGradient", "stop"}
TEXT = {"text", "tspan"}

_NAMESPACE, _XLINK = "http://www.w3.org/2000/svg", "http://www.w3.org/1999/xlink"
_PIXELS = {"": 1, "px": 1, "pt": 96 / 72, "pc": 16, "mm": 96 / 25.4, "cm": 96 / 2.54, "in": 96}
_LENGTH = re.compile(rf"\s*([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)({'|'.join(_PIXELS)})\s*")
_EMBEDDED = re.compile(r"data:image/(png|jpeg);base64,(iVBORw0KGg|/9j/)[\w+/=\s]*")
_OUTSIDE_URL = re.compile(r"url\((?!\s*['\"]?#)", re.IGNORECASE)
# An empty element counts as opened and closed.
_SVG_TAG = re.compile(r"<svg(?:[\s/][^<>]*+)?>|</svg\s*>")


class BadDrawing(Exception):
    """Why a reply gives no picture."""


@dataclass(frozen=True)
class Allowed:
    text: bool = False
    images: bool = False

    @property
    def elements(self) -> set[str]:
        extra = (TEXT if self.text else set()) | ({"image"} if self.images else set())
        return SHAPES | STRUCTURE | PAINT | extra


def drawing_in(reply: str) -> str:
    """The last whole <svg> element that has content, so that reasoning may hold a draft."""
    if "<!DOCTYPE" in reply and "<!ENTITY" in reply:
        raise BadDrawing("entities are not allowed")
    starts, span = list[int](), None
    for tag in _SVG_TAG.finditer(reply):
        if tag[0].startswith("</"):
            span = (starts.pop(), tag.end()) if starts else span
        elif not tag[0].endswith("/>"):
            starts.append(tag.start())
    if span is None:
        raise BadDrawing("the <svg> is never closed" if "<svg" in reply else "there is no <svg>")
    return reply[span[0] : span[1]]


def checked(svg: str, side: int, allowed: Allowed) -> str:
    """The drawing on a square canvas. It is written anew, so the renderer sees what was checked."""
    if len(svg.encode(errors="replace")) > MOST_BYTES:
        raise BadDrawing(f"the drawing is over {MOST_BYTES:,} bytes")
    root = _parsed(svg)
    for element in root.iter():
        element.tag = element.tag.removeprefix(f"{{{_NAMESPACE}}}")
        if element.tag not in allowed.elements:
            raise BadDrawing(f"the element <{element.tag[:40]}> is not allowed")
        element.attrib = dict(_attribute(element.tag, *item) for item in element.items())
    width, height = (_pixels(root.get(name, "")) for name in ("width", "height"))
    box = f"0 0 {width or height or DEFAULT_SIDE} {height or width or DEFAULT_SIDE}"
    canvas = {"xmlns": _NAMESPACE, "width": str(side), "height": str(side)}
    root.attrib = {"viewBox": box, **root.attrib, **canvas}
    return tostring(root, encoding="unicode")


def _parsed(svg: str) -> Element:
    if "xlink:" in svg and "xmlns:xlink" not in svg:  # browsers forgive this inside a page
        svg = svg.replace("<svg", f'<svg xmlns:xlink="{_XLINK}"', 1)
    depth = count = 0
    try:
        events = defusedxml.ElementTree.iterparse(
            io.StringIO(svg), ("start", "end"), forbid_dtd=True
        )
        for event, _ in events:
            depth += 1 if event == "start" else -1
            count += event == "start"
            if depth > MOST_DEPTH:
                raise BadDrawing(f"elements nest more than {MOST_DEPTH} deep")
            if count > MOST_ELEMENTS:
                raise BadDrawing(f"there are more than {MOST_ELEMENTS:,} elements")
    except (ParseError, UnicodeError, defusedxml.DefusedXmlException) as error:
        raise BadDrawing(f"it is not well-formed XML: {error}") from None
    return events.root


def _attribute(tag: str, name: str, value: str) -> tuple[str, str]:
    if name.rpartition("}")[2] == "href":
        # The renderer takes anything else in an image's href for the path of a file.
        if not (_EMBEDDED.fullmatch(value) if tag == "image" else value.startswith("#")):
            raise BadDrawing("an href may not name a file or a URL")
        return "href", value
    if name.lower().startswith("on"):
        raise BadDrawing("scripts are not allowed")
    if _OUTSIDE_URL.search(value):
        raise BadDrawing("url() may not name a file or a URL")
    return name, value


def _pixels(length: str) -> float:
    match = _LENGTH.fullmatch(length) if len(length) < 40 else None
    return float(match[1]) * _PIXELS[match[2]] if match else 0.0
