"""The form in which a judge is asked to score several episodes, and reading it from the answer."""

import re
from collections.abc import Sequence

from grpohub_rewards.judges.parsing import judged_text, plain, verdict_label
from grpohub_rewards.judges.verdicts import NoVerdict, OffTopic, Prompt, Scores

TOP_SCORE = 100


def request_for_scores(label: str, names: Sequence[str]) -> str:
    form = ", ".join(f"{name}=<score>" for name in names)
    return (
        f'You may reason first. End with a line of the form "{label}: {form}". Put a number from '
        f"0 (worst) to {TOP_SCORE} (best) in place of each <score>."
    )


def scores_from_reply(text: str, names: Sequence[str], prompt: Prompt) -> Scores:
    answer = text.rpartition("</think>")[2]
    if "<think>" in answer:
        raise NoVerdict("its answer ends within its thinking")
    answer = plain(answer)
    known = {name.casefold(): name for name in names}
    score = rf"(?:\b|(?<=reply))({'|'.join(known)})\s*[=:]\s*(\d+(?:\.\d+)?)(?:/{TOP_SCORE})?"
    score += r"(?!\w|\.\d| ?/)"
    label = verdict_label(prompt).casefold()
    line = rf"{label}\s*:?((?:[\s,;-]*(?:reply ?|image ?)?{score})+)"
    if labelled := list(re.finditer(line, answer)):
        found = re.findall(score, labelled[-1][1])
    elif not (found := re.findall(score, answer)):
        if answer.strip() and not re.search(rf"\d|{label}", answer):
            raise OffTopic(f"its reply has no scores: {text[:80]!r}")
    # Without the label, a score may be quoted from an episode.
    elif set(found) & set(re.findall(score, plain(judged_text(prompt)))):
        found = []
    scores = {(known[name], float(value) / TOP_SCORE) for name, value in found}
    if sorted(name for name, _ in scores) != sorted(names) or max(s for _, s in scores) > 1:
        raise NoVerdict(f"its reply does not give each episode one score: {text[-80:]!r}")
    return dict(scores)
