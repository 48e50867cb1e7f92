import random

import numpy as np
import pytest

from rayjobs.models.layers.span_masking import choose_spans, span_probabilities


def one_by_one(rng, length, count):
    chosen = set()
    while len(chosen) < count:
        [span] = rng.choices(range(1, 11), [0.2 * 0.8**k for k in range(10)])
        span = min(span, count - len(chosen))
        while (start := rng.randrange(length)) in chosen:
            pass
        chosen.update(range(start, min(start + span, length)))
    return sorted(chosen)


def test_span_lengths_have_the_known_distribution():
    chances = span_probabilities(0.2, 10)
    assert chances[0] == pytest.approx(0.224, abs=5e-4)
    assert chances @ np.arange(1, 11) == pytest.approx(3.80, abs=5e-3)


@pytest.mark.parametrize(("length", "ratio", "count"), [(120, 0.15, 18), (120, 1, 120), (5, 0.01, 1), (1, 0.5, 1)])
def test_every_row_has_exactly_the_count(length, ratio, count):
    steps = choose_spans(np.random.default_rng(0), 50, length, ratio)
    assert steps.shape == (50, count)
    assert (np.diff(steps) > 0).all()
    assert 0 <= steps.min() <= steps.max() < length


def test_it_is_distributed_like_drawing_spans_one_by_one():
    rng = random.Random(0)
    expected = np.array([one_by_one(rng, 30, 12) for _ in range(6000)])
    found = choose_spans(np.random.default_rng(0), 6000, 30, 0.4)
    for statistic in (lambda steps: steps.ravel(), lambda steps: (np.diff(steps) > 1).sum(1)):  # places, and gaps
        ours, theirs = (np.bincount(statistic(steps), minlength=30) / 6000 for steps in (found, expected))
        np.testing.assert_allclose(ours, theirs, atol=0.03)
