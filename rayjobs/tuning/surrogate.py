"""A Gaussian process over a search space, fitted to finished and paused trials alike.

Optuna's own takes only finished trials, and tenths of a second for each proposal.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from threadpoolctl import ThreadpoolController

KERNELS, KEPT_KERNELS = 24, 3
SCATTERED, NEARBY = 600, 150
VARIANCE, LENGTH, NOISE, CURIOSITY = 1.5, 0.7, 0.03, 1.0


def forecasts(curves: np.ndarray) -> np.ndarray:
    """Each trial's likely final cost, from [trials, levels] with NaN where it has none. From level to level a paused
    trial gains as much as those of like standing that went on. One with no cost at all is infinitely bad."""
    known = ~np.isnan(curves)
    costs = np.full(len(curves), np.inf)
    for level in range(curves.shape[1]):
        if level and (both := known[:, level - 1] & known[:, level]).any():
            before, after = np.sort(curves[both, level - 1 : level + 1], axis=0).T
            costs += np.interp(costs, before, after - before)
        costs = np.where(known[:, level], curves[:, level], costs)
    return costs


def _scores(costs: np.ndarray) -> np.ndarray:
    """Ranks on a normal scale, so that no metric's units and no outlier matter."""
    ordered = np.sort(costs)
    ranks = (np.searchsorted(ordered, costs) + np.searchsorted(ordered, costs, side="right")) / 2
    return np.array([NormalDist().inv_cdf(rank / len(costs)) for rank in ranks])


def _matern(some: np.ndarray, others: np.ndarray, counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[kernels, some, others]. Listed values have no order, so all are equally far apart."""
    listed, weights = counts > 0, 5 * lengths**-2.0
    ours, theirs = (each[:, ~listed] * np.sqrt(weights[:, None, ~listed]) for each in (some, others))
    squares = -2 * ours @ theirs.mT
    squares += (ours**2).sum(2)[:, :, None]
    squares += (theirs**2).sum(2)[:, None]
    for key in np.flatnonzero(listed):
        squares += weights[:, key, None, None] / 4 * (np.abs(some[:, key, None] - others[:, key]) > 1e-9)
    distances = np.sqrt(squares.clip(0, out=squares))
    return VARIANCE * (1 + distances + squares / 3) * np.exp(-distances)


# More threads would take cores from the trials, and make a proposal depend on the machine.
@ThreadpoolController().wrap(limits=1, user_api="blas")
def most_promising(
    places: np.ndarray, curves: np.ndarray, pending: np.ndarray, choices: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """The place in the unit cube with the lowest confidence bound.

    `places` is [trials, keys], `pending` marks the trials with no result yet, and `choices` is each key's number of
    listed values, or 0.
    """
    counts, keys = np.array(choices), len(choices)
    scores = np.zeros(len(places))  # a pending trial counts as middling, which keeps the next away from it
    scores[~pending] = _scores(forecasts(curves[~pending]))
    doubt = 1 + 2 * np.isnan(curves).sum(1)
    lengths = rng.lognormal(np.log(LENGTH), 0.7, (KERNELS, keys))
    noise = rng.lognormal(np.log(NOISE), 0.7, (KERNELS, 1, 1)) * np.diag(doubt)
    covariances = _matern(places, places, counts, lengths) + noise
    inverses = np.linalg.inv(covariances)
    fits = -(inverses @ scores @ scores + np.linalg.slogdet(covariances)[1]) / 2
    kept = np.argsort(-fits)[:KEPT_KERNELS]

    best = places[np.where(pending, np.inf, scores).argmin()]
    nearby = [best + rng.normal(0, spread, (NEARBY, keys)) for spread in (0.05, 0.15)]
    tried = np.concatenate([rng.random((SCATTERED, keys)), *nearby]).clip(0, 1 - 1e-9)
    tried = np.where(counts > 0, (np.floor(tried * counts) + 0.5) / counts.clip(1), tried)
    links = _matern(tried, places, counts, lengths[kept])
    weights = links @ inverses[kept]
    spreads = np.sqrt((VARIANCE - (weights * links).sum(2)).clip(0))
    return tried[(np.exp(fits[kept] - fits.max()) @ (weights @ scores - CURIOSITY * spreads)).argmin()]
