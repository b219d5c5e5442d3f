"""Multiple-choice rows as tasks: which option an answer means, and how the model is asked."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import grpohub as gh
from grpohub_dataset.choices import INTEGER, Choices
from grpohub_dataset.context import with_choices
from grpohub_dataset.parsed_row import ParsedRow
from grpohub_dataset.side_effects import tell

Reading = Callable[[Choices, str], str | None]
"""From an answer as written to the reply that it stands for, or to None if it does not fit."""

AnswerFormat = Literal["label", "text", "0-based", "1-based", "other"]

READINGS: dict[AnswerFormat, Reading] = {
    "label": Choices.with_label,
    "text": Choices.with_text,
    "0-based": Choices.counted_from_0,
    "1-based": Choices.counted_from_1,
}
MEANINGS = {
    "label": "an option's label",
    "text": "an option's text",
    "0-based": "an option's number, counted from 0",
    "1-based": "an option's number, counted from 1",
    "other": "free text",
}


class MultipleChoice:
    """Counts how each format fits a table's answers, and then reads them all in one format."""

    def __init__(self, name: str, answer_format: AnswerFormat | None) -> None:
        self._name = name
        self._given_format = answer_format
        self._answers = 0
        self._column = ""
        self._are_numbers = True
        self._misfits = Counter[AnswerFormat]()
        self._first_misfits: dict[AnswerFormat, tuple[str, Choices, str]] = {}
        self._chosen_texts = dict.fromkeys(READINGS, 0)
        """For each format, a hash of the texts of the right options."""

    def count(self, row: ParsedRow, choices: Choices) -> None:
        if row.answer is None:
            return
        for answer in row.answer if isinstance(row.answer, tuple) else [row.answer]:
            self._answers += 1
            self._column = self._column or choices.column
            self._are_numbers = self._are_numbers and bool(INTEGER.fullmatch(answer))
            for form, reading in READINGS.items():
                if (reply := reading(choices, answer)) is None:
                    self._misfits[form] += 1
                    self._first_misfits.setdefault(form, (row.place, choices, answer))
                    continue
                text = reply if form == "text" else choices.texts[choices.labels.index(reply)]
                self._chosen_texts[form] = hash((self._chosen_texts[form], text))

    def as_tasks(self, rows: Iterable[tuple[ParsedRow, Choices | None]]) -> Iterator[ParsedRow]:
        """The rows with their options in the prompt, and answers that a model can give."""
        answer_format = self._given_format or self._find_format()
        reading = READINGS.get(answer_format)
        asks_for = None
        if reading is not None:
            self._refuse_misfits(answer_format)
            tell(logging.INFO, f"Each answer of {self._name} is read as {MEANINGS[answer_format]}.")
            asks_for = "text" if answer_format == "text" else "label"
        for row, choices in rows:
            if choices is None:
                yield row
                continue
            answer = row.answer
            if reading and isinstance(answer, tuple):
                answer = tuple(reading(choices, item) or item for item in answer)
            elif reading and isinstance(answer, str):
                answer = reading(choices, answer)
            yield row._replace(prompt=with_choices(row.prompt, choices, asks_for), answer=answer)

    def _find_format(self) -> AnswerFormat:
        """The format that fits the most answers.

        One row cannot tell, since its answer 2 may be the second option, the third, or the text 2.
        """
        if not self._answers:
            return "other"
        fitting = [form for form in READINGS if not self._misfits[form]]
        if "label" in fitting:
            return "label"
        if len({self._chosen_texts[form] for form in fitting}) > 1:
            meanings = " or ".join(f"{form} ({MEANINGS[form]})" for form in fitting)
            raise gh.UsageError(
                f"{self._name}: the answers do not tell which option in {self._column!r} they "
                f"mean. Set env.answer_format to {meanings}, as in "
                f"--set env.answer_format={fitting[0]}."
            )
        best = min(READINGS, key=self._misfits.__getitem__)
        # Letters can stay as written, also where some rows have several, as in "A, C".
        fits_most = best != "label" and 2 * self._misfits[best] < self._answers
        return best if self._are_numbers or fits_most else "other"

    def _refuse_misfits(self, answer_format: AnswerFormat) -> None:
        if misfit := self._first_misfits.get(answer_format):
            place, choices, answer = misfit
            raise gh.UsageError(
                f"{place}: the answer {answer:.60} is none of the {len(choices.texts)} options, if "
                f"it is {MEANINGS[answer_format]}. Correct it, or keep the answers as written with "
                "--set env.answer_format=other."
            )
