"""Telling from a server's checksums whether it holds the weights that it was sent."""

import hashlib
import re
from collections.abc import Mapping

from grpohub.backends.vllm.checksums import ExpectedChecksums, WeightLayout, common_name

SHOWN_NAMES = 3

# /weight_checker names the worker first, as in `dp0:pp0:pcp0:tp1:model.norm.weight`.
_TENSOR_PARALLEL_RANK = re.compile(r"\btp(\d+):")
# A server that moves a weight into a kernel's own memory leaves an empty parameter behind.
_EMPTY = hashlib.sha256().hexdigest()


class ChecksumVerifier:
    """Compares one server's checksums with the trainer's after each weight sync.

    A server may repack any tensor for its kernels, so a checksum that differs proves nothing yet.
    Each of these is a fault:

    - A parameter that has matched the trainer's bytes once does not match them now.
    - A matrix has changed in the trainer, in the server's dtype, and on none of the workers.
    - No matrix of a worker matches. This covers the first sync, which has no earlier one.
    """

    def __init__(self, layout: WeightLayout) -> None:
        self._layout = layout
        self._matched: set[str] = set()
        self._last_found: Mapping[str, str] = {}
        self._last_expected: Mapping[str, ExpectedChecksums] = {}

    def mismatch(
        self, found: Mapping[str, str], expected: Mapping[str, ExpectedChecksums]
    ) -> str | None:
        """Why the answer of /weight_checker is not that of the expected weights, or None."""
        names = {key: common_name(key.rpartition(":")[2]) for key in found}
        names = {key: name for key, name in names.items() if name in expected}
        matching = {
            key for key, name in names.items() if expected[name].matches(found[key], _rank(key))
        }
        if differing := self._matched - matching:
            return f"its checksums differ from the trainer's for {_some(differing)}"
        # Quantisation changes every matrix, and can round any update away.
        if not self._layout.is_quantized:
            matrices = {
                key: name
                for key, name in names.items()
                if expected[name].is_matrix and found[key] != _EMPTY
            }
            if stale := self._stale(matrices, found, expected):
                return f"its checksums have not changed with the trainer's for {_some(stale)}"
            right_workers = {_worker(key) for key in matching if key in matrices}
            if wrong := {key for key in matrices if _worker(key) not in right_workers}:
                return f"its checksums differ from the trainer's for {_some(wrong)}"
        self._matched |= {key for key in matching if expected[names[key]].is_varied}
        self._last_found = found
        self._last_expected = expected
        return None

    def _stale(
        self,
        names: Mapping[str, str],
        found: Mapping[str, str],
        expected: Mapping[str, ExpectedChecksums],
    ) -> set[str]:
        """The parameters that the update has changed, and that no worker has changed."""
        before = self._last_expected
        updated = {name for name in before if before[name].whole != expected[name].whole}
        changed = {name for key, name in names.items() if found[key] != self._last_found.get(key)}
        return {key for key, name in names.items() if name in updated and name not in changed}


def _worker(key: str) -> str:
    return key.rpartition(":")[0]


def _rank(key: str) -> int:
    rank = _TENSOR_PARALLEL_RANK.search(key)
    return int(rank[1]) if rank else 0


def _some(keys: set[str]) -> str:
    shown = ", ".join(sorted(keys)[:SHOWN_NAMES])
    others = len(keys) - SHOWN_NAMES
    return f"{shown} and {others} more" if others > 0 else shown
