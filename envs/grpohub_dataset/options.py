"""The environment's options."""

import glob
import re
from pathlib import Path
from typing import Any, Self

import pydantic

import grpohub as gh
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.fields import folded
from grpohub_dataset.hub import newest_commit
from grpohub_dataset.multiple_choice import AnswerFormat
from grpohub_dataset.objects import Rows
from grpohub_dataset.readers import has_splits, is_glob, is_local_file, is_on_hub
from grpohub_dataset.split_names import DEFAULT_SPLIT

_UNQUOTED_LIST = re.compile(r"\[([^][,]*,[^][]*)\]")
"""What a shell leaves of ["a","b"] if no quotes stand around it."""


class Options(gh.EnvConfig):
    path: str
    """A file, a glob of files, a folder, or the name of a dataset on the Hugging Face hub."""
    rows: Any = None
    """From Python, in place of `path`: a list of dicts, a `datasets.Dataset`, a data frame, or a
    dict of them by split."""
    prompt: str = pydantic.Field("prompt", min_length=1)
    """The column of prompts (text or chat messages), a nested field as a.b, or a template as
    "{instruction} {input}". Without a column `prompt`: `question`, `problem` or `messages`."""
    answer: str | tuple[str, ...] = "answer"
    """The column of answers, or a nested field as a.b. Empty, if there is none. With a list of
    them, the answer is a JSON object of those, and the default reward is `json-fields`."""
    images: tuple[str, ...] | None = None
    """The column of pictures, or a list of such columns. By default `image`, `images` or
    `file_name`, if it holds pictures. Empty, for none."""
    ignore: tuple[str, ...] = ()
    """Columns that the model must not see, though their names say that it should: `context`,
    `input`, `choices`, `system`, `tools` and the like, or that hold pictures or other media.
    Rewards still get their text."""
    any_of: bool | None = None
    """Whether a list in the answer column holds several accepted answers, and is not one."""
    answer_format: AnswerFormat | None = None
    """How a multiple-choice answer names its option. By default all answers together tell."""
    encoding: str = "utf-8"
    """The encoding of text files, such as cp1252 or utf-16."""
    held_out: float = pydantic.Field(0.1, gt=0, le=1)
    """The share of prompts to evaluate on, unless `eval_path` or `eval_split` gives them. At 1
    the whole file is evaluated."""
    eval_path: str | None = None
    """Another file or dataset, to evaluate on. For evaluation alone, `path` may be left out."""
    subset: str | None = None
    """The subset of a hub dataset that has several."""
    eval_subset: str | None = None
    """The subset to evaluate on. By default it is `subset`, if that dataset has it."""
    split: str = DEFAULT_SPLIT
    """The split to train on: a hub dataset's, a workbook's sheet, or a list in a JSON object."""
    eval_split: str | None = None
    """The split to evaluate on. For `eval_path` it is `test`, or else `validation`."""
    commits: dict[str, str] | None = None
    """The commit of each hub dataset, by its name. A run saves the newest, and resumes with it."""
    version: int = pydantic.Field(3, ge=1, le=3)
    """The rules by which rows become tasks. A run keeps those that it started with."""

    @property
    def column_names(self) -> ColumnNames:
        return ColumnNames(self.prompt, self.answer, self.ignore, self.version, self.images)

    @property
    def has_main_source(self) -> bool:
        return bool(self.path) or self.rows is not None

    @property
    def has_eval_source(self) -> bool:
        return bool(self.eval_path or self.eval_split or self.eval_subset)

    @property
    def only_evaluates(self) -> bool:
        return not self.has_main_source if self.has_eval_source else self.held_out == 1

    @pydantic.model_validator(mode="before")
    @classmethod
    def _allow_other_sources_alone(cls, values: Any) -> Any:
        if isinstance(values, dict) and (values.get("eval_path") or values.get("rows") is not None):
            return {"path": "", **values}
        return values

    @pydantic.model_validator(mode="before")
    @classmethod
    def _pin_hub_datasets(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("commits") or {}, dict):
            return values
        commits = dict(values.get("commits") or {})
        for name in (values.get("path"), values.get("eval_path")):
            is_unpinned = isinstance(name, str) and is_on_hub(name) and name not in commits
            if is_unpinned and (commit := newest_commit(str(name))):
                commits[name] = commit
        return {**values, "commits": commits or None}

    @pydantic.field_validator("ignore", mode="before")
    @classmethod
    def _allow_one_name(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @pydantic.field_validator("images", mode="before")
    @classmethod
    def _allow_one_name_or_none(cls, names: Any) -> Any:
        return list(filter(None, [names])) if isinstance(names, str) else names

    # Validators of this mode run from the last to the first.
    @pydantic.field_validator("answer", "ignore", "images", mode="before")
    @classmethod
    def _allow_unquoted_list(cls, names: Any) -> Any:
        if isinstance(names, str) and (found := _UNQUOTED_LIST.fullmatch(names)):
            return list(filter(None, (name.strip("\"' ") for name in found[1].split(","))))
        return names

    @pydantic.model_validator(mode="after")
    def _object_answer_makes_sense(self) -> Self:
        if isinstance(self.answer, str):
            return self
        if not self.answer or len(set(map(folded, self.answer))) < len(self.answer):
            raise ValueError("a list in answer must name at least one column, and each only once")
        if self.any_of or self.answer_format:
            raise ValueError("any_of and answer_format are for one answer column, not for a list")
        return self

    @pydantic.field_validator("rows")
    @classmethod
    def _copy_rows(cls, rows: Any) -> Rows | None:
        return rows if rows is None or isinstance(rows, Rows) else Rows(rows)

    @pydantic.field_validator("path", "eval_path")
    @classmethod
    def _make_absolute(cls, name: str | None) -> str | None:
        if not name:
            return name
        path = Path(name).expanduser()
        if is_glob(str(path)):
            return str(Path(glob.escape(str(Path.cwd())), path))
        return str(path.absolute()) if path.exists() else name

    @pydantic.field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("it must be a text encoding, such as utf-8 or cp1252") from None
        return name

    @pydantic.model_validator(mode="after")
    def _names_what_exists(self) -> Self:
        sources = [name for name in (self.path, self.eval_path) if name]
        if self.rows is not None and self.path:
            raise ValueError("give path or rows, not both")
        if not sources and self.rows is None:
            raise ValueError("path must not be empty")
        if self.images and not self.column_names.reads_images:
            raise ValueError("images needs version 3")
        if self.subset and all(map(is_local_file, sources)):
            raise ValueError("subset is for hub datasets, not files")
        eval_source = self.eval_path or self.path
        if self.eval_subset and (not eval_source or is_local_file(eval_source)):
            raise ValueError("eval_subset is for hub datasets, not files")
        train_source = self.path if self.has_main_source else self.eval_path
        for is_named, name in (
            (self.split != DEFAULT_SPLIT, train_source),
            (self.eval_split, eval_source),
        ):
            if is_named and name and not has_splits(name):
                raise ValueError(
                    "split and eval_split are for hub datasets, workbooks and JSON objects, not "
                    "other files; to evaluate on a whole file, --set env.held_out=1"
                )
        return self
