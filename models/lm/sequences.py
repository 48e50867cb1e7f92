"""Cutting token streams into records and batches, with array operations.

A record is its targets, with the token before them and the token after them as context.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayjobs.data.records import pad
from rayjobs.data.vocabulary import EOS, PAD
from rayjobs.models.layers.layout import Layout


def pieces(starts: np.ndarray, lengths: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Spans cut into the fewest pieces of at most `most`, as even as can be so that little padding is needed."""
    counts = -(-lengths // most)
    span = np.repeat(np.arange(len(starts)), counts)
    index = spread(np.zeros_like(counts), counts)
    first, after = (lengths[span] * at // counts[span] for at in (index, index + 1))
    return starts[span] + first, after - first


def spread(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every index of every span, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def with_context(stream: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of records whose targets are the given spans, and each record's length."""
    return np.append(stream, np.array(EOS, stream.dtype))[spread(starts - 1, lengths + 2)], lengths + 2


def make_batch(stream: np.ndarray, starts: np.ndarray, lengths: np.ndarray, *, two_way: bool) -> dict[str, Tensor]:
    """Inputs as [time, records]; and for each target, its id and its place in the flattened states."""
    at = spread(starts, lengths)
    record, time = np.repeat(np.arange(len(starts)), lengths), spread(np.zeros_like(starts), lengths)
    batch = {
        "inputs": pad(stream[at - 1], lengths, PAD).T,
        "targets": stream[at],
        "places": time * len(starts) + record,
    }
    if two_way:
        from_end = lengths[record] - 1 - time
        batch["reversed"] = pad(stream[starts[record] + from_end + 1], lengths, PAD).T
        batch["reversed_places"] = from_end * len(starts) + record
    return {name: torch.from_numpy(np.ascontiguousarray(values, np.int64)) for name, values in batch.items()}


def packed_batch(stream: np.ndarray, starts: np.ndarray, lengths: np.ndarray, *, rectangle: bool) -> dict[str, Any]:
    """A Transformer's inputs and targets, end to end, with their layout.

    With `rectangle`, short records are filled out and `places` picks the real states. The odd short window then leaves
    the blocks' shapes as they are, and no causal query reaches the filling.
    """
    at = spread(starts, lengths)
    inputs, targets = (torch.from_numpy(stream[each]).long() for each in (at - 1, at))
    rows, longest = len(lengths), int(lengths.max())
    if len(at) == rows * longest:
        return {"inputs": inputs, "targets": targets, "layout": Layout.full(rows, longest)}
    layout = Layout.of(lengths)
    if not rectangle:
        return {"inputs": inputs, "targets": targets, "layout": layout}
    filled = layout.pad(inputs).flatten()
    return {"inputs": filled, "targets": targets, "layout": Layout.full(rows, longest), "places": layout.places}
