"""Which columns hold the prompt, the answer and the id."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from grpohub_dataset.fields import Field, find_column, find_field, folded, listed
from grpohub_dataset.templates import placeholders

QUESTION_COLUMNS = ("question", "problem")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
CONTEXT_COLUMNS = ("input", "context", "system", "system_prompt")
SOLUTION_COLUMNS = {"entry_point": "canonical_solution", "test_list": "code"}
"""A column that marks HumanEval's or MBPP's layout, and the column of its solutions."""


@dataclass(frozen=True)
class Columns:
    """Where the parts of a task are in a row."""

    prompt: Field | None
    """None if the prompt is a template."""
    placeholders: dict[str, Field]
    answer: Field | None
    id: str | None
    context: list[str]
    """Other columns that usually belong in the prompt, such as Alpaca's `input`."""
    missing_answer: str | None
    """The error to give if the row has no answer in a conversation either."""


@dataclass(frozen=True)
class ColumnNames:
    """The settings `env.prompt` and `env.answer`."""

    prompt: str
    answer: str

    def resolve(self, names: Iterable[str]) -> Columns:
        names = list(names)
        prompt, in_template = self._find_prompt(names)
        answer = find_field(self.answer, names)
        if answer is None and self.answer == "answer":
            answer = _solution(names)
        id_column = find_column("id", names)
        prompt_columns = {field.column for field in (prompt, *in_template.values()) if field}
        only_prompts = self.answer == "answer" and set(names) <= {*prompt_columns, id_column}
        missing_answer = None
        if answer is None and self.answer and not only_prompts:
            missing_answer = (
                f"there is no column {self.answer!r}, only {listed(names)}; name one with "
                f"--set env.answer=NAME, or none with --set env.answer={_layout_hint(names)}"
            )
            if self.answer != "answer":
                raise ValueError(missing_answer)
        used = {*prompt_columns, answer.column if answer else None}
        context = [name for name in names if folded(name) in CONTEXT_COLUMNS and name not in used]
        return Columns(prompt, in_template, answer, id_column, context, missing_answer)

    def prompt_match(self, cells: Collection[str]) -> int:
        """2 if these names include the prompt's, 1 if only a stand-in for it, and else 0."""
        names = set(map(folded, cells))
        if any(find_field(name, names) for name in (self.prompt, *placeholders(self.prompt))):
            return 2
        stand_ins = {*QUESTION_COLUMNS, *CONVERSATION_COLUMNS}
        return int(self.prompt == "prompt" and bool(names & stand_ins))

    def header_match(self, cells: Collection[str]) -> int:
        """How well a row of a sheet fits as its header. At 0 it names no wanted column."""
        has_answer = find_field(self.answer, set(map(folded, cells))) is not None
        return self.prompt_match(cells) + 2 * has_answer

    def _find_prompt(self, names: list[str]) -> tuple[Field | None, dict[str, Field]]:
        if (column := find_column(self.prompt, names)) is not None:
            return Field(column), {}
        if wanted := placeholders(self.prompt):
            found = {name: field for name in wanted if (field := find_field(name, names))}
            if not found:
                raise ValueError(no_such_placeholder(wanted[0], names))
            return None, found
        field = find_field(self.prompt, names)
        if field is None and self.prompt == "prompt":
            field = _stand_in(names)
        if field is None:
            raise ValueError(
                f"there is no column {self.prompt!r}, only {listed(names)}; name one with "
                f"--set env.prompt=NAME{_layout_hint(names)}"
            )
        return field, {}


def no_such_placeholder(name: str, columns: Iterable[str]) -> str:
    return (
        f"env.prompt has {{{name}}}, but there is no such column or field among {listed(columns)}; "
        "write a brace that is only text twice"
    )


def _stand_in(names: list[str]) -> Field | None:
    """The prompt's column in a file without `prompt`, if there is only one candidate."""
    for candidates in (QUESTION_COLUMNS, CONVERSATION_COLUMNS):
        if found := [name for name in names if folded(name) in candidates]:
            return Field(found[0]) if len(found) == 1 else None
    return None


def _solution(names: list[str]) -> Field | None:
    """The answer's column in a file of programming problems."""
    for mark, solution in SOLUTION_COLUMNS.items():
        if find_column(mark, names) and (column := find_column(solution, names)):
            return Field(column)
    return None


def _layout_hint(names: list[str]) -> str:
    """The settings for a well-known layout that has these columns."""
    present = set(map(folded, names))
    if "reward_model" in present:
        return ". For verl's layout: --set env.answer=reward_model.ground_truth"
    if {"instruction", "input", "output"} <= present:
        return (
            ". For Alpaca's layout: --set 'env.prompt={instruction}\\n\\n{input}' "
            "--set env.answer=output"
        )
    if {"text", "test_list"} <= present:
        return ". For MBPP's layout: --set 'env.prompt={text}\\n{test_list.0}'"
    if "prompt" in present and (chats := present.intersection(CONVERSATION_COLUMNS)):
        return f". To take a conversation's last turn as the answer: --set env.prompt={min(chats)}"
    return ""
