"""Which columns hold the prompt, what goes with it, the answer and the id."""

import itertools
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from string import ascii_lowercase

from grpohub_dataset.fields import Field, find_column, find_field, folded, listed
from grpohub_dataset.object_answers import ObjectAnswer
from grpohub_dataset.templates import IMAGE_MARKER, placeholders

QUESTION_COLUMNS = ("question", "problem")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_STAND_INS = (QUESTION_COLUMNS, CONVERSATION_COLUMNS, ("instruction",))
BEFORE_COLUMNS = ("context", "contexts", "passage", "documents")
AFTER_COLUMNS = ("input", "starter_code")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
CHOICES_COLUMNS = ("choices", "options", "endings")
TOOLS_COLUMNS = ("tools", "functions")
IMAGE_COLUMNS = ("image", "images", "file_name", "file_names")
SOLUTION_COLUMNS = {"entry_point": "canonical_solution", "test_list": "code"}
"""A column that marks HumanEval's or MBPP's layout, and the column of its solutions."""
REPLY_COLUMNS = {"choices": "answerkey", "instruction": "output", "prompt": "completion"}
"""The same for the layouts of ARC, Alpaca and TRL, unless a conversation has the reply."""

_OPTION_COLUMN = re.compile(r"(?:option|choice)[ _]?([a-z]|\d\d?)")


@dataclass(frozen=True)
class Columns:
    """Where the parts of a task are in a row."""

    prompt: Field | None
    """None if the prompt is a template."""
    placeholders: dict[str, Field]
    answer: Field | ObjectAnswer | None
    id: str | None
    before: list[str]
    """The columns that go before the prompt, such as SQuAD's `context`."""
    after: list[str]
    """The columns that go behind it, such as Alpaca's `input`."""
    system: list[str]
    history: list[str]
    """Alpaca's column of earlier turns, if it is there."""
    choices: list[str]
    """The column of options, or the column of each option."""
    images: list[Field]
    """Those of `env.images`, or else the columns whose names say that they may hold pictures."""
    missing_answer: str | None
    """The error to give if the row has no answer in a conversation either."""

    @property
    def context(self) -> list[str]:
        """The columns whose text joins the prompt."""
        return [*self.system, *self.history, *self.before, *self.after]

    @property
    def answer_fields(self) -> list[Field]:
        return _fields_of(self.answer)


@dataclass(frozen=True)
class ColumnNames:
    """The options `env.prompt`, `env.answer`, `env.ignore`, `env.version` and `env.images`."""

    prompt: str
    answer: str | tuple[str, ...]
    ignore: tuple[str, ...] = ()
    version: int = 3
    images: tuple[str, ...] | None = None

    @property
    def reads_images(self) -> bool:
        return self.version > 2

    @property
    def _answer_names(self) -> tuple[str, ...]:
        return (self.answer,) if isinstance(self.answer, str) else self.answer

    def resolve(self, names: Iterable[str]) -> Columns:
        names = list(names)
        prompt, in_template = self._find_prompt(names)
        answer = self._find_answer(names)
        id_column = find_column("id", names)
        texts = {field.column for field in (prompt, *_fields_of(answer)) if field}
        used = texts | {field.column for field in in_template.values()}
        others = [name for name in self._shown(names) if name not in used]
        before = _among(others, BEFORE_COLUMNS)
        after = _among(others, AFTER_COLUMNS)
        system = _among(others, SYSTEM_COLUMNS)
        history = _among(others, ["history"] if folded(str(prompt)) == "instruction" else [])
        choices = _choices(self._shown(names))
        if used.intersection(choices):
            choices = []
        images = self._find_images(names, texts)
        known = {*used, *before, *after, *system, *choices, id_column, self.tools_column(names)}
        known |= {field.column for field in images}
        only_prompts = self.answer == "answer" and set(names) <= known
        missing_answer = None
        if answer is None and self.answer and not only_prompts:
            missing_answer = (
                f"there is no column {self.answer!r}, only {listed(names)}; name one with "
                f"--set env.answer=NAME, or none with --set env.answer="
                f"{_list_hint(str(self.answer), names) or _layout_hint(names)}"
            )
            if self.answer != "answer":
                raise ValueError(missing_answer)
        return Columns(
            prompt,
            in_template,
            answer,
            id_column,
            before,
            after,
            system,
            history,
            choices,
            images,
            missing_answer,
        )

    def leaves_out(self, name: str) -> bool:
        """Whether the user has said that the model need not see this column's media."""
        ignored = (*self.ignore, *(IMAGE_COLUMNS if self.images == () else ()))
        return folded(name) in map(folded, ignored)

    def _find_images(self, names: list[str], used: set[str]) -> list[Field]:
        if not self.reads_images:
            return []
        if self.images is None:
            found = [name for name in _among(self._shown(names), IMAGE_COLUMNS) if name not in used]
            return list(map(Field, sorted(found, key=lambda n: IMAGE_COLUMNS.index(folded(n)))))
        fields = (find_field(name, names) for name in self.images)
        return [field for field in fields if field and not self.leaves_out(field.column)]

    def _find_answer(self, names: list[str]) -> Field | ObjectAnswer | None:
        if isinstance(self.answer, tuple):
            return ObjectAnswer.find(self.answer, names)
        answer = find_field(self.answer, names)
        if answer is not None or self.answer != "answer":
            return answer
        has_conversation = bool(_among(names, CONVERSATION_COLUMNS))
        layouts = SOLUTION_COLUMNS | (
            {} if has_conversation or self.version == 1 else REPLY_COLUMNS
        )
        for mark, wanted in layouts.items():
            if find_column(mark, names) and (column := find_column(wanted, names)):
                return Field(column)
        return None

    def tools_column(self, names: Iterable[str]) -> str | None:
        """The column of tools, unless the prompt's template or the answer takes it."""
        taken = (self.prompt, *self._answer_names, *placeholders(self.prompt))
        used = {folded(name.partition(".")[0]) for name in taken}
        found = _among(self._shown(names), TOOLS_COLUMNS)
        return next((name for name in found if folded(name) not in used), None)

    def prompt_match(self, cells: Collection[str]) -> int:
        """2 if these names include the prompt's, 1 if only a stand-in for it, and else 0."""
        names = set(map(folded, cells))
        if any(find_field(name, names) for name in (self.prompt, *placeholders(self.prompt))):
            return 2
        stand_ins = {name for candidates in PROMPT_STAND_INS for name in candidates}
        return int(self.prompt == "prompt" and bool(names & stand_ins))

    def header_match(self, cells: Collection[str]) -> int:
        """How well a row of a sheet fits as its header. At 0 it names no wanted column."""
        names = set(map(folded, cells))
        has_answer = any(find_field(name, names) for name in self._answer_names)
        return self.prompt_match(cells) + 2 * has_answer

    def _shown(self, names: Iterable[str]) -> list[str]:
        """The columns that may be added to the prompt. Version 1 added none."""
        ignored = set(map(folded, self.ignore))
        return [name for name in names if self.version > 1 and folded(name) not in ignored]

    def _find_prompt(self, names: list[str]) -> tuple[Field | None, dict[str, Field]]:
        # LeetCodeDataset's `prompt` holds only imports, and its `query` the problem.
        is_leetcode = {"entry_point", "query", "completion"} <= set(names)
        if is_leetcode and self.prompt == "prompt" and self.version > 1:
            return Field("query"), {}
        if (column := find_column(self.prompt, names)) is not None:
            return Field(column), {}
        if wanted := placeholders(self.prompt):
            found = {name: field for name in wanted if (field := find_field(name, names))}
            if not found:
                raise ValueError(no_such_placeholder(wanted[0], names))
            return None, found
        if IMAGE_MARKER in self.prompt:
            return None, {}
        field = find_field(self.prompt, names)
        if field is None and self.prompt == "prompt":
            field = _stand_in(names)
        if field is None:
            raise ValueError(
                f"there is no column {self.prompt!r}, only {listed(names)}; name one with "
                f"--set env.prompt=NAME{_layout_hint(names) or _one_prompt_hint(names)}"
            )
        return field, {}


def no_such_placeholder(name: str, columns: Iterable[str]) -> str:
    return (
        f"env.prompt has {{{name}}}, but there is no such column or field among {listed(columns)}; "
        "write a brace that is only text twice"
    )


def _fields_of(answer: Field | ObjectAnswer | None) -> list[Field]:
    if isinstance(answer, ObjectAnswer):
        return list(answer.fields.values())
    return [] if answer is None else [answer]


def _stand_in(names: list[str]) -> Field | None:
    """The prompt's column in a file without `prompt`, if there is only one candidate."""
    for candidates in PROMPT_STAND_INS:
        if found := _among(names, candidates):
            return Field(found[0]) if len(found) == 1 else None
    return None


def _among(names: Iterable[str], wanted: Collection[str]) -> list[str]:
    return [name for name in names if folded(name) in wanted]


def _choices(names: list[str]) -> list[str]:
    """A column such as `choices`, or columns such as `option_a` and `option_b`, or A, B and C."""
    if found := _among(names, CHOICES_COLUMNS):
        return found[:1]
    marks = {m[1]: name for name in names if (m := _OPTION_COLUMN.fullmatch(folded(name)))}
    if len(marks) > 1:
        return [marks[mark] for mark in sorted(marks, key=lambda mark: (len(mark), mark))]
    spelled = {folded(name): name for name in names}
    letters = [spelled[key] for key in itertools.takewhile(spelled.__contains__, ascii_lowercase)]
    # Two such columns are more often the operands of a sum, and so are a, b and c.
    may_be_operands = letters == ["a", "b", "c"] and "question" not in spelled
    return letters if len(letters) > 2 and not may_be_operands else []


def _one_prompt_hint(names: list[str]) -> str:
    if not _among(names, IMAGE_COLUMNS):
        return ""
    return f". To ask the same of every picture: --set 'env.prompt={IMAGE_MARKER}What is this?'"


def _list_hint(answer: str, names: list[str]) -> str:
    """The right flag, if `answer` is a list of columns that was typed in another way."""
    wanted = [name.strip("[]\"' ") for name in answer.split(",")]
    if not all(find_field(name, names) for name in wanted):
        return ""
    return (
        f". For an object of columns: --set 'env.answer={json.dumps(wanted, ensure_ascii=False)}'"
    )


def _layout_hint(names: list[str]) -> str:
    """The settings for a well-known layout that has these columns."""
    present = set(map(folded, names))
    if "reward_model" in present:
        return ". For verl's layout: --set env.answer=reward_model.ground_truth"
    if {"text", "test_list"} <= present:
        return ". For MBPP's layout: --set 'env.prompt={text}\\n{test_list.0}'"
    if "prompt" in present and (chats := present.intersection(CONVERSATION_COLUMNS)):
        return f". To take a conversation's last turn as the answer: --set env.prompt={min(chats)}"
    return ""
