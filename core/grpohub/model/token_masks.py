"""Applying token masks to logits, in the same way when sampling and when training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpohub.model.device import upload
from grpohub.types.token_masks import TokenMask

WIDE_ROW = 16_384
"""From this many logits on, a CPU masks rows one by one, so that their biases stay in its cache."""
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)
"""[256, 8]: what each byte of a mask adds to the logits of its tokens."""


class LogitMasks(NamedTuple):
    """A mask for each row of logits, on the device."""

    table: Tensor
    """[distinct masks, bytes]: their bits. Row 0 stands for no mask."""
    places: Tensor
    """[rows]: each row's place in the table."""

    @staticmethod
    def of(masks: Sequence[TokenMask | None], device: torch.device) -> "LogitMasks":
        """At least one of the rows has a mask."""
        places: dict[TokenMask | None, int] = {None: 0}
        index = np.array([places.setdefault(mask, len(places)) for mask in masks])
        bits = [mask.bits for mask in places if mask]
        table = np.frombuffer(bytearray().join([bytes(len(bits[0])), *bits]), dtype=np.uint8)
        return LogitMasks(upload(table.reshape(len(places), -1), device), upload(index, device))

    def rows(self, rows: slice) -> "LogitMasks":
        return LogitMasks(self.table, self.places[rows])

    def apply(self, logits: Tensor, first_id: int = 0) -> Tensor:
        """Set the logits of banned tokens to -inf, in place. `first_id` is a multiple of 8."""
        width = logits.shape[1]
        columns = -(-width // 8)
        packed = self.table[:, first_id // 8 : first_id // 8 + columns]
        # A model may have more logits than its tokenizer has tokens, and a mask bans those.
        packed = torch.nn.functional.pad(packed, (0, columns - packed.shape[1]))
        packed[0] = 255
        # Looking up whole bytes is ten times as fast on a CPU as testing each bit.
        biases = upload(_BIASES, logits.device).to(logits.dtype)

        def bias_of(masks: Tensor) -> Tensor:
            return torch.nn.functional.embedding(masks.int(), biases).flatten(1)[:, :width]

        if not (logits.is_cpu and width >= WIDE_ROW and len(packed) <= len(logits)):
            return logits.add_(bias_of(packed.index_select(0, self.places)))
        distinct = bias_of(packed).unbind()
        for row, place in zip(logits, self.places.tolist(), strict=True):
            row.add_(distinct[place])
        return logits
