"""Generated texts with one fact on each line, and the questions about them."""

import itertools
import random
import re
from collections.abc import Sequence
from typing import Literal

import grpohub as gh

Kind = Literal["find", "count", "combine"]

MAX_REVIEWS = 5
HOMES = (
    "{person} lives in {city}.",
    "{person} left {other} and settled in {city}.",
    "{city} is home to {person}, who was born in {other}.",
    "{person} often visits {other}, but has a home in {city}.",
)
MANAGERS = (
    "{person} reports to {manager}.",
    "{manager} is the boss of {person}.",
    "{manager} leads the team of {person}.",
)
LIKES = (
    "{person} loved the {place}.",
    "{person} found the {place} wonderful.",
    "{person} could not fault the {place}.",
    "The {place} delighted {person}.",
)
DISLIKES = (
    "{person} hated the {place}.",
    "{person} found the {place} dreadful.",
    "{person} could not recommend the {place}.",
    "The {place} disappointed {person}.",
)
WHERE = "Where does {person} live?"
WHO = "Who manages {person}?"
LIKED = "Did they like it, yes or no?"
QUESTIONS = {
    "find": WHERE,
    "count": "How many people liked the {place}?",
    "combine": "Where does the manager of {person} live?",
}

_CITIES = (
    "Oslo Lima Rome Cairo Paris Tokyo Delhi Dublin Madrid Berlin Vienna Boston Sydney Athens "
    "Lisbon Prague Toronto Moscow Seoul Chicago"
)
_FIRST_NAMES = (
    "Ada Ben Carl Dana Eva Fred Grace Hugo Ida Jack Kate Leo Maria Nina Omar Paul Rosa Sam Tom "
    "Vera Will Anna David Emma Frank Helen Ivan Julia Mark Sarah"
)
_LAST_NAMES = (
    "Moss Reed Stone Clark Diaz Evans Ford Gray Hall Jones King Lopez Miller Nash Owen Park Ross "
    "Smith Turner Ward Young Adams Baker Chen Davis Fox Kim Lewis Patel Scott"
)
_ADJECTIVES = (
    "Blue Red Golden Silver Old Little Grand Royal Quiet Green White Black Hidden Lucky Wild "
    "Northern Southern Iron Copper Crystal"
)
_NOUNS = (
    "Mill Inn Garden Tower Harbor Bridge Museum Theater Market Castle Lodge Gallery Cafe Library "
    "Farm Tavern Studio Palace Bakery Hotel"
)


def _share_out(first_words: str, second_words: str) -> dict[str, list[str]]:
    """Each use gets its own names, made of the same words, so half a name finds other lines."""
    pairs = itertools.product(first_words.split(), second_words.split())
    names = [" ".join(pair) for pair in pairs]
    random.Random(0).shuffle(names)
    fifth = len(names) // 5
    return {"eval": names[:fifth], "train": names[fifth : 3 * fifth], "filler": names[3 * fifth :]}


CITIES = _CITIES.split()
PEOPLE = _share_out(_FIRST_NAMES, _LAST_NAMES)
PLACES = _share_out(_ADJECTIVES, _NOUNS)


def filler(count: int) -> list[str]:
    """Lines in the same wordings as the facts, about people and places that no question names."""
    rng = random.Random("filler")
    wordings = HOMES + MANAGERS + LIKES + DISLIKES
    lines = []
    for _ in range(count):
        person, manager = rng.sample(PEOPLE["filler"], 2)
        city, other = rng.sample(CITIES, 2)
        place = rng.choice(PLACES["filler"])
        wording = rng.choice(wordings)
        lines.append(
            wording.format(person=person, manager=manager, city=city, other=other, place=place)
        )
    return lines


def make_task(name: str, split: str, kind: Kind) -> gh.Task:
    """A task holds only its own facts, so that it is cheap to copy and to log."""
    rng = random.Random(name)
    person, manager = rng.sample(PEOPLE[split], 2)
    place = rng.choice(PLACES[split])
    if kind == "count":
        likes = rng.randint(0, MAX_REVIEWS)
        dislikes = rng.randint(0 if likes else 1, MAX_REVIEWS - likes)
        wordings = rng.choices(LIKES, k=likes) + rng.choices(DISLIKES, k=dislikes)
        visitors = rng.sample(PEOPLE[split], len(wordings))
        facts = [w.format(person=v, place=place) for w, v in zip(wordings, visitors, strict=True)]
        answer = str(likes)
    else:
        cities = rng.sample(CITIES, 4)
        facts = [
            rng.choice(HOMES).format(person=person, city=cities[0], other=cities[1]),
            rng.choice(HOMES).format(person=manager, city=cities[2], other=cities[3]),
            rng.choice(MANAGERS).format(person=person, manager=manager),
        ]
        answer = cities[0] if kind == "find" else cities[2]
    question = QUESTIONS[kind].format(person=person, place=place)
    subject = place if kind == "count" else person
    return gh.Task(name, question, answer, {"kind": kind, "subject": subject, "facts": facts})


def text_of(task: gh.Task, filler_lines: Sequence[str]) -> str:
    """The filler, with the task's facts in the place of some of its lines."""
    lines = list(filler_lines)
    facts = task.data["facts"]
    places = random.Random(task.id).sample(range(len(lines)), len(facts))
    for place, fact in zip(places, facts, strict=True):
        lines[place] = fact
    return "\n".join(lines)


def read(wordings: Sequence[str], text: str) -> list[dict[str, str]]:
    """The fields of each sentence in the text that has one of these wordings."""
    name = r"(?P<\1>[A-Z][a-z]+(?: [A-Z][a-z]+)?)"
    patterns = (re.sub(r"\\{(\w+)\\}", name, re.escape(wording)) for wording in wordings)
    return [match.groupdict() for pattern in patterns for match in re.finditer(pattern, text)]
