"""Choosing spans of steps to mask, for a whole batch at once."""

import numpy as np


def span_probabilities(stop: float, longest: int) -> np.ndarray:
    """The chance of each length from 1 to `longest`: geometric, ending after each step with chance `stop`."""
    weights = (1 - stop) ** np.arange(longest)
    return weights / weights.sum()


def choose_spans(
    rng: np.random.Generator, rows: int, length: int, ratio: float, *, stop: float = 0.2, longest: int = 10
) -> np.ndarray:
    """The chosen steps of each row in rising order, [rows, max(1, round(ratio * length))].

    Spans start at a step not yet chosen and may overlap. Each is cut at the row's end and at the count still needed.
    """
    count = max(1, round(ratio * length))
    bounds = span_probabilities(stop, longest).cumsum()[:-1]
    steps = np.arange(length)
    free = np.ones((rows, length), bool)
    needed = np.full((rows, 1), count)
    # A round adds one span to every row that needs one, so there are about count / mean span rounds, whatever the rows.
    while needed.any():
        span_draw, start_draw = rng.random((2, rows, 1))
        spans = np.minimum(np.searchsorted(bounds, span_draw, side="right") + 1, needed)
        rank = free.cumsum(1)
        starts = (rank > start_draw * rank[:, -1:]).argmax(1)[:, None]
        free &= (steps < starts) | (steps >= starts + spans)
        needed = free.sum(1, keepdims=True) - (length - count)
    return np.nonzero(~free)[1].reshape(rows, count)
