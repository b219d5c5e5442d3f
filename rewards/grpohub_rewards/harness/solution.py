"""The reply's process: it runs the code, and then answers the tests' requests."""

from __future__ import annotations

import operator
import re
import sys

from grpohub_rewards.harness.messages import Channel, decode, encode

# Importing `typing` would slow every run down.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any, NoReturn


def compile_prompt(prompt: str) -> CodeType:
    """The prompt's code, which may end at a signature. An instruction in prose is no code."""
    return first_that_compiles([prompt, f"{prompt}\n    pass", ""])


def first_that_compiles(sources: list[str]) -> CodeType:
    for source in sources[:-1]:
        try:
            return compile(source, "<solution>", "exec", dont_inherit=True)
        except SyntaxError:
            continue
    return compile(sources[-1], "<solution>", "exec", dont_inherit=True)


def new_module(name: str) -> dict[str, Any]:
    sys.modules[name] = type(sys)(name)
    return vars(sys.modules[name])


def load(prompt: str, code: str, names: list[str]) -> dict[str, Any]:
    """Run the code, which is whole definitions or the body of the prompt's last function."""
    sources = [code]
    if prompt:
        # A body may have its indentation, or have lost that of its first line, or of all lines.
        bodies = [code, f"    {code}", "    " + code.replace("\n", "\n    ")]
        continued = [f"{prompt}\n{body}" for body in bodies[0 if code[:1].isspace() else 1 :]]
        is_whole = re.search(rf"^(def +{names[0]}\b|{names[0]} *=)", code, re.MULTILINE)
        sources = [code, *continued] if is_whole else continued
    namespace = new_module("solution")
    exec(compile_prompt(prompt), namespace)
    exec(first_that_compiles(sources), namespace)
    return namespace


def call(function: Any, arguments: Any, options: Any) -> tuple[Any, Any]:
    """The result, and if that is None the arguments, which may have been changed in place."""
    result = function(*arguments, **options)
    return result, [*arguments, *options.values()] if result is None else []


def serve(channel: Channel) -> NoReturn:
    namespace = load(*channel.receive())
    objects: dict[int, Any] = {}
    operations: dict[str, Callable[..., Any]] = {
        "global": lambda name: namespace[name],
        "call": call,
        "next": lambda iterator: [item for _, item in zip([0], iterator)],  # noqa: B905
        "getitem": operator.getitem,
        **{function.__name__: function for function in (getattr, setattr, iter, len, bool)},
    }

    def reference(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    while True:
        operation, *arguments = decode(channel.receive(), objects.__getitem__)
        try:
            channel.send([None, encode(operations[operation](*arguments), reference)])
        except Exception as error:
            builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            channel.send([builtin.__name__, str(error)])
