"""Utterances and replies as the networks read them."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rayjobs.data.pairs import teacher_forced

FIRST_BAND = 8


class Texts(NamedTuple):
    """Texts end to end, with a plan for running an LSTM over them.

    Turns are mostly short and a few are long, so a padded batch is two-thirds padding; and packed sequences miss the
    CPU's fused kernel. So time is cut into bands of doubling length, each padded over only the rows that reach it.
    """

    bands: list[tuple[int, int]]
    """The steps and rows of each band. Its rows are the first in `order`."""
    ids: Tensor
    rows: Tensor
    """The text that each token is in, [tokens]."""
    positions: Tensor
    """Each token's place in its text, [tokens]."""
    ends: Tensor
    """The last token of each text, [texts]."""
    order: Tensor
    """The texts from the longest down, [texts]."""
    places: Tensor
    """Each token's place in the flattened bands, [tokens]."""

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "Texts":
        """Texts of these lengths, each at least 1."""
        ends, order, longest = lengths.cumsum(), np.argsort(-lengths, kind="stable"), int(lengths.max())
        rows = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(len(ids)) - (ends - lengths)[rows]
        bands, start = [], 0
        while start < longest:
            stop = min(max(2 * start, FIRST_BAND), longest)
            bands.append((stop - start, int((lengths > start).sum())))
            start = stop
        heights = np.concatenate([np.full(steps, height) for steps, height in bands])
        places = (heights.cumsum() - heights)[positions] + order.argsort()[rows]
        arrays = ids.astype(np.int64, copy=False), rows, positions, ends - 1, order, places
        return cls(bands, *map(torch.from_numpy, arrays))

    @property
    def longest(self) -> int:
        return sum(steps for steps, _ in self.bands)

    def through(self, lstm: nn.LSTM, x: Tensor, start: Sequence[Tensor] = ()) -> Tensor:
        """The LSTM's output at each token, from `x`, [tokens, inputs], and a first output and cell for each text."""
        sizes = [steps * rows for steps, rows in self.bands]
        padded = x.new_zeros(sum(sizes), x.shape[1]).index_copy_(0, self.places, x)
        state, outputs = [part.index_select(0, self.order)[None] for part in start], []
        for (steps, rows), band in zip(self.bands, padded.split(sizes), strict=True):
            output, state = lstm(band.view(steps, rows, -1), [part[:, :rows] for part in state] or None)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.places)


class Replies(NamedTuple):
    inputs: Texts
    """Each reply after a start marker."""
    targets: Tensor
    """Each reply before an end marker, [tokens]."""

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "Replies":
        forced = teacher_forced(ids, lengths)
        return cls(Texts.of(forced.inputs, forced.lengths), torch.from_numpy(forced.outputs))

    @classmethod
    def listed(cls, replies: Sequence[Sequence[int]]) -> "Replies":
        return cls.of(np.fromiter(chain.from_iterable(replies), np.int64), np.fromiter(map(len, replies), np.int64))


class Pairs(NamedTuple):
    utterances: Texts
    replies: Replies
    numbers: list[int]
    """Each record's number in its split."""
    divisor: int
    """What the loss is a sum over."""
