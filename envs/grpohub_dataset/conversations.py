"""A file's rows as whole conversations, for `grpohub sft --data`."""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

import grpohub as gh
from grpohub_dataset import messages
from grpohub_dataset.choices import read_choices
from grpohub_dataset.columns import CONVERSATION_COLUMNS, ColumnNames, Columns
from grpohub_dataset.context import with_choices, with_context
from grpohub_dataset.converting import convert
from grpohub_dataset.fields import Field, find_column, listed
from grpohub_dataset.image_paths import SourceRow
from grpohub_dataset.image_store import (
    ImageStore,
    Locations,
    StoredImage,
    has_marks,
    split_at_marks,
)
from grpohub_dataset.messages import Message
from grpohub_dataset.options import Options
from grpohub_dataset.parsed_row import ParsedRow
from grpohub_dataset.readers import RowSource
from grpohub_dataset.records import RecordFile
from grpohub_dataset.row_images import ImageReader
from grpohub_dataset.row_parser import RowParser
from grpohub_dataset.tools import read_tools, without_nulls
from grpohub_dataset.values import as_written, is_empty, located, unpacked

_BYTES_PER_IMAGE = 1000
"""About so much text has as many tokens as a picture, whose size is unknown until it is opened."""

_Marked = tuple[str, dict[str, Any], Locations]
"""A row's place, its `messages` and `tools`, and the pictures that its messages have marks for."""

# A file's rows have few different sets of columns.
_resolve = functools.lru_cache(1024)(ColumnNames.resolve)
_tools_column = functools.lru_cache(1024)(ColumnNames.tools_column)


class StoredConversations:
    """Each row's place, its JSON, and a digest and a function that loads it for each picture.

    `as_json` checks a row's `messages` and `tools`. A reply that gets no loss has `learn` False.
    Image parts are empty, and the row's `images` says whether it has any.
    """

    def __init__(self, options: Options, as_json: Callable[[str, dict[str, Any]], bytes]) -> None:
        wanted = options.column_names
        source = RowSource(wanted, options.encoding, options.subset, commits=options.commits or {})
        write = functools.partial(_write, options, as_json)
        settings = ("conversations", options.path, wanted)
        file = convert(source.open(options.path, options.split), settings, write, set())
        self._rows = file["conversations"]
        self._images = ImageStore(file["images"])
        self.longest, self.images_digest = pickle.loads(file["summary"][0])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[str, bytes, list[tuple[str, Callable[[], Any]]]]:
        place, line, images = pickle.loads(self._rows[index])
        load = self._images.load
        return place, line, [(i.digest, functools.partial(load, i.location)) for i in images]


def _write(
    options: Options,
    as_json: Callable[[str, dict[str, Any]], bytes],
    rows: Iterator[SourceRow],
    file: RecordFile,
) -> None:
    conversations: Iterator[_Marked]
    if options.version == 1:
        conversations = ((place, _in_version_1(row), {}) for place, row, _ in rows)
    else:
        store = ImageStore(file["images"])
        conversations = _with_marks(options.path, rows, options.column_names, store)
    records = file["conversations"]
    longest = largest_size = 0
    digests = xxhash.xxh3_64()
    separator = ""
    for place, row, locations in conversations:
        images = _take_images(row, locations) if locations else []
        line = as_json(place, {**row, "images": images})
        if (size := len(line) + _BYTES_PER_IMAGE * len(images)) > largest_size:
            longest, largest_size = len(records), size
        for image in images:
            digests.update(f"{separator}{image.digest}".encode())
            separator = " "
        records.append(pickle.dumps((place, line, images)))
    file["summary"].append(pickle.dumps((longest, digests.hexdigest() if separator else None)))


def _with_marks(
    name: str, rows: Iterator[SourceRow], wanted: ColumnNames, store: ImageStore
) -> Iterator[_Marked]:
    first = next(rows, None)
    if first is None:
        return iter(())
    rows = itertools.chain([first], rows)
    with located(first[0]):
        column = next(filter(None, (find_column(n, first[1]) for n in CONVERSATION_COLUMNS)), None)
        if column is not None:
            wanted = ColumnNames(column, "answer", version=wanted.version)
            if not _asks_multiple_choice(wanted, first[1]):
                return _whole_conversations(rows, wanted, ImageReader(wanted, store))
    tasks = RowParser(wanted, any_of=False).parse(name, rows, store)
    return (_prompt_and_answer(task, wanted) for task in tasks)


def _take_images(row: dict[str, Any], locations: Locations) -> list[StoredImage]:
    """The row's pictures. Its messages get an empty image part in place of each mark."""
    images = []
    for message in row["messages"]:
        if not has_marks(message["content"]):
            continue
        parts = []
        for piece in split_at_marks(message["content"], locations):
            if isinstance(piece, str):
                parts.append({"type": "text", "text": piece})
            else:
                parts.append({"type": "image"})
                images.append(piece)
        message["content"] = parts
    return images


def _asks_multiple_choice(wanted: ColumnNames, row: dict[str, Any]) -> bool:
    """Such a row's answer may be an option's number, which is not the reply to learn."""
    columns = _resolve(wanted, tuple(row))
    if not columns.choices or columns.answer is None:
        return False
    turns = messages.from_cell(row[wanted.prompt])
    return messages.is_conversation(turns) and messages.role_of(turns[-1]) == "user"


def _in_version_1(row: dict[str, Any]) -> dict[str, Any]:
    """Version 1 shows the model only `messages` and `tools`, as they are."""
    turns = row.get("messages")
    if isinstance(turns, list) and messages.is_conversation(turns):
        turns = [{**turn, "learn": turn.get("weight") != 0} for turn in turns]
    return {"messages": turns, "tools": without_nulls(row.get("tools"))}


def _whole_conversations(
    rows: Iterable[SourceRow], wanted: ColumnNames, reader: ImageReader
) -> Iterator[_Marked]:
    for source in rows:
        place, row, _ = source
        with located(place):
            if find_column(wanted.prompt, row) is None:
                raise ValueError(f"there is no column {wanted.prompt!r}, only {listed(row)}")
            columns = _resolve(wanted, tuple(row))
            images = reader.take(source, columns)
            turns = _messages(images.prompt, columns, row)
            tools = _tools(wanted, row)
        turns = messages.as_conversation(reader.place(place, turns, images.unplaced, row))
        yield place, {"messages": turns, "tools": tools}, images.locations
    reader.finish()


def _messages(turns: Any, columns: Columns, row: dict[str, Any]) -> list[Message]:
    given = _marked(turns)
    if given[-1]["role"] == "user" and isinstance(columns.answer, Field):
        answer = columns.answer.value_in(row)
        if not is_empty(answer):
            given.append({"role": "assistant", "content": as_written(answer, "answer")})
    conversation = with_context(given, columns, row)
    if columns.choices and (choices := read_choices({c: row[c] for c in columns.choices})):
        conversation = with_choices(conversation, choices)
    return messages.as_conversation(conversation)


def _marked(turns: Any) -> list[Message]:
    conversation = messages.as_messages(messages.in_openai_form(turns))
    return [
        {**message, "learn": message["role"] == "assistant" and messages.is_learned(message)}
        for message in conversation
    ]


def _prompt_and_answer(task: ParsedRow, wanted: ColumnNames) -> _Marked:
    """Only the answer is learned, and not the examples that a prompt may hold."""
    if not isinstance(task.answer, str):
        raise gh.UsageError(f"{task.place}: there is no answer to learn, and no column `messages`.")
    prompt = [{**message, "learn": False} for message in messages.as_conversation(task.prompt)]
    with located(task.place):
        given = unpacked(task.data.get("completion"))
        if messages.is_conversation(given):
            replies = _marked(given)
        else:
            prefill = prompt.pop()["content"] if prompt[-1]["role"] == "assistant" else ""
            replies = [
                {"role": "assistant", "content": prefill + task.answer.removeprefix(prefill)}
            ]
        row = {"messages": prompt + replies, "tools": _tools(wanted, task.data)}
        return task.place, row, task.locations


def _tools(wanted: ColumnNames, row: dict[str, Any]) -> list[dict[str, Any]] | None:
    """None stands for the environment's tools, and an empty list for none."""
    column = _tools_column(wanted, tuple(row))
    return None if column is None or row[column] in (None, "") else read_tools(column, row[column])
