"""The reward for JSON that fits a schema."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jsonschema
import referencing

import grpohub as gh
from grpohub_rewards.code_blocks import blocks_in
from grpohub_rewards.tags import answer_in

SECONDS = 2.0
MEMORY = 2**29


@gh.reward
class JsonSchema:
    """1 if the reply is JSON that fits `schema`, or else `task.data["schema"]`, and 0 if not.

    The JSON may stand in a code fence, with prose around it. Nothing is fetched for a `$ref`.
    """

    def __init__(self, schema: dict[str, Any] | str | None = None, tag: str = "") -> None:
        self._schema = None if schema is None else _checked(schema)
        self._tag = tag
        # A reply can keep one of the schema's patterns backtracking for ever.
        self._fits = gh.isolated(_fits, SECONDS, MEMORY)
        self.concurrency = vars(self._fits)["concurrency"]

    def __call__(self, episode: gh.Episode) -> float:
        schema = self._schema
        if schema is None:
            if "schema" not in episode.task.data:
                raise ValueError(
                    f"task {episode.task.id!r} has no data['schema'], and the option `schema` is "
                    "not set"
                )
            schema = _checked(episode.task.data["schema"])
        if (given := answer_in(episode.reply, self._tag)) is None:
            return 0.0
        try:
            return float(self._fits(given, schema))
        except (TimeoutError, MemoryError, ChildProcessError):
            return 0.0


def _checked(given: Mapping[str, Any] | str) -> Any:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
        if not isinstance(schema, Mapping):
            raise ValueError("it must be an object")
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except (ValueError, RecursionError, jsonschema.SchemaError) as error:
        reason = getattr(error, "message", error)
        raise gh.UsageError(f"the JSON schema is not valid: {reason}.") from error
    return schema


def _fits(text: str, schema: Any) -> bool:
    # An empty registry, because the default one fetches a remote `$ref`.
    kind = jsonschema.validators.validator_for(schema)
    validator = kind(schema, registry=referencing.Registry())
    try:
        return validator.is_valid(json.loads(_unfenced(text), parse_constant=refuse_constant))
    except (ValueError, OverflowError, RecursionError):
        return False
    except referencing.exceptions.Unresolvable as error:
        raise LookupError(f"the schema's $ref {error.ref!r} is not in the schema") from None


def _unfenced(reply: str) -> str:
    """The last code block of JSON, or the reply itself if it has none."""
    # Backticks in a reply that is JSON from its start are inside a string.
    if reply.startswith(("{", "[", '"')) and not re.search(r"^ *```", reply, re.MULTILINE):
        return reply
    if blocks := [code for language, code in blocks_in(reply) if language in ("json", "")]:
        return blocks[-1]
    if reply.count("```") < 2:
        return reply
    inline = reply.partition("```")[2].rpartition("```")[0]
    return re.sub(r"(?i)\Ajson", "", inline)


def refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
