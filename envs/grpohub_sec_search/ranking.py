"""BM25: rank-bm25 in memory for a small corpus, and bm25s on disk for a large one."""

import itertools
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

K1 = 1.5
B = 0.75

_TERM = re.compile(r"[^\W_]+")
_STOP_WORDS = frozenset(
    "a an and are as at be by for from in is it of on or our that the this to was we with".split()  # noqa: SIM905
)


def terms(text: str) -> list[str]:
    return [term for term in _TERM.findall(text.lower()) if term not in _STOP_WORDS]


class Ranker(Protocol):
    name: str

    def scores(self, query: list[str]) -> NDArray[np.floating]:
        """A score for each chunk. It is 0 for a chunk with none of the terms."""
        ...


class InMemory:
    name = "rank-bm25"

    def __init__(self, texts: Iterable[str]) -> None:
        import rank_bm25

        self._index = index = rank_bm25.BM25Okapi([terms(text) for text in texts], k1=K1, b=B)
        # Lucene's weights, as bm25s has them. Okapi's give a common term no weight, or less.
        document_frequency = Counter(term for counts in index.doc_freqs for term in counts)
        index.idf = {
            term: math.log1p((index.corpus_size - count + 0.5) / (count + 0.5)) / (K1 + 1)
            for term, count in document_frequency.items()
        }

    def scores(self, query: list[str]) -> NDArray[np.floating]:
        return self._index.get_scores([term for term in query if term in self._index.idf])


class OnDisk:
    name = "bm25s"

    def __init__(self, folder: Path) -> None:
        import bm25s

        self._index = bm25s.BM25.load(folder, mmap=True, show_progress=False)

    @staticmethod
    def build(texts: Iterable[str], folder: Path) -> None:
        import bm25s

        vocabulary: dict[str, int] = defaultdict(itertools.count().__next__)
        numbered = [array("i", [vocabulary[term] for term in terms(text)]) for text in texts]
        index = bm25s.BM25(k1=K1, b=B, method="lucene")
        index.index((numbered, dict(vocabulary)), show_progress=False)
        index.save(folder, show_progress=False)

    def scores(self, query: list[str]) -> NDArray[np.floating]:
        return self._index.get_scores_from_ids(self._index.get_tokens_ids(query))


def best(scores: NDArray[np.floating], count: int) -> list[int]:
    """The rows with the highest scores above 0. Ties go to the earlier row, with either ranker."""
    rounded = scores.round(4)
    floor = np.partition(rounded, -count)[-count] if len(rounded) > count else 0
    rows = np.flatnonzero(rounded >= floor if floor > 0 else scores > 0)
    return rows[np.argsort(-rounded[rows], kind="stable")[:count]].tolist()
