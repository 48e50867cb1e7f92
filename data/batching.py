"""Cutting records into batches by their lengths."""

from collections.abc import Sequence

import numpy as np


def cut(lengths: np.ndarray, size: int, unit: str) -> np.ndarray:
    """Where each batch starts, and then the end. A record longer than a batch of tokens gets one to itself."""
    if unit == "examples":
        return np.append(np.arange(0, len(lengths), size), len(lengths))
    lengths = np.maximum(lengths, 1)
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        ahead = lengths[start : start + max(size // int(lengths[start]), 1)]
        padded = np.maximum.accumulate(ahead) * np.arange(1, len(ahead) + 1)
        bounds.append(start + max(int(np.searchsorted(padded, size, side="right")), 1))
    return np.array(bounds)


def cut_into(lengths: np.ndarray, size: int, count: int) -> np.ndarray:
    """The bounds of exactly `count` token batches, stretching `size` only as far as that takes."""
    while len(bounds := cut(lengths, size, "tokens")) - 1 > count:
        size += max(size // 32, 1)
    while len(bounds) - 1 < count:
        largest = np.argmax(np.diff(bounds))
        bounds = np.insert(bounds, largest + 1, (bounds[largest] + bounds[largest + 1]) // 2)
    return bounds


def by_length(lengths: Sequence[int] | np.ndarray, size: int, unit: str = "tokens") -> list[np.ndarray]:
    """The indices of records in batches of like length, for evaluation and prediction."""
    order = np.argsort(lengths, kind="stable")
    return np.split(order, cut(np.asarray(lengths)[order], size, unit)[1:-1]) if len(order) else []
