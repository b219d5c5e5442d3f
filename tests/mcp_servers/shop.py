"""A server on the official SDK. With a transport and a socket's descriptor, it serves HTTP."""

import base64
import io
import os
import socket
import sys

import PIL.Image
import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import PlainTextResponse, RedirectResponse

server = MCPServer("shop", instructions="Prices are in cents.")
basket = []


def png(size):
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (size, size), os.urandom(3 * size * size)).save(file, "PNG")
    return file.getvalue()


@server.tool()
def buy(item: str, count: int = 1) -> list[str]:
    """Put something into the basket."""
    if item == "moon":
        raise ToolError("that is not for sale")
    basket.extend([item] * count)
    return basket


@server.tool(name="get-price")
def get_price(item: str) -> int:
    return 10 * len(item)


@server.tool()
def photo(size: int) -> Image:
    return Image(data=png(size), format="png")


@server.tool()
def receipt() -> types.CallToolResult:
    def blob(uri, data, media_type):
        encoded = base64.b64encode(data).decode()
        resource = types.BlobResourceContents(uri=uri, blob=encoded, mime_type=media_type)
        return types.EmbeddedResource(resource=resource)

    note = types.TextResourceContents(uri="shop://note", text="Thank you")
    content = [
        types.TextContent(text="Paid."),
        types.EmbeddedResource(resource=note),
        blob("shop://rows", b"a,b", "text/csv"),
        types.ResourceLink(uri="shop://terms", name="terms"),
        blob("shop://stamp", png(8), "image/png"),
    ]
    return types.CallToolResult(content=content, structured_content={"total": 30, "paid": True})


@server.tool()
def header(name: str, context: Context) -> str:
    return f"it is {context.request_context.request.headers[name]}"


def with_faults(app):
    """The header X-Shop must be right, and a call of `buy` for "status 503" gets that status."""

    async def serve(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        if scope["path"].startswith("/moved/"):
            elsewhere = f"http://localhost:{scope['server'][1]}{scope['path']}"
            return await RedirectResponse(elsewhere)(scope, receive, send)
        first = await receive()
        status = first.get("body", b"").partition(b"status ")[2][:3]
        if dict(scope["headers"]).get(b"x-shop") != os.environ["SHOP_KEY"].encode():
            status = 401
        if status:
            return await PlainTextResponse("no", int(status))(scope, receive, send)
        pending = [first]

        async def receive_again():
            return pending.pop() if pending else await receive()

        return await app(scope, receive_again, send)

    return serve


if len(sys.argv) == 1:
    server.run()
else:
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
    config = uvicorn.Config(with_faults(app), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
