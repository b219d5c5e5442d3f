"""The reference replies. They come from the messages alone, and never from the task's answer."""

from collections.abc import Sequence

from grpohub_long_context import texts


def root_reply(kind: texts.Kind, subject: str, outputs: Sequence[str]) -> str:
    """The next code, or the answer. `outputs` is what the earlier code has printed."""
    if kind == "combine" and not outputs:
        return _ask_about(subject, texts.WHO)
    if kind == "combine" and len(outputs) == 1:
        return _ask_about(outputs[0], texts.WHERE)
    if outputs:
        return outputs[-1]
    if kind == "find":
        return _ask_about(subject, texts.WHERE)
    return _code(subject, f'print(sum(llm(f"{{x}} {texts.LIKED}") == "yes" for x in hits))')


def sub_agent_reply(prompt: str) -> str:
    if texts.LIKED in prompt:
        return "yes" if texts.read(texts.LIKES, prompt) else "no"
    for question, wordings, field in (
        (texts.WHERE, texts.HOMES, "city"),
        (texts.WHO, texts.MANAGERS, "manager"),
    ):
        for fact in texts.read(wordings, prompt):
            if question.format(person=fact["person"]) in prompt:
                return fact[field]
    return "The text does not say."


def _ask_about(person: str, question: str) -> str:
    return _code(person, f'print(llm(f"{{hits}} {question.format(person=person)}"))')


def _code(subject: str, last_line: str) -> str:
    search = f'hits = [x for x in text.splitlines() if "{subject}" in x]'
    return f"```python\n{search}\n{last_line}\n```"
