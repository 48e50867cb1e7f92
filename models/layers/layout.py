"""Sequences held end to end, so that only attention ever computes on padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

SIZES_PER_DOUBLING = 16


def rounded(size: int) -> int:
    """Up to the next of a few sizes. A CPU compiles a kernel for each new shape, which takes as long as its product."""
    step = max(2 ** size.bit_length() // (2 * SIZES_PER_DOUBLING), 1)
    return -(-size // step) * step


class Layout(NamedTuple):
    """Where packed tokens, [tokens, ...], lie in a padded batch, [rows, length, ...].

    Build it in `collate`: it travels to the device with the batch, and using it never waits for the device.
    """

    rows: int
    length: int
    positions: Tensor
    """Each token's place in its row, [tokens]."""
    places: Tensor | None
    """Each token's place in the flattened batch, [tokens]. None where there is no padding."""
    mask: Tensor | None
    """True at real tokens, [rows, length]. None where there is no padding."""

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray | Tensor) -> "Layout":
        """Rows of these lengths, each at least 1, padded at the end."""
        lengths = torch.as_tensor(lengths)
        return cls.from_mask(torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None])

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Layout":
        """Rows with padding anywhere. `mask` is [rows, length] and true at real tokens."""
        rows, length = mask.shape
        places = mask.flatten().nonzero()[:, 0]
        if len(places) == rows * length:
            return cls(rows, length, places % length, None, None)
        return cls(rows, length, places % length, places, mask)

    @classmethod
    def full(cls, rows: int, length: int, device: torch.device | None = None) -> "Layout":
        """Rows of one length."""
        return cls(rows, length, torch.arange(length, device=device).repeat(rows), None, None)

    def with_spares(self, count: int) -> "Layout":
        """With that many more tokens after the real ones. They lie in the padding, so no real token attends to them."""
        assert self.mask is not None and self.places is not None
        length = rounded(max(self.length, -(-(len(self.places) + count) // self.rows)))
        mask = functional.pad(self.mask, (0, length - self.length))
        places = torch.cat([mask.flatten().nonzero()[:, 0], (~mask).flatten().nonzero()[:count, 0]])
        return Layout(self.rows, length, places % length, places, mask)

    def firsts(self) -> Tensor:
        """Which token begins each row, [rows]."""
        if self.mask is None:
            return torch.arange(self.rows, device=self.positions.device) * self.length
        lengths = self.mask.sum(1)
        return lengths.cumsum(0) - lengths

    def pad(self, packed: Tensor) -> Tensor:
        """[tokens, ...] to [rows, length, ...], with zeros as padding."""
        if self.places is not None:
            packed = packed.new_zeros(self.rows * self.length, *packed.shape[1:]).index_copy_(0, self.places, packed)
        return packed.unflatten(0, (self.rows, self.length))

    def pack(self, padded: Tensor) -> Tensor:
        """[rows, length, ...] to [tokens, ...]."""
        flat = padded.flatten(0, 1)
        return flat if self.places is None else flat.index_select(0, self.places)
