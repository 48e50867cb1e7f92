"""The sampled softmax, with negatives drawn log-uniformly by frequency rank."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def probability(ranks: np.ndarray, words: int) -> np.ndarray:
    return np.log1p(1 / (ranks + 1)) / np.log(words + 1)


def draw(rng: np.random.Generator, words: int, wanted: int) -> tuple[np.ndarray, int]:
    """Draw with replacement until `wanted` ranks differ. Returns them, and the number of draws."""
    drawn = np.empty(0, np.int64)
    while True:
        more = np.floor((words + 1.0) ** rng.random(max(len(drawn), 4 * wanted))).astype(np.int64) - 1
        drawn = np.append(drawn, np.minimum(more, words - 1))
        first_seen = np.sort(np.unique(drawn, return_index=True)[1])
        if len(first_seen) >= wanted:
            return drawn[first_seen[:wanted]], int(first_seen[wanted - 1]) + 1


class Sampler:
    def __init__(self, uses: list[int], wanted: int) -> None:
        self.wanted = wanted
        self.by_rank = np.argsort(-np.array(uses), kind="stable")
        self.rank_of = np.argsort(self.by_rank)

    def candidates(self, rng: np.random.Generator, targets: Tensor) -> dict[str, Tensor]:
        """The targets followed by one set of negatives, and the log of each one's chance of being in that set."""
        ranks, draws = draw(rng, len(self.by_rank), self.wanted)
        ranks = np.append(self.rank_of[targets.numpy()], ranks)
        log_chance = np.log(-np.expm1(draws * np.log1p(-probability(ranks, len(self.by_rank)))))
        return {"candidates": torch.from_numpy(self.by_rank[ranks]), "log_chance": torch.from_numpy(log_chance).float()}


def sampled_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, candidates: Tensor, log_chance: Tensor) -> Tensor:
    """The summed cross-entropy of each target against the negatives."""
    sizes = [len(hidden), len(candidates) - len(hidden)]
    true, negatives = functional.embedding(candidates, weight).split(sizes)
    true_shift, shift = ((0 if bias is None else bias.index_select(0, candidates)) - log_chance).split(sizes)
    targets, drawn = candidates.split(sizes)
    true_logits = (hidden * true).sum(1) + true_shift
    logits = functional.linear(hidden, negatives, shift).float().masked_fill_(targets[:, None] == drawn, -1e37)
    return functional.softplus(logits.logsumexp(1) - true_logits).sum()
