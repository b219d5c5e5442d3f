"""How often a text judge agrees with the published answers of GSM8K and MATH-500.

Each problem is shown once with its right answer and once with a wrong one, so chance is 50%.
"""

import json
import random
import statistics
from pathlib import Path
from typing import Annotated

import typer

import grpohub as gh
from grpohub_rewards.answers import final_answer
from measuring import print_table

QUESTION = "The right answer is {answer} Does the reply give the right answer?"


def problems(path: Path, column: str, count: int) -> list[tuple[gh.Task, str]]:
    """Each task with a wrong answer, which is that of another problem in the file."""
    rng = random.Random(0)
    rows = [json.loads(line) for _, line in gh.read_lines(path)]
    answers = sorted({final_answer(row["answer"]) for row in rows})
    chosen = []
    for number, row in enumerate(rng.sample(rows, count)):
        task = gh.Task(str(number), row[column], final_answer(row["answer"]))
        chosen.append((task, rng.choice([other for other in answers if other != task.answer])))
    return chosen


def main(
    gsm8k: Annotated[Path, typer.Argument(help="GSM8K's test.jsonl.")],
    math500: Annotated[Path, typer.Argument(help="MATH-500's test.jsonl.")],
    model: Annotated[str, typer.Option()] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    url: Annotated[str, typer.Option(help="An endpoint that serves the model.")] = "",
    count: Annotated[int, typer.Option(help="Problems from each file.")] = 25,
) -> None:
    """Print the share of verdicts that are right, and of problems that the judge ranks right."""
    judge = gh.get_reward("judge", model=model, url=url, question=QUESTION)

    def score(task: gh.Task, answer: str) -> float:
        value = judge(gh.Episode(task, [], reply=f"The answer is {answer}."))
        if value is None:
            raise SystemExit(f"The judge gave no verdict on {task.prompt!r}.")
        return value

    rows = []
    for name, path, column in (("GSM8K", gsm8k, "question"), ("MATH-500", math500, "problem")):
        pairs = [
            (score(t, t.answer), score(t, wrong)) for t, wrong in problems(path, column, count)
        ]
        accepted = sum(right > 0.5 for right, _ in pairs)
        rejected = sum(wrong <= 0.5 for _, wrong in pairs)
        ranked = sum(right > wrong for right, wrong in pairs)
        gap = statistics.fmean(right - wrong for right, wrong in pairs)
        rows.append(
            {
                "file": name,
                "verdicts that agree": f"{accepted + rejected} of {2 * count}",
                "right answers accepted": f"{accepted} of {count}",
                "wrong answers rejected": f"{rejected} of {count}",
                "the right one scores higher": f"{ranked} of {count}",
                "by, on average": f"{gap:.3f}",
            }
        )
    print_table(rows)
