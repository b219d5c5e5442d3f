"""Making queries for filings that come with none.

A fact is a sentence of prose that few chunks hold, and those chunks are its gold. Its clue is a
handful of its rarer words, in their order. A query joins clues from one filing.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from grpohub_sec_search.data import Chunk, Query, Splits, disjoint_splits, from_clues, is_held_out
from grpohub_sec_search.ranking import terms

CLUE_WORDS = 6
MAX_GOLD = 3
QUERIES_PER_FILING = {False: 24, True: 6}
"""The number of queries from each filing, by whether they are held out."""

_SENTENCE_END = re.compile(r"(?<=[.?!]) (?=[A-Z])")

Words = tuple[str, ...]


def make_queries(filings: Mapping[str, Sequence[Chunk]], facts: range) -> Splits:
    chunks = [chunk for filing in filings.values() for chunk in filing]
    sentences = {chunk.id: list(dict.fromkeys(_sentences(chunk.text))) for chunk in chunks}
    holders = defaultdict(list)
    for name, chunk_sentences in sentences.items():
        for words in chunk_sentences:
            holders[words].append(name)
    frequency = Counter(term for chunk in chunks for term in set(terms(chunk.text)))
    queries: dict[bool, list[Query]] = {False: [], True: []}
    for name, filing in filings.items():
        rng = random.Random(name)
        for held_out, count in QUERIES_PER_FILING.items():
            usable = [
                [words for words in sentences[chunk.id] if _belongs(holders[words], held_out)]
                for chunk in filing
            ]
            usable = [chunk_sentences for chunk_sentences in usable if chunk_sentences]
            sizes = [size for size in facts if size <= len(usable)]
            picks = (
                tuple(
                    rng.choice(chunk_sentences)
                    for chunk_sentences in rng.sample(usable, rng.choice(sizes))
                )
                for _ in range(count if sizes else 0)
            )
            for number, picked in enumerate(dict.fromkeys(picks)):
                clues = [(_clue(words, frequency), holders[words]) for words in picked]
                label = f"{name}_{'eval' if held_out else 'train'}{number}"
                queries[held_out].append(from_clues(label, clues))
    return disjoint_splits(queries[False], queries[True])


def _sentences(text: str) -> Iterator[Words]:
    """The words of each sentence, without numbers, so that a later filing's version matches too."""
    for sentence in _SENTENCE_END.split(text):
        found = terms(sentence)
        words = tuple(term for term in found if term.isalpha() and len(term) > 2)
        if CLUE_WORDS + 2 <= len(set(words)) <= 40 and len(words) >= 0.8 * len(found):
            yield words


def _belongs(gold: Sequence[str], held_out: bool) -> bool:
    return len(gold) <= MAX_GOLD and all(is_held_out(name) == held_out for name in gold)


def _clue(words: Words, frequency: Mapping[str, int]) -> str:
    """A sentence's rare words, except the two rarest, which would often find the chunk alone."""
    distinct = list(dict.fromkeys(words))
    chosen = sorted(distinct, key=frequency.__getitem__)[2 : 2 + CLUE_WORDS]
    return " ".join(word for word in distinct if word in chosen)
