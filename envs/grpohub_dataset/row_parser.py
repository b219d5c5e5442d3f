"""A row's prompt and answer, with a warning where the settings may not be what was meant."""

import functools
import logging
import pickle
import re
from collections.abc import Iterable, Iterator
from typing import Any

import grpohub as gh
from grpohub_dataset import messages, templates
from grpohub_dataset.choices import Choices, read_choices
from grpohub_dataset.columns import ColumnNames, Columns, no_such_placeholder
from grpohub_dataset.context import with_choices, with_context
from grpohub_dataset.fields import Field, MissingField, folded, listed
from grpohub_dataset.image_paths import SourceRow
from grpohub_dataset.image_store import ImageStore
from grpohub_dataset.labels import Label, by_name
from grpohub_dataset.leaks import AnswerLeaks
from grpohub_dataset.messages import Prompt, prompt_text
from grpohub_dataset.multiple_choice import AnswerFormat, MultipleChoice
from grpohub_dataset.object_answers import ObjectAnswer, as_json_object
from grpohub_dataset.parsed_row import Answer, ParsedRow
from grpohub_dataset.records import RecordFile
from grpohub_dataset.row_images import ImageReader, RowImages
from grpohub_dataset.side_effects import tell
from grpohub_dataset.tools import read_tools
from grpohub_dataset.values import as_text, as_written, is_blank, located, unpacked

_QUOTED_LIST = re.compile(r"""\s*\[\s*["'].*\]\s*""", re.DOTALL)
_SPECIAL_TOKEN = r"<[|\uff5c][^<>\s]{1,40}>|<(?:start|end)_of_turn>|\[/?INST\]"
_TEMPLATED = re.compile(rf"(?:<s>|<bos>)?\s*(?:{_SPECIAL_TOKEN}).*?(?:{_SPECIAL_TOKEN})", re.DOTALL)
"""Text that opens with a chat template's special token, and has another."""


class RowParser:
    """Parses one table's rows, and gives each kind of warning once."""

    def __init__(
        self, wanted: ColumnNames, any_of: bool | None, answer_format: AnswerFormat | None = None
    ) -> None:
        self._wanted = wanted
        self._any_of = any_of
        self._answer_format = answer_format
        self._resolve = functools.lru_cache(1024)(wanted.resolve)
        self._tools_column = functools.lru_cache(1024)(wanted.tools_column)
        self._warned: set[str] = set()
        self._unseen_placeholders: set[str] = set()
        self._place = ""

    def parse(self, name: str, rows: Iterable[SourceRow], store: ImageStore) -> Iterator[ParsedRow]:
        """The rows' pictures go into `store`, and their prompts have marks for them."""
        images = ImageReader(self._wanted, store)
        for row in self._parse_all(name, rows, images):
            prompt = images.place(row.place, row.prompt, row.images, row.data)
            yield row if prompt is row.prompt else row._replace(prompt=prompt, images=())
        images.finish()

    def _parse_all(
        self, name: str, rows: Iterable[SourceRow], images: ImageReader
    ) -> Iterator[ParsedRow]:
        # Some rows may lack a template's field, but one that all of them lack is a mistake.
        self._unseen_placeholders = set(templates.placeholders(self._wanted.prompt))
        row = None
        leaks = AnswerLeaks()
        multiple_choice = MultipleChoice(name, self._answer_format)
        # Rows with options wait, because it takes all their answers to tell what one means.
        is_waiting = False
        with RecordFile() as file:
            waiting = file["rows"]
            for source in rows:
                self._place, row, _ = source
                with located(self._place):
                    parsed, choices = self._parse(source, images, leaks)
                if choices:
                    is_waiting = True
                    multiple_choice.count(parsed, choices)
                if is_waiting:
                    waiting.append(pickle.dumps((parsed, choices)))
                else:
                    yield parsed
        leaks.refuse(name)
        yield from multiple_choice.as_tasks(map(pickle.loads, waiting))
        if row is not None and self._unseen_placeholders:
            unseen = min(self._unseen_placeholders)
            raise gh.UsageError(f"{name}: {no_such_placeholder(unseen, row)}.")

    def _parse(
        self, source: SourceRow, reader: ImageReader, leaks: AnswerLeaks
    ) -> tuple[ParsedRow, Choices | None]:
        row = source.values
        columns = self._resolve(tuple(row))
        images = reader.take(source, columns)
        if column := self._tools_column(tuple(row)):
            read_tools(column, row[column])
        prompt = self._prompt(columns, row, images)
        if self._wanted.version > 1:
            _check_meaning(prompt, columns, row)
        choices = read_choices({c: row[c] for c in columns.choices}) if columns.choices else None
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            prompt, answer = self._split_conversation(prompt, columns, row)
        elif columns.answer is not None:
            answer = self._answer(columns.answer, row, choices)
        elif columns.missing_answer:
            no_reply = "the conversation does not end with the assistant's reply, and "
            cause = no_reply if isinstance(prompt, list) else ""
            raise ValueError(cause + columns.missing_answer)
        else:
            answer = None
        with_columns = with_context(prompt, columns, row)
        shown = columns.context if with_columns != prompt else []
        leaks.count(shown, row, answer, columns.answer)
        prompt = with_columns
        if isinstance(choices, str):
            prompt = with_choices(prompt, choices)
            choices = None
        self._tell_of_columns(columns)
        given_id = None if columns.id is None else row[columns.id]
        task_id = None if given_id in (None, "") else as_text(given_id, "id")
        if columns.prompt is not None and not columns.prompt.keys:
            del row[columns.prompt.column]
        parsed = ParsedRow(
            self._place, task_id, prompt, answer, row, images.unplaced, images.locations
        )
        return parsed, choices

    def _prompt(self, columns: Columns, row: dict[str, Any], images: RowImages) -> Prompt:
        if columns.prompt is None:
            return as_text(self._filled_template(columns, row, images), "prompt")
        self._unseen_placeholders.clear()
        value = self._by_name(images.prompt)
        if isinstance(value, dict):
            raise ValueError(
                f"the prompt is an object with the fields {listed(value)}; name one with "
                f"--set env.prompt={columns.prompt}.FIELD"
            )
        if not isinstance(value, list):
            return as_text(value, "prompt")
        if messages.is_content(value) and not messages.is_conversation(value):
            return as_text(messages.content_text(value), "prompt")
        if self._wanted.version > 1:
            value = messages.in_openai_form(value)
        return messages.as_messages(value)

    def _filled_template(self, columns: Columns, row: dict[str, Any], images: RowImages) -> str:
        texts = {}
        for name, field in columns.placeholders.items():
            try:
                value = images.in_template.get(field) or self._by_name(field.value_in(row))
            except MissingField:
                continue
            self._unseen_placeholders.discard(name)
            if not is_blank(value):
                texts[name] = as_written(value, f"column {name!r}")
        is_empty = columns.placeholders and not texts
        return "" if is_empty else templates.fill(self._wanted.prompt, texts)

    def _split_conversation(
        self, conversation: list[messages.Message], columns: Columns, row: dict[str, Any]
    ) -> tuple[Prompt, Answer]:
        """The turns before the assistant's last, and the answer."""
        *prompt, reply = conversation
        reply_is_named = columns.answer == columns.prompt
        # In a column called `prompt`, the reply may be a start for the model to continue.
        is_prefill = folded(str(columns.prompt)) == "prompt" and not reply_is_named
        if is_prefill and columns.answer is None and self._wanted.answer:
            raise ValueError(
                "the prompt ends with the assistant's reply; move that to the answer, or take it "
                "as the answer with --set env.answer=prompt. A prefill needs an answer column"
            )
        if not prompt or prompt[-1]["role"] in ("system", "assistant"):
            raise ValueError("the conversation's last reply does not follow a user's message")
        if is_blank(prompt_text(prompt)):
            raise ValueError("the prompt is empty; fill it in or remove the row")
        if self._wanted.version == 1 and prompt[0]["role"] != "system":
            prompt = _system_messages(columns, row) + prompt
        if is_prefill:
            self._warn(
                "prefill",
                "the prompt ends with an assistant message, which the model will continue. If that "
                "is the answer and not a prefill: --set env.answer=prompt",
            )
            field = columns.answer
            answer = None if field is None else self._answer(field, row)
            return [*prompt, reply], answer
        if columns.answer is not None and not reply_is_named:
            self._warn(
                "reply",
                f"the conversation's last reply is left out, since the answer is in "
                f"{str(columns.answer)!r}. To use the reply: --set env.answer={columns.prompt}",
            )
            return prompt, self._answer(columns.answer, row)
        if not self._wanted.answer:
            return prompt, None
        text = as_text(self._reply_text(reply), "conversation's last reply")
        return prompt, (text,) if self._any_of else text

    def _answer(
        self, field: Field | ObjectAnswer, row: dict[str, Any], choices: Choices | str | None = None
    ) -> Answer:
        if isinstance(field, ObjectAnswer):
            values = field.values_in(row)
            if all(map(is_blank, values.values())):
                self._warn(
                    "nulls",
                    "every column of the answer is empty, so the right reply has only nulls. "
                    "Remove such rows if they are only unlabelled.",
                )
            return as_json_object(values)
        value = field.value_in(row)
        if isinstance(value, Label) and isinstance(choices, Choices):
            value = choices.of_class(value)
        value = self._by_name(value)
        parsed = unpacked(value)
        if not self._any_of and not isinstance(parsed, list | dict):
            return as_written(value, "answer")
        if (reply := messages.only_reply(parsed)) is not None:
            if self._wanted.version > 1:
                last = parsed[-1] if isinstance(parsed, list) else parsed
                (message,) = messages.in_openai_form([last])
                reply = self._reply_text({**message, "content": reply})
            value = parsed = reply
        elif messages.is_text_content(parsed):
            value = parsed = messages.content_text(parsed)
        # In a cell, an object is often the very JSON that the model should write.
        if isinstance(value, dict):
            self._warn(
                "object",
                f"the answer is an object with the fields {listed(value)}, and is kept whole as "
                f"JSON text. To use one field: --set env.answer={field}.FIELD",
            )
        if self._any_of:
            return _accepted_answers(parsed if isinstance(parsed, list) else value)
        if isinstance(parsed, list) and self._any_of is None:
            self._warn(
                "list",
                "the answer is a list, and is kept as one answer in JSON text. If any of its items "
                "is right, --set env.any_of=true; if it is one answer, --set env.any_of=false.",
            )
        return as_written(value, "answer")

    def _by_name(self, value: Any) -> Any:
        return value if self._wanted.version == 1 else by_name(value)

    def _reply_text(self, reply: messages.Message) -> str:
        if self._wanted.version == 1:
            return reply["content"]
        if not messages.is_learned(reply):
            raise ValueError(
                "the last reply is marked as not to be learned, so it is no answer; remove the "
                "row, or leave the answers out with --set env.answer="
            )
        return messages.reply_text(reply)

    def _tell_of_columns(self, columns: Columns) -> None:
        added = [*columns.context, *columns.choices]
        if added and "columns" not in self._warned:
            self._warned.add("columns")
            text = f"The prompts include {listed(added)}. To leave a column out: env.ignore"
            tell(logging.INFO, text, "columns")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            tell(logging.WARNING, f"{self._place}: {message}", kind)


def _check_meaning(prompt: Prompt, columns: Columns, row: dict[str, Any]) -> None:
    """Refuse a row that would teach something other than what it was written to."""
    if isinstance(prompt, str) and _TEMPLATED.match(prompt):
        raise ValueError(
            "the prompt already has a chat template applied, whose special tokens the model would "
            "get as ordinary text. Give the messages instead, and grpohub applies the template. "
            'If it is meant as text, write it as [{"role": "user", "content": TEXT}]'
        )
    if str(columns.answer) == "completion" and row.get("label") is False:
        raise ValueError(
            "the completion has the label false, so it is no answer; remove such rows, or leave "
            "the answers out with --set env.answer="
        )


def _system_messages(columns: Columns, row: dict[str, Any]) -> list[messages.Message]:
    """Version 1 used a system column only beside a conversation that has a reply."""
    used = {field.column for field in (columns.prompt, *columns.answer_fields) if field}
    names = (name for name in row if folded(name) in ("system", "system_prompt"))
    texts = [row[name] for name in names if name not in used]
    return [
        {"content": text, "role": "system"} for text in texts if isinstance(text, str) and text
    ][:1]


def _accepted_answers(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and _QUOTED_LIST.fullmatch(value):
        raise ValueError('the answer looks like a list, but is not JSON; write it as ["a", "b"]')
    items = value if isinstance(value, list) else [value]
    if not items:
        raise ValueError("the answer is an empty list; fill it in or remove the row")
    return tuple(as_written(item, "answer") for item in items)
