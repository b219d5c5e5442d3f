"""A tool's JSON schema and argument check, from its type hints and docstring."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from grpohub.api.parts import mark_of
from grpohub.api.validation import options_model, values_of
from grpohub.errors import ToolError, UsageError, blame


@dataclass(frozen=True)
class Tool:
    arguments: type[pydantic.BaseModel]
    schema: dict[str, Any]
    """The tool's definition in OpenAI's form, which chat templates take."""
    result_type: str = ""
    result_description: str = ""

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the method takes them. Raises `ToolError`."""
        try:
            return values_of(self.arguments.model_validate(arguments))
        except pydantic.ValidationError as error:
            name = self.schema["function"]["name"]
            problems = (
                f"{'.'.join(map(str, p['loc'])):.80}: {p['msg']}" for p in error.errors()[:3]
            )
            raise ToolError(f"invalid arguments for {name}: {'; '.join(problems)}") from None


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title repeats the name, and costs tokens in every prompt.


@functools.cache
def tools_of(cls: type) -> dict[str, Tool]:
    """The marked methods, in the order of definition. A method that overrides a tool is one too."""
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    marked = {
        name: member
        for name, member in members
        if "tool" in (mark_of(member), mark_of(getattr(member, "__func__", None)))
    }
    for name, member in marked.items():
        if isinstance(member, staticmethod | classmethod):
            raise UsageError(f"the tool {name!r} must be an ordinary method that takes self.")
    methods = {name: getattr(cls, name) for name in marked}
    return {
        name: _tool(name, method, method.__doc__ or marked[name].__doc__ or "")
        for name, method in methods.items()
        if method is not None
    }


def _tool(name: str, method: Callable[..., Any], docstring: str) -> Tool:
    import docstring_parser

    with blame(f"the arguments of the tool {name!r} have no JSON schema"):
        arguments = options_model(method, finite=True)
        parameters = arguments.model_json_schema(schema_generator=_SchemaWithoutTitles)
    del parameters["title"]
    doc = docstring_parser.parse(inspect.cleandoc(docstring))
    for parameter in doc.params:
        if parameter.arg_name in parameters["properties"] and parameter.description:
            text = _one_line(parameter.description)
            parameters["properties"][parameter.arg_name]["description"] = text
    function = {"name": name, "description": _one_line(doc.description), "parameters": parameters}
    returns = _one_line(doc.returns.description) if doc.returns else ""
    schema = {"type": "function", "function": function}
    return Tool(arguments, schema, result_type=_result_type(method), result_description=returns)


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _result_type(method: Callable[..., Any]) -> str:
    """The return annotation, without the names of modules."""
    annotation = inspect.signature(method).return_annotation
    if annotation is inspect.Signature.empty:
        return ""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b[A-Za-z_][\w.<>]*\.(?=[A-Za-z_])", "", text)
