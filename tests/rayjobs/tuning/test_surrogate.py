import math

import numpy as np
from threadpoolctl import threadpool_limits

from rayjobs.tuning import surrogate


def test_the_kernel_is_materns_with_listed_values_equally_far_apart():
    rng, counts = np.random.default_rng(0), np.array([0, 3, 0, 2])
    places = rng.random((7, 4))
    places[:, [1, 3]] = (np.floor(places[:, [1, 3]] * [3, 2]) + 0.5) / [3, 2]
    lengths = rng.lognormal(0, 1, (2, 4))
    found = surrogate._matern(places[:5], places, counts, lengths)
    for kernel, row, column in np.ndindex(2, 5, 7):
        gaps = np.where(counts > 0, (places[row] != places[column]) / 2, places[row] - places[column])
        r = math.hypot(*(gaps / lengths[kernel]))
        wanted = surrogate.VARIANCE * (1 + math.sqrt(5) * r + 5 * r**2 / 3) * math.exp(-math.sqrt(5) * r)
        assert math.isclose(found[kernel, row, column], wanted, rel_tol=1e-9)


def test_a_proposal_nears_a_bowls_bottom_whatever_the_threads():
    places, bottom = np.random.default_rng(0).random((60, 3)), np.array([0.2, 0.7, 0.5])
    curves, pending = ((places - bottom) ** 2).sum(1, keepdims=True), np.zeros(60, bool)
    proposals = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            proposals.append(surrogate.most_promising(places, curves, pending, [0] * 3, np.random.default_rng(1)))
    assert proposals[0].tolist() == proposals[1].tolist()
    assert np.abs(proposals[0] - bottom).max() < 0.15
