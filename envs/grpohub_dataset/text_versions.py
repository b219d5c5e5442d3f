"""What versions 1 and 2 refuse, since they read no pictures.

A stored run must go on with any row that it took for text, so these rules must never grow.
"""

import re
from collections.abc import Mapping
from typing import Any

from grpohub_dataset.image_store import StoredImage
from grpohub_dataset.media import find_media, is_hub_media

_ENCODED = re.compile(r"data:image/(png|jp|gif|webp)|iVBORw0KGgo|/9j/4")
_NAME = re.compile(r"image|img|picture|photo|figure|diagram|screenshot|video", re.IGNORECASE)
_FILE = re.compile(r"""^https?://|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4)["'\]}\s]*$""", re.IGNORECASE)


def refuse_media(row: Mapping[str, Any]) -> None:
    for column, value in row.items():
        if find_media(column, value) and _was_refused(column, value):
            raise ValueError(
                f"the column {column!r} holds pictures or other media, and pictures are read only "
                "from version 3; leave out the setting `version`"
            )


def _was_refused(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return bool(_ENCODED.match(value) or (_NAME.search(name) and _FILE.search(value)))
    if isinstance(value, list):
        return any(_was_refused(name, item) for item in value)
    if isinstance(value, dict) and not is_hub_media(value):
        named = ((name if k in ("url", "src", "path") else str(k), v) for k, v in value.items())
        return any(_was_refused(key, item) for key, item in named)
    return isinstance(value, dict | StoredImage) or find_media(name, value) == "image"
