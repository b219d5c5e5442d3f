"""The grammar of a whole reply: its thinking, then its answer or its calls, then its end."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import llguidance

from grpohub.chat.families import harmony
from grpohub.chat.families.dialects import PYTHON_TAG
from grpohub.chat.grammars.call_syntax import CallSyntax, find_call_syntaxes, find_text_header
from grpohub.chat.grammars.calls import ANY_OBJECT, call_rule
from grpohub.chat.grammars.json_values import JsonValues
from grpohub.chat.grammars.lark import (
    NOTHING,
    ControlTokens,
    Lark,
    Pattern,
    Piece,
    Rule,
    text_without,
)
from grpohub.chat.protocol import OPENING_TOKENS, Chat, RefusedMessages
from grpohub.types.grammar import Grammar
from grpohub.types.model_input import ModelInput
from grpohub.types.reply_format import ReplyFormat
from grpohub.types.tool_calls import OPEN
from grpohub.types.tool_descriptions import ToolSchemas

CACHED_GRAMMARS = 256
MAX_CAUSE_CHARACTERS = 300

_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): ")
_Thinking = Literal["opened", "allowed", "off"]


def grammar_tokenizer(tokenizer: Any) -> llguidance.LLTokenizer:
    """It is built as vLLM builds its own, so that both compute the same masks."""
    # This imports transformers, which a command without a model never loads.
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer)


class GrammarCompiler:
    """Compiles for one model. What it cannot hold a reply to raises `RefusedMessages`."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._is_harmony = chat.thinking.is_harmony
        self._cached = functools.lru_cache(CACHED_GRAMMARS)(self._grammar_or_refusal)

    def __reduce__(self) -> tuple[Any, ...]:
        return GrammarCompiler, (self._chat,)

    def compile(self, reply_format: ReplyFormat, tools: ToolSchemas, prompt: ModelInput) -> Grammar:
        """The grammar of the reply to this prompt, which shows these tools."""
        allowed = reply_format.allowed_tools
        functions = (tool["function"] for tool in tools)
        parameters = {
            function["name"]: function.get("parameters") or {}
            for function in functions
            if allowed is None or function["name"] in allowed
        }
        # The cache needs a key that hashes, so the schemas go in as JSON.
        schemas = json.dumps([reply_format.json_schema, parameters if tools else None])
        choices = replace(reply_format, json_schema=None)
        found = self._cached(choices, schemas, self._thinking_after(prompt))
        if isinstance(found, str):
            raise RefusedMessages(found)
        return found

    def _thinking_after(self, prompt: ModelInput) -> _Thinking:
        codec = self._chat.codec
        thinking = self._chat.thinking
        ending = codec.decode(prompt.ids[-OPENING_TOKENS:])
        if thinking.is_open_in(ending):
            return "opened"
        template = str(codec.tokenizer.chat_template)
        can_think = thinking.end in template or thinking.end in codec.controls
        return "allowed" if can_think and not ending.rstrip().endswith(thinking.end) else "off"

    def _grammar_or_refusal(
        self, choices: ReplyFormat, schemas: str, thinking: _Thinking
    ) -> Grammar | str:
        """A refusal is a value so that it is cached, because every episode would repeat it."""
        try:
            with _refusing("a reply cannot be held to the request's schemas"):
                return self._compile(choices, schemas, thinking)
        except RefusedMessages as refusal:
            return str(refusal)

    def _compile(self, choices: ReplyFormat, schemas: str, thinking: _Thinking) -> Grammar:
        schema, tools = json.loads(schemas)
        lark = Lark(self._controls)
        answers = []
        if not choices.requires_call:
            answers.append(self._answer(lark, schema, has_tools=tools is not None))
        if tools:
            allows_text = schema is None and not choices.requires_call
            for syntax in self._syntaxes:
                call = lark.choice(
                    self._call(lark, syntax, name, parameters, name in choices.strict_tools)
                    for name, parameters in tools.items()
                )
                answers.append(self._calls(lark, syntax, call, choices, allows_text))
        reply = lark.sequence(self._thinking(lark, thinking), lark.choice(answers))
        return Grammar(lark.source(reply), self._tokenizer)

    def _thinking(self, lark: Lark, state: _Thinking) -> Rule:
        """The thinking, with the little whitespace that a model may write around it."""
        thinking = self._chat.thinking
        space = NOTHING if self._is_harmony else lark.sequence(Pattern(r"/[ \n]{0,2}/"))
        if state == "off":
            return space
        end = thinking.end + harmony.NEXT_MESSAGE if self._is_harmony else thinking.end
        thought = lark.with_tags(text_without([thinking.end, self._chat.end_text]))
        if state == "opened":
            return lark.sequence(*thought, end, space)
        return lark.sequence(space, lark.optional(thinking.start, *thought, end, space))

    def _answer(self, lark: Lark, schema: Any, has_tools: bool) -> Rule:
        header = self._header
        if schema is not None:
            self._controls.check_absent_from(schema)
            value = JsonValues(lark, schema).rule(schema)
            return lark.sequence(header, value, self._end(lark))
        return lark.sequence(header, *lark.with_tags(self._text(has_tools)), self._end(lark))

    def _text(self, has_tools: bool) -> Pattern:
        """Text that would not be read as a call."""
        if not has_tools:
            return text_without([self._chat.end_text])
        tag = self._syntaxes[0].opening_tag
        text = text_without(
            [self._chat.end_text, OPEN, tag, harmony.END if self._is_harmony else ""]
        )
        return text if tag else Pattern(text.expression + r" & ~/\s*\{(?s:.*)/")

    def _calls(
        self, lark: Lark, syntax: CallSyntax, call: Rule, choices: ReplyFormat, allows_text: bool
    ) -> Rule:
        if not syntax.opening_tag:
            tag = lark.optional(PYTHON_TAG) if PYTHON_TAG in self._controls.ids else NOTHING
            return lark.sequence(tag, call, syntax.end, self._end(lark))
        before: list[Piece] = []
        if syntax.follows_text:
            text = lark.with_tags(self._text(has_tools=True)) if allows_text else []
            before = [self._header, *text]
        more = NOTHING
        if choices.parallel_tool_calls and syntax.between is not None:
            more = lark.repeated(syntax.between, call)
        return lark.sequence(*before, syntax.start, call, more, syntax.end, self._end(lark))

    def _call(
        self, lark: Lark, syntax: CallSyntax, name: str, parameters: Any, is_strict: bool
    ) -> Rule:
        """A tool that is not strict takes any arguments, if its schema cannot be enforced."""
        try:
            with _refusing(f"a call cannot be held to the schema of the strict tool {name!r}"):
                self._controls.check_absent_from(parameters)
                alone = Lark(self._controls)
                source = alone.source(call_rule(alone, syntax, name, parameters))
                if problem := llguidance.LLMatcher.validate_grammar(source, self._tokenizer):
                    raise ValueError(problem)
        except RefusedMessages:
            if is_strict:
                raise
            parameters = ANY_OBJECT
        return call_rule(lark, syntax, name, parameters)

    def _end(self, lark: Lark) -> str | Rule:
        return self._chat.end_text or lark.any_token(self._chat.stop_ids)

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        with _refusing("this model's tokenizer does not suit structured output"):
            return grammar_tokenizer(self._chat.codec.tokenizer)

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        added = self._chat.codec.tokenizer.added_tokens_decoder.items()
        is_special = self._tokenizer.is_special_token
        ids = {token.content: index for index, token in added if is_special(index)}
        return ControlTokens(ids, markup={*self._chat.codec.controls, OPEN})

    @functools.cached_property
    def _header(self) -> str:
        return find_text_header(self._chat)

    @functools.cached_property
    def _syntaxes(self) -> list[CallSyntax]:
        with _refusing("this model's tool calls cannot be constrained"):
            return find_call_syntaxes(self._chat, self._controls)


@contextlib.contextmanager
def _refusing(problem: str) -> Iterator[None]:
    try:
        yield
    except RefusedMessages:
        raise
    # A schema comes from outside, so any of its keywords may have a value of the wrong type.
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        # llguidance quotes the grammar, which the user never saw, and puts a regex's fault last.
        first, *lines = _PLACE_IN_GRAMMAR.sub("", str(error)).split("\n")
        faults = (line.removeprefix("error:") for line in lines if line.startswith("error:"))
        cause = first[:MAX_CAUSE_CHARACTERS] + "".join(faults)
        raise RefusedMessages(f"{problem}: {cause}") from None
