"""A server's actions as the model's tools."""

from dataclasses import dataclass

from grpohub_openenv.client import Json, Session

ACTION_TOOL = "step"
_MCP_FIELDS = {"metadata", "type", "tool_name", "arguments"}


@dataclass(frozen=True)
class Tools:
    schemas: list[Json]
    """In OpenAI's form."""
    is_mcp: bool
    """Whether the server has tools of its own. If not, its action is the only tool."""

    @property
    def names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]

    def action(self, name: str, arguments: Json) -> Json:
        """The action that a call stands for."""
        if self.is_mcp:
            return {"type": "call_tool", "tool_name": name, "arguments": arguments}
        return arguments


async def discover_tools(session: Session, action_schema: Json) -> Tools:
    """The server's own tools if it takes MCP's actions, and otherwise one tool for its action."""
    if _takes_mcp_actions(action_schema):
        listing = await session.request("step", {"type": "list_tools"})
        if tools := listing["observation"].get("tools"):
            schemas = [_tool(t["name"], t["description"], t["input_schema"]) for t in tools]
            return Tools(schemas, is_mcp=True)
        raise RuntimeError(f"the OpenEnv server lists no tools; see its log. It sent {listing}")
    parameters = {k: v for k, v in action_schema.items() if k not in ("title", "description")}
    # Every action inherits `metadata`, which is for the client and not for the model.
    fields = action_schema.get("properties", {})
    parameters["properties"] = {name: field for name, field in fields.items() if name != "metadata"}
    description = action_schema.get("description") or "Take an action."
    return Tools([_tool(ACTION_TOOL, description, parameters)], is_mcp=False)


def _takes_mcp_actions(action_schema: Json) -> bool:
    fields = action_schema.get("properties", {})
    is_mcp_type = fields.get("type", {}).get("const") in ("call_tool", "list_tools")
    return action_schema.get("title") == "Action" or (is_mcp_type and fields.keys() <= _MCP_FIELDS)


def _tool(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
