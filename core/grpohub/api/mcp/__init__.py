"""The MCP servers of a `ToolEnv`.

`entries.py` reads `mcp_servers`, and `toolset.py` holds one episode's servers and their tools. The
other files import the SDK, so they are loaded only when a server starts.
"""
