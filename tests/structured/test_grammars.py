"""Grammars for real chat templates allow only valid replies, and allow a model's own way."""

import datetime
import enum
import functools
import ipaddress
import json
import pathlib
import random
import types
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers
import transformers

import tiny
from grpohub.chat.codec import Codec
from grpohub.chat.families import dialects
from grpohub.chat.families.thinking import THINK_TAGS
from grpohub.chat.grammars import lark
from grpohub.chat.grammars.compiler import GrammarCompiler
from grpohub.chat.protocol import RefusedMessages
from grpohub.chat.template_chat import TemplateChat
from grpohub.chat.token_history import TokenHistory
from grpohub.types.json_schemas import alternatives
from grpohub.types.messages import Message
from grpohub.types.model_input import ModelInput
from grpohub.types.reply_format import ANY_JSON_OBJECT, ReplyFormat
from grpohub.types.sampling import Completion
from grpohub.types.tool_calls import Call, as_message, read_calls, write_call
from templates import chat_of

FAMILIES = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "glm4moe", "glm5"),
    *("llama3_1", "mistral_medium_3_5", "mistral_v3", "gptoss", "gemma4_v10", "smollm2", "gemma"),
    *("deepseekv4_1_flash", "nemotron_3_nano", "qwen3 by its renderer"),
]
EXTRA_TOKENS = {
    "llama3_1": ["<|python_tag|>"],
    "glm5": ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    "gemma": ["<b>", "<tool_call>"],
    "gemma4_v10": ["<b>"],
}
"""Gemma has tokens for HTML's tags. Some models have one for a call that their template lacks."""


class Size(enum.Enum):
    SEVEN = "7"
    LARGE = "large"


class Place(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=4)
    inside: "Place | None" = None


class Booking(pydantic.BaseModel):
    name: str
    nights: int = pydantic.Field(ge=1, le=30)
    code: str | None = pydantic.Field(None, pattern=r"^[A-Z]\d/$")
    day: datetime.date | None = None
    floor: Literal["none", 3] | None = None
    place: Place | None = None
    size: Size = Size.LARGE
    tags: list[Literal["a,b:", "None"]] = pydantic.Field([], max_length=2)


def tool(name, parameters):
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


BOOKING = Booking.model_json_schema()
NO_ARGUMENTS = {"type": "object", "properties": {}}
TOOLS = [tool("book", BOOKING), tool("book_again", NO_ARGUMENTS)]
STRICT = frozenset({"book", "book_again"})


@functools.cache
def family(name):
    template, _, renderer = name.partition(" by its ")
    chat = chat_of(template, template if renderer else None, EXTRA_TOKENS.get(template, ()))
    return chat, GrammarCompiler(chat)


def start(name, reply_format, tools=TOOLS):
    chat, compiler = family(name)
    tokens = TokenHistory(chat, tools)
    prompt = tokens.prompt([Message.of("user", "Book it.")])
    return tokens, compiler.compile(reply_format, tools, prompt)


@functools.cache
def tempting_ids(name):
    """What closes a string or opens a tag, as control tokens and spelled out."""
    codec = family(name)[0].codec
    phrases = ["<tool_call>", "</tool_call>", "\n</parameter>", "</arg_value>", '"', "}", "{"]
    phrases += ["</think>", "[TOOL_CALLS]", *codec.controls]
    phrases += ["</\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE} parameter>"]
    spelled = [codec.encode(text, continues=True) for text in phrases]
    spelled += [codec.encode(codec.escape(text), continues=True) for text in phrases]
    call = as_message(write_call("book_again", {}), 0)
    spelled += [start(name, ReplyFormat())[0].tokenize_reply(call).ids] * 8
    return spelled + [codec.encode("<|channel|>commentary")] * 4


def random_walk(grammar, name, rng):
    stop_ids = family(name)[0].stop_ids
    # Asking the parser directly saves the hop to another thread that a batch of masks takes.
    parser = grammar.matcher().state
    ids = []
    wanted = []
    while not (ids and ids[-1] in stop_ids):
        allowed = parser.compute_logit_bias()
        if not wanted and rng.random() < 0.7:
            wanted = list(rng.choice(tempting_ids(name)))
        if wanted and allowed[wanted[0]]:
            ids.append(wanted.pop(0))
        else:
            wanted = []
            ids.append(int(rng.choice(np.frombuffer(allowed, np.uint8).nonzero()[0])))
        assert parser.consume_token(ids[-1]), parser.get_error()
    return ids


def random_replies(name, reply_format, tools=TOOLS, count=12):
    rng = random.Random(0)
    for _ in range(count):
        tokens, grammar = start(name, reply_format, tools)
        ids = random_walk(grammar, name, rng)
        yield tokens.add_completion(Completion(ids, [0.0] * len(ids), cut_off=False)).text


def validate(value, schema):
    """Unlike `jsonschema.validate`, this spends no time on checking the schema."""
    formats = jsonschema.FormatChecker()
    jsonschema.Draft202012Validator(schema, format_checker=formats).validate(value)


def check_calls(text):
    calls = read_calls(text)
    for call in calls:
        assert call.problem is None, text
        if call.name == "book":
            validate(call.arguments, BOOKING)
        else:
            assert call == Call("book_again", {})
    return [call.name for call in calls]


def allows(name, reply_format, message, tools=TOOLS):
    """Whether the grammar has a path for the message as the model's template writes it."""
    tokens, grammar = start(name, reply_format, tools)
    return not grammar.follow(tokens.tokenize_reply(message).ids).error


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_is_made_and_valid(name):
    texts = random_replies(name, ReplyFormat(requires_call=True, strict_tools=STRICT), count=24)
    called = list(map(check_calls, texts))
    assert all(called)
    assert {name for names in called for name in names} == STRICT


@pytest.mark.parametrize("name", FAMILIES)
def test_only_an_allowed_tool_is_called_and_only_once(name):
    only = ReplyFormat(requires_call=True, allowed_tools=("book",), parallel_tool_calls=False)
    assert all(check_calls(text) == ["book"] for text in random_replies(name, only))
    assert not any(map(read_calls, random_replies(name, ReplyFormat(allowed_tools=()))))


@pytest.mark.parametrize("name", FAMILIES)
def test_with_strict_tools_a_reply_is_text_or_has_valid_calls(name):
    texts = random_replies(name, ReplyFormat(strict_tools=STRICT), count=40)
    assert {bool(check_calls(text)) for text in texts} == {False, True}


@pytest.mark.parametrize("name", FAMILIES)
def test_with_a_schema_a_reply_is_valid_json_or_has_valid_calls(name):
    schema = Place.model_json_schema()
    texts = list(random_replies(name, ReplyFormat(schema, strict_tools=STRICT), count=30))
    answers = [text for text in texts if not check_calls(text)]
    assert 0 < len(answers) < len(texts)
    for text in answers:
        validate(json.loads(text), schema)


@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_template_writes_is_allowed(name):
    chat, _ = family(name)
    strict = ReplyFormat(strict_tools=STRICT)
    call = write_call("book", {"name": "A <b>\n/c", "nights": 2, "size": "7"})
    assert allows(name, strict, as_message(call, 0))
    assert allows(name, strict, Message.of("assistant", "It is <b>done</b>."))
    assert not allows(name, strict, as_message(call.replace("2", "31"), 0))
    if not chat.one_call_a_turn:
        assert allows(name, strict, as_message(call + write_call("book_again", {}), 0))


def with_argument(schema, **others):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], **others}


def of_type(annotation):
    return pydantic.create_model("Arguments", a=(annotation, ...)).model_json_schema()


TEXT = {"type": "string"}
WRITTEN_BY_CLIENTS = [
    (of_type(str), "<b>a\n<b><b>\n\x7f"),
    (of_type(pydantic.constr(max_length=500)), "abc"),
    (of_type(bool), True),
    (of_type(int | None), None),
    (of_type(list[str]), ["\N{SNOWMAN}<b>", 'a"b']),
    (of_type(list[Place]), [{"name": "b"}]),
    (of_type(dict[str, list[int]]), {"a b": [1]}),
    (of_type(pathlib.Path), "/a"),
    (of_type(pydantic.HttpUrl), "https://example.invalid/a?b=%20"),
    (of_type(datetime.timedelta), "P1DT2H"),
    (of_type(ipaddress.IPv6Address), "fe80::1"),
    (with_argument({"allOf": [{"$ref": "#/$defs/E%5B"}]}, **{"$defs": {"E[": TEXT}}), "x"),
    (with_argument({"$ref": "#/$defs/b/anyOf/0"}, **{"$defs": {"b": {"anyOf": [TEXT]}}}), "x"),
    (with_argument({"type": "object", "propertyNames": TEXT}), {"x": 1}),
    (with_argument({"anyOf": [{"not": {}}, TEXT]}), "x"),
    (with_argument(TEXT | {"readOnly": True}, **{"x-order": 1}), "x"),
    ({"$ref": "#/$defs/a", "properties": {}, "$defs": {"a": with_argument(TEXT)}}, "x"),
]


@pytest.mark.parametrize(
    "name", ["gemma", "qwen3_5_nothink", "glm4moe", "gemma4_v10", "deepseekv4_1_flash"]
)
def test_schemas_of_pydantic_and_zod_allow_a_familys_own_spelling_which_is_read_back(name):
    for schema, value in WRITTEN_BY_CLIENTS:
        tokens, grammar = start(name, ReplyFormat(strict_tools=STRICT), [tool("book", schema)])
        completion = tokens.tokenize_reply(as_message(write_call("book", {"a": value}), 0))
        assert not grammar.follow(completion.ids).error, schema
        assert read_calls(tokens.add_completion(completion).text) == [Call("book", {"a": value})]


@pytest.mark.parametrize("name", ["ipv4", "ipv6", "date", "uuid"])
def test_a_string_without_quotes_has_its_format(name):
    schema = with_argument({"type": "string", "format": name})
    for text in random_replies("glm5", ReplyFormat(requires_call=True), [tool("odd", schema)]):
        validate(read_calls(text)[0].arguments, schema)


def test_json_may_be_indented_but_not_without_end():
    def takes(text):
        return allows("smollm2", ReplyFormat(ANY_JSON_OBJECT), Message.of("assistant", text), [])

    assert takes(json.dumps({"a": [1, {"b": []}], "c": 2}, indent=2))
    assert not takes('{\n\n"a": 1}')
    assert not takes(json.dumps({"a": 1}, indent=20))


def test_llama_may_start_a_call_with_its_python_tag():
    tokens, grammar = start("llama3_1", ReplyFormat(strict_tools=STRICT))
    tag = family("llama3_1")[0].codec.encode("<|python_tag|>")
    ids = tag + tokens.tokenize_reply(as_message(write_call("book_again", {}), 0)).ids
    assert len(tag) == 1
    assert not grammar.follow(ids).error


@pytest.mark.parametrize("name", ["inkling", "muse_spark"])
def test_a_header_before_the_text_is_allowed_and_calls_follow_it(name):
    strict = ReplyFormat(strict_tools=STRICT)
    assert allows(name, strict, Message.of("assistant", "Done."))
    assert allows(name, strict, as_message("So:" + write_call("book_again", {}), 0))
    assert all(map(check_calls, random_replies(name, ReplyFormat(requires_call=True), count=4)))


def sentencepiece_tokenizer():
    """It puts a space before every text, and falls back to bytes, as Llama 2's and Mistral's do."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abo{}"]
    vocabulary = {piece: n for n, piece in enumerate([*pieces, "▁{", "bo"])}
    tokenizer = transformers.LlamaTokenizer(vocabulary, [("▁", "{"), ("b", "o")])
    tokenizer.chat_template = tiny.CHATML.replace("<|im_end|>", "</s>")
    return tokenizer


@pytest.mark.parametrize(
    "tokenizer",
    [sentencepiece_tokenizer, lambda: tiny.tokenizer(tiny.CHATML.replace("<|im_end|>", "[END]"))],
    ids=["sentencepiece", "no-end-token"],
)
def test_other_kinds_of_tokenizer_and_of_turn_end(tokenizer):
    chat = TemplateChat(tokenizer(), {2}, {})
    call = as_message(write_call("book", {"name": "\N{SNOWMAN} a", "nights": 2}), 0)
    answers = [Message.of("assistant", text) for text in ('{"a": 1}', "Done.")]
    for message, schema in zip([call, *answers], [None, ANY_JSON_OBJECT, None], strict=True):
        tokens = TokenHistory(chat, TOOLS)
        prompt = tokens.prompt([Message.of("user", "Book it.")])
        grammar = GrammarCompiler(chat).compile(
            ReplyFormat(schema, False, None, STRICT), TOOLS, prompt
        )
        ids = tokens.tokenize_reply(message).ids
        masks = grammar.follow(ids).masks
        assert all(mask.bits[n // 8] >> n % 8 & 1 for mask, n in zip(masks, ids, strict=True))


def test_a_tokenizer_that_llguidance_cannot_read_is_refused():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "</s>": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    compiler = GrammarCompiler(types.SimpleNamespace(codec=Codec(tokenizer), thinking=THINK_TAGS))
    with pytest.raises(RefusedMessages, match="tokenizer does not suit structured output: "):
        compiler.compile(ReplyFormat(ANY_JSON_OBJECT), [], ModelInput([0]))


def test_gpt_oss_may_call_as_it_was_trained_to():
    tokens, grammar = start("gptoss", ReplyFormat(strict_tools=STRICT))
    ids = family("gptoss")[0].codec.encode(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        "to=functions.book_again <|constrain|>json<|message|>{}<|call|>"
    )
    assert not grammar.follow(ids).error
    reply = tokens.add_completion(Completion(ids, [0.0] * len(ids), False))
    assert (reply.reasoning, read_calls(reply.text)) == ("Hm.", [Call("book_again")])


@pytest.mark.parametrize(
    ("name", "can_think"),
    [
        *[(name, True) for name in ("qwen3", "qwen3_5_think", "glm4moe", "gptoss")],
        *[(name, False) for name in ("qwen3_5_nothink", "smollm2")],
    ],
)
def test_a_model_that_thinks_may_do_so_before_its_json(name, can_think):
    any_object = ReplyFormat(ANY_JSON_OBJECT)
    assert allows(name, any_object, Message.of("assistant", '{"a": 1}', "So: a."), []) == can_think
    assert allows(name, any_object, Message.of("assistant", '{"a":1}'), [])
    assert not allows(name, any_object, Message.of("assistant", "[1]"), [])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        {"type": "string", "pattern": "(?=a)"},
        {"$ref": "https://example.invalid/a.json"},
        {"type": "string", "maxLength": "two"},
        {"type": "array", "minItems": 3, "maxItems": 1},
        {"oneOf": 5},
        {"const": "<|im_end|>"},
        {"type": "string", "not": {"const": "a"}},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(name, schema):
    tools = [tool("odd", {"type": "object", "properties": {"a": schema}, "required": ["a"]})]
    with pytest.raises(RefusedMessages, match="the strict tool 'odd': "):
        start(name, ReplyFormat(strict_tools=frozenset({"odd"})), tools)
    with pytest.raises(RefusedMessages, match="cannot be held to the request's schemas: "):
        start(name, ReplyFormat(schema), [])
    call = as_message(write_call("odd", {"a": [1, 1], "b": "c"}), 0)
    assert allows(name, ReplyFormat(requires_call=True), call, tools)


def test_a_union_that_contains_itself_many_times_is_read_once():
    union = {"anyOf": [{"$ref": "#/$defs/union"}] * 30 + [TEXT]}
    assert alternatives(union, {"$defs": {"union": union}}) == [TEXT]


@pytest.mark.parametrize("schema", [{"oneOf": 5}, {"$ref": 5}, {"type": "string", "enum": 5}])
def test_a_malformed_schema_does_not_break_the_reading_of_a_free_reply(schema):
    call = "<tool_call><function=odd><parameter=a>b</parameter></function></tool_call>"
    text = dialects.tagged_xml(call, [tool("odd", with_argument(schema))])
    assert read_calls(text) == [Call("odd", {"a": "b"})]


def test_a_huge_schema_is_refused_and_compiled_only_once(monkeypatch):
    monkeypatch.setattr(lark, "MAX_GRAMMAR_CHARACTERS", 5000)
    huge = ReplyFormat({"type": "object", "properties": {str(n): TEXT for n in range(100)}})
    for _ in range(2):
        with pytest.raises(RefusedMessages, match="more than 5,000 characters"):
            start("smollm2", huge, [])
        monkeypatch.setattr(lark, "MAX_GRAMMAR_CHARACTERS", 10**6)


def test_quotes_and_lark_syntax_in_names_are_text():
    odd = {"a\\b/\N{SNOWMAN}": '" | /.*/ \N{GRINNING FACE}'}
    properties = {key: {"const": text, "description": "<|im_end|>"} for key, text in odd.items()}
    tools = [tool("say-1.x", {"properties": properties, "required": list(odd)})]
    for name in ("qwen2_5", "qwen3_5_nothink"):
        (text,) = random_replies(name, ReplyFormat(requires_call=True), tools, count=1)
        assert read_calls(text)[0] == Call("say-1.x", odd)


@pytest.mark.parametrize("schema", [ANY_JSON_OBJECT, BOOKING, Place.model_json_schema()])
def test_a_model_may_escape_any_character_but_write_no_half_of_one(schema):
    def takes(name):
        nights = ', "nights": 2' if schema is BOOKING else ""
        reply = Message.of("assistant", f'{{"name": "{name}"{nights}}}')
        return allows("smollm2", ReplyFormat(schema), reply, [])

    assert takes(r"\u00fc\ud83d\ude00\/\n")
    assert not takes(r"\ud83d")


STRING = {"type": "string", "minLength": 1, "maxLength": 2}
BIT = {"enum": [0, 1]}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": BIT, "minItems": 2, "maxItems": 3},
        {"type": "array", "items": BIT, "maxItems": 1},
        {"type": "array", "maxItems": 0},
        {"type": "array", "prefixItems": [BIT, STRING], "items": False, "minItems": 2},
        {"type": "object", "additionalProperties": BIT},
        {"type": "object", "properties": {"a": BIT}, "additionalProperties": STRING},
        {"type": "object", "properties": {"a": BIT, "b": BIT, "c": BIT}, "required": ["b"]},
        {"type": "object", "additionalProperties": BIT, "minProperties": 1, "maxProperties": 1},
        {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, BIT]}}},
        {"type": "object", "properties": {"a": BIT}, "anyOf": [{"required": ["a"]}]},
        {"type": ["string", "null"], "maxLength": 1},
        {"type": "string", "enum": ["a", "bb"], "maxLength": 1},
        {"maxLength": 1, "anyOf": [STRING, False]},
        {"allOf": [{"$ref": "#/$defs/s"}, {"minLength": 2}], "$defs": {"s": STRING}},
    ],
)
def test_every_reply_is_valid_under_its_schema(schema):
    for text in random_replies("smollm2", ReplyFormat(schema), []):
        validate(json.loads(text), schema)


def test_a_long_text_has_few_distinct_masks():
    tokens, grammar = start("qwen2_5", ReplyFormat(strict_tools=STRICT))
    ids = tokens.tokenize_reply(Message.of("assistant", "Some words, and more. " * 500)).ids
    masks = grammar.follow(ids).masks + grammar.follow(ids).masks
    assert len(ids) > 5000
    assert len(set(map(id, masks))) <= 3
