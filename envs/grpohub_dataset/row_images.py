"""Taking a row's pictures out of its columns, and refusing media that the model would not see."""

import functools
import itertools
import json
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import grpohub as gh
from grpohub_dataset import messages
from grpohub_dataset.columns import ColumnNames, Columns
from grpohub_dataset.fields import Field, MissingField, find_field, listed
from grpohub_dataset.image_cells import SourceReader, is_media, sources_in
from grpohub_dataset.image_markers import ImageMarkers
from grpohub_dataset.image_paths import DataFolder, SourceRow
from grpohub_dataset.image_store import EMPTY_MARK, ImageStore, Location, Locations
from grpohub_dataset.media import (
    IMAGE_PARTS,
    NO_AUDIO_OR_VIDEO,
    Kind,
    embedded_kind,
    file_kind,
    find_media,
    is_plain_text,
    is_url,
    source_of,
    without_embedded,
)
from grpohub_dataset.messages import Prompt
from grpohub_dataset.text_versions import refuse_media
from grpohub_dataset.values import unpacked


class RowImages(NamedTuple):
    prompt: Any
    """The prompt's cell, with a mark in place of each image part. None for a template."""
    in_template: dict[Field, str]
    """The marks for each field of the template that holds pictures."""
    unplaced: list[str]
    """The marks of the pictures that have no place in the prompt yet."""
    locations: Locations


class ImageReader:
    """Reads the pictures of one table's rows. Call `finish` after the last."""

    def __init__(self, wanted: ColumnNames, store: ImageStore) -> None:
        self._wanted = wanted
        self._reader = SourceReader(store)
        self._locations: dict[str, Location] = {}
        """Those of the row that is being read."""
        self._is_left_out = functools.lru_cache(1024)(wanted.leaves_out)
        self._with_images: set[Field] = set()
        self._unseen = set(wanted.images or ())
        self._last_row: SourceRow | None = None
        self._markers = ImageMarkers(wanted)
        self._with_text: set[Field] = set()
        self._unread: dict[Field, str] = {}
        """The error for a column's first cell without a picture, in case it is one of pictures."""

    def take(self, source: SourceRow, columns: Columns) -> RowImages:
        """The row's values keep the paths of pictures, but lose the pictures themselves."""
        row = source.values
        self._locations = {}
        prompt = columns.prompt and messages.from_cell(columns.prompt.value_in(row))
        if not self._wanted.reads_images:
            refuse_media(row)
            return RowImages(prompt, {}, [], {})
        if self._unseen:
            # Some rows may lack the column, but one that all of them lack is a mistake.
            self._unseen = {name for name in self._unseen if not _has_field(name, row)}
            self._last_row = source._replace(values=dict.fromkeys(row))
        names = (name for name, cell in row.items() if not is_plain_text(name, cell))
        media = {name: kind for name in names if (kind := _media_in(name, source, columns))}
        prompt = self._with_marks(prompt, source.folder)
        if not (media or columns.images):
            return RowImages(prompt, {}, [], self._locations)
        shown = self._shown_fields(source, columns, media)
        if media:
            self._refuse_unused(source, media, shown, columns.prompt, prompt)
        marks = {field: self._marks(field, shown[field], source.folder) for field in shown}
        read_later = {
            f.column for f in (columns.prompt, *columns.answer_fields) if f and not f.keys
        }
        read_later |= {f.column for f in columns.placeholders.values() if f not in shown}
        for name in {*media, *(field.column for field in shown)}:
            if (rest := _without_images(row[name])) is not None or name in read_later:
                row[name] = rest
            else:
                del row[name]
        placed = columns.placeholders.values()
        return RowImages(
            prompt,
            {field: "".join(marks[field]) for field in marks if field in placed},
            [mark for field in marks if field not in placed for mark in marks[field]],
            self._locations,
        )

    def place(
        self, place: str, prompt: Prompt, marks: Sequence[str], names: Iterable[str]
    ) -> Prompt:
        """The finished prompt with the marks that `take` left unplaced. `names` are the columns."""
        if not self._wanted.reads_images:
            return prompt
        return self._markers.place(place, prompt, marks, names)

    def finish(self) -> None:
        if self._unseen and self._last_row:
            raise gh.UsageError(
                f"{self._last_row.place}: env.images is {min(self._unseen)!r}, but no row has such "
                f"a column or field, only {listed(self._last_row.values)}."
            )
        for field, error in self._unread.items():
            # A column that lists a repository's files may name a logo among them.
            if field in self._with_images or field not in self._with_text:
                raise gh.UsageError(error)
        self._markers.finish(column_has_text=bool(self._with_text))

    def _shown_fields(
        self, source: SourceRow, columns: Columns, media: dict[str, Kind]
    ) -> dict[Field, list[Any]]:
        """The pictures or paths in each field that the model is to see."""
        shown: dict[Field, list[Any]] = {}
        is_named = self._wanted.images is not None
        for field in columns.images:
            sources = sources_in(_value(field, source.values))
            if not sources or media.get(field.column) == "unsupported":
                continue
            if is_named or field.column in media or self._can_read(field, sources, source, columns):
                shown[field] = sources
                self._with_images.add(field)
                if not is_named:
                    break
        for field in columns.placeholders.values():
            if media.get(field.column) == "image" and not self._is_left_out(field.column):
                sources = sources_in(_value(field, source.values))
                if any(_is_meant(each, source) for each in sources):
                    shown[field] = sources
        return shown

    def _can_read(self, field: Field, sources: list[Any], row: SourceRow, columns: Columns) -> bool:
        """Whether the cell holds pictures. If not, the other rows decide if that is a mistake."""
        is_meant = [_is_meant(each, row) for each in sources]
        problem = (
            f"other rows have a picture in {str(field)!r}, but {sources[0]!r:.80} is none. "
            f"Correct or empty the cell, or --set env.ignore={field.column}"
        )
        if any(is_meant):
            try:
                return bool(self._marks(field, sources, row.folder))
            except ValueError as error:
                problem = str(error)
        if not all(is_meant) or field in columns.placeholders.values():
            self._with_text.add(field)
        self._unread.setdefault(field, f"{row.place}: {problem}.")
        return False

    def _marks(self, field: Field, sources: list[Any], folder: DataFolder) -> list[str]:
        try:
            return [self._mark(source, folder) for source in sources]
        except ValueError as error:
            raise ValueError(
                f"{error}. If the model need not see the column {field.column!r}: "
                f"--set env.ignore={field.column}"
            ) from None

    def _mark(self, source: Any, folder: DataFolder) -> str:
        image = self._reader.read(source, folder)
        self._locations[image.digest] = image.location
        return image.mark

    def _with_marks(self, prompt: Any, folder: DataFolder) -> Any:
        """The prompt with each content that has image parts as one text."""
        if prompt is None or (isinstance(prompt, str) and "image" not in prompt):
            return prompt
        empty_parts = itertools.count()

        def mark(part: dict[str, Any]) -> str:
            if (source := source_of(part)) is not None:
                return self._mark(sources_in([source])[0], folder)
            number = next(empty_parts)
            if part.get("index") not in (None, number):
                raise ValueError("the `index` of the image parts must count up from 0")
            return EMPTY_MARK

        def as_text(content: Any) -> Any:
            if not (isinstance(content, list) and any(map(_is_image_part, content))):
                return content
            return "".join(
                "".join(map(mark, parts)) if are_images else messages.content_text(list(parts))
                for are_images, parts in itertools.groupby(content, _is_image_part)
            )

        if messages.is_conversation(prompt):
            return [messages.with_content(turn, as_text) for turn in prompt]
        parts = unpacked(prompt)
        text = as_text(parts) if parts is prompt or _has_text_part(parts) else parts
        return prompt if text is parts else text

    def _refuse_unused(
        self,
        source: SourceRow,
        media: dict[str, Kind],
        shown: dict[Field, list[Any]],
        prompt_field: Field | None,
        prompt: Any,
    ) -> None:
        row = source.values
        used = [*shown, *([prompt_field] if prompt_field else [])]
        values = [field.value_in(row) for field in used]
        items = [item for value in values if isinstance(value, list) for item in value]
        skipped = set(map(id, (*values, *items)))
        if prompt_field and find_media(prompt_field.column, prompt):
            raise ValueError("the prompt has media outside its image parts and its text")
        # A cell of JSON text is used as a whole, since its fields are not searched.
        partly_used = {field.column for field in used}
        unused = {
            name: kind
            for name, kind in media.items()
            if not self._is_left_out(name)
            and (
                name not in partly_used
                or (not isinstance(row[name], str) and find_media(name, row[name], skipped))
            )
        }
        if not unused:
            return
        ignore = f"--set env.ignore={_as_setting([*self._wanted.ignore, *unused])}"
        if others := [name for name in unused if unused[name] == "unsupported"]:
            raise ValueError(
                f"the column {others[0]!r} holds audio or video, and {NO_AUDIO_OR_VIDEO}. If the "
                f"tasks can be solved without it, leave it out with {ignore}"
            )
        to_show = _as_setting([*map(str, shown), *unused])
        raise ValueError(
            f"the model would not see the pictures in {listed(unused)}. Show them with --set "
            f"env.images={to_show}, or leave them out with {ignore}"
        )


def _media_in(name: str, source: SourceRow, columns: Columns) -> Kind | None:
    cell = source.values[name]
    if kind := find_media(name, cell):
        return kind
    # Under any other name, it takes the file itself to show that a path is meant.
    first = cell[0] if isinstance(cell, list) and cell else cell
    if not (isinstance(first, str) and file_kind(first)):
        return None
    if name in (columns.id, str(columns.prompt), *map(str, columns.answer_fields)):
        return None
    paths = (path for path in sources_in(first) if isinstance(path, str))
    return "image" if any(map(source.folder.has_image, paths)) else None


def _has_text_part(value: Any) -> bool:
    """Other JSON has objects of the type "image" too, such as a page's layout."""
    return messages.is_content(value) and any(messages.is_text_content([part]) for part in value)


def _value(field: Field, row: dict[str, Any]) -> Any:
    try:
        return field.value_in(row)
    except MissingField:
        return None


def _has_field(name: str, row: dict[str, Any]) -> bool:
    field = find_field(name, row)
    return field is not None and (not field.keys or _value(field, row) is not None)


def _is_meant(value: Any, source: SourceRow) -> bool:
    is_link = isinstance(value, str) and is_url(value)
    return bool(file_kind(value.partition("?")[0])) if is_link else is_media(value, source.folder)


def _is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in IMAGE_PARTS or bool(not part.get("type") and part.get("image"))


def _without_images(cell: Any) -> Any:
    """The cell's paths and other fields, or None if it held only pictures."""
    if isinstance(cell, str) and any(map(embedded_kind, sources_in(cell))):
        cell = unpacked(cell)
        if isinstance(cell, str):
            return None
    rest = without_embedded(cell)
    return None if isinstance(rest, list) and not any(rest) else rest


def _as_setting(names: list[str]) -> str:
    return shlex.quote(names[0] if len(names) == 1 else json.dumps(names, ensure_ascii=False))
