"""From the result of an MCP tool to what a tool in Python would return."""

import base64
import json
from collections.abc import Iterator
from typing import Any

from mcp import types

from grpohub.secrets.redaction import redact_data


def as_parts(result: types.CallToolResult) -> list[dict[str, Any]] | None:
    """What the model sees. Raises `ValueError` for content that a model cannot be shown."""
    items = _items(result)
    if _has_more_data(result):
        items.append(json.dumps(redact_data(result.structured_content), ensure_ascii=False))
    if result.is_error:
        first = items.pop(0) if items and isinstance(items[0], str) else "the tool failed"
        items.insert(0, f"Error: {first}")
    parts = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    return parts or None


def as_data(result: types.CallToolResult) -> Any:
    """What the model's code gets: the one thing that the result holds, or else a list of them."""
    items = _items(result)
    data = redact_data(result.structured_content)
    if isinstance(data, dict) and data.keys() == {"result"}:
        # This is how the SDKs send a value that is not an object.
        data = data["result"]
    if _has_more_data(result):
        items.append(data)
    elif data is not None:
        return data
    return items[0] if len(items) == 1 else items or None


def _items(result: types.CallToolResult) -> list[Any]:
    """A string for each text, and a part for each picture."""
    items = (item for block in result.content for item in _read(block))
    # A server may quote the key that it was given.
    return [redact_data(item) if isinstance(item, str) else item for item in items]


def _read(block: types.ContentBlock) -> Iterator[Any]:
    if isinstance(block, types.TextContent):
        yield block.text
    elif isinstance(block, types.ResourceLink):
        yield block.model_dump_json(by_alias=True, exclude_none=True, exclude={"meta", "icons"})
    elif isinstance(block, types.EmbeddedResource):
        resource = block.resource
        yield f"{resource.uri}:"
        if isinstance(resource, types.TextResourceContents):
            yield resource.text
        else:
            yield _media(resource.blob, resource.mime_type or "application/octet-stream")
    else:
        yield _media(block.data, block.mime_type)


def _media(encoded: str, media_type: str) -> Any:
    if media_type.startswith("image/") and "svg" not in media_type:
        return {"type": "image", "data": encoded, "mimeType": media_type}
    try:
        if not media_type.startswith(("audio/", "video/")):
            return base64.b64decode(encoded).decode()
    except UnicodeDecodeError:
        pass
    raise ValueError(f"it holds {media_type!r}, and a model can be shown only text and pictures")


def _has_more_data(result: types.CallToolResult) -> bool:
    """Whether there is structured content that the other content does not just repeat."""
    data = result.structured_content
    if data is None:
        return False
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in result.content]
    values = [data, *data.values()] if isinstance(data, dict) and len(data) == 1 else [data]
    is_repeated = (_spell(texts, [v]) or _spell(texts, v) or v == blocks for v in values)
    return not (result.content and any(is_repeated))


def _spell(texts: list[str], values: Any) -> bool:
    """Whether each text is its value, or its value as JSON."""
    if not isinstance(values, list) or len(values) != len(texts):
        return False
    try:
        pairs = zip(texts, values, strict=True)
        return all(text == value or json.loads(text) == value for text, value in pairs)
    except (ValueError, RecursionError):
        return False
