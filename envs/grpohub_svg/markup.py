"""From a model's reply to SVG that is safe to hand to the renderer."""

import io
import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element, ParseError, tostring

import defusedxml
import defusedxml.ElementTree

MAX_BYTES = 65_536
MAX_ELEMENTS = 1000
MAX_DEPTH = 32
DEFAULT_SIDE = 100.0

SHAPES = {"path", "rect", "circle", "ellipse", "line", "polyline", "polygon"}
STRUCTURE = {"svg", "g", "defs", "use", "symbol", "clipPath", "mask", "style", "title", "desc"}
PAINT = {"linearGradient", "radialGradient", "stop", "pattern", "marker", "filter"}
EFFECTS = {"feGaussianBlur", "feDropShadow", "feOffset", "feMerge", "feMergeNode", "feBlend"}
IGNORED = {"metadata", "animate", "animateTransform", "animateMotion", "set"}
TEXT = {"text", "tspan"}

_NAMESPACE = "http://www.w3.org/2000/svg"
_XLINK = "http://www.w3.org/1999/xlink"
_PIXELS = {"": 1, "px": 1, "pt": 96 / 72, "pc": 16, "mm": 96 / 25.4, "cm": 96 / 2.54, "in": 96}
_LENGTH = re.compile(rf"\s*([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)({'|'.join(_PIXELS)})\s*")
_EMBEDDED = re.compile(r"data:image/(png|jpeg);base64,(iVBORw0KGg|/9j/)[\w+/=\s]*")
_OUTSIDE_URL = re.compile(r"@import|url\((?!\s*['\"]?#)", re.IGNORECASE)
_BARE_AMPERSAND = re.compile(r"&(?!#?\w{1,32};)")
_BACKGROUND = re.compile(r"\bbackground(?=\s*:)")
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
        return SHAPES | STRUCTURE | PAINT | EFFECTS | extra


def drawing_in(reply: str) -> str:
    """The last whole <svg> element with elements inside, so that reasoning may hold a draft."""
    if "<!DOCTYPE" in reply and "<!ENTITY" in reply:
        raise BadDrawing("entities are not allowed")
    opened = list[re.Match[str]]()
    span = None
    for tag in _SVG_TAG.finditer(reply):
        if tag[0].startswith("</"):
            opening = opened.pop() if opened else None
            if opening and (span is None or reply.find("<", opening.end()) < tag.start()):
                span = opening.start(), tag.end()
        elif not tag[0].endswith("/>"):
            opened.append(tag)
    if span is None:
        raise BadDrawing("the <svg> is never closed" if "<svg" in reply else "there is no <svg>")
    return reply[span[0] : span[1]]


def checked(svg: str, side: int, allowed: Allowed) -> str:
    """The drawing on a square canvas. It is written anew, so the renderer sees what was checked."""
    if len(svg.encode(errors="replace")) > MAX_BYTES:
        raise BadDrawing(f"the drawing is over {MAX_BYTES:,} bytes")
    root = _parsed(svg)
    for element in root.iter():
        element.tag = _name(element)
        element[:] = [child for child in element if _name(child) not in IGNORED]
        if element.tag not in allowed.elements:
            raise BadDrawing(f"the element <{element.tag[:40]}> is not allowed")
        if element.tag == "style" and _OUTSIDE_URL.search("".join(element.itertext())):
            raise BadDrawing("a style may not name a file or a URL")
        element.attrib = dict(_attribute(element.tag, *item) for item in element.items())
    width, height = (_pixels(root.get(name, "")) for name in ("width", "height"))
    box = f"0 0 {width or height or DEFAULT_SIDE} {height or width or DEFAULT_SIDE}"
    box = root.attrib.pop("viewbox", box)
    root.set("style", _BACKGROUND.sub("background-color", root.get("style", "")))
    canvas = {"xmlns": _NAMESPACE, "width": str(side), "height": str(side)}
    root.attrib = {"viewBox": box, **root.attrib, **canvas}
    return tostring(root, encoding="unicode")


def _parsed(svg: str) -> Element:
    # A browser forgives these inside a page, which is where models learned to write SVG.
    first, *comments = svg.split("<!--")
    svg = _BARE_AMPERSAND.sub("&amp;", first + "".join(c.partition("-->")[2] for c in comments))
    if "xlink:" in svg and "xmlns:xlink" not in svg:
        svg = svg.replace("<svg", f'<svg xmlns:xlink="{_XLINK}"', 1)
    depth = count = 0
    try:
        events = defusedxml.ElementTree.iterparse(
            io.StringIO(svg), ("start", "end"), forbid_dtd=True
        )
        for event, _ in events:
            depth += 1 if event == "start" else -1
            count += event == "start"
            if depth > MAX_DEPTH:
                raise BadDrawing(f"elements nest more than {MAX_DEPTH} deep")
            if count > MAX_ELEMENTS:
                raise BadDrawing(f"there are more than {MAX_ELEMENTS:,} elements")
    except (ParseError, UnicodeError, defusedxml.DefusedXmlException) as error:
        raise BadDrawing(f"it is not well-formed XML: {error}") from None
    return events.root


def _name(element: Element) -> str:
    return element.tag.removeprefix(f"{{{_NAMESPACE}}}")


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
