"""Attention by whole matrices of scores. Over short rows on a CPU, that is quicker than torch's fused kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from rayjobs.models.layers.dropout import kept_mask

SAFE_SUMS = 1e-18, 1e18
"""Weights that add up to within this range have lost nothing to overflow or underflow, and nor will their products."""


def _by_head(x: Tensor, scale: Tensor | float) -> Tensor:
    """[rows, length, heads, size] to [rows * heads, length, size], scaled on the way."""
    x = x.transpose(1, 2)
    return torch.mul(x, scale, out=x.new_empty(x.shape)).flatten(0, 1)


def _by_token(x: Tensor, rows: int) -> Tensor:
    return x.unflatten(0, (rows, -1)).transpose(1, 2)


def _over_queries(square: Tensor, x: Tensor) -> Tensor:
    """`square.mT @ x`. A narrow result wastes much of a ragged last vector, so that is worked out transposed."""
    return (x.mT @ square).mT if x.shape[2] % 16 else square.mT @ x


def _weights(queries: Tensor, keys: Tensor, bias: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
    """The softmax's numerators and denominators. Finding each row's top score costs more than all the rest, so it is
    subtracted only if the sums show a need. `exp2` takes a quarter of the time of `exp` where MKL is slow."""

    def scores() -> Tensor:
        found = queries @ keys.mT
        if bias is not None:
            found.unflatten(0, (rows, -1)).add_(bias)
        return found

    weights = scores().exp2_()
    sums = weights.sum(2, keepdim=True)
    least, most = sums.aminmax()
    if SAFE_SUMS[0] < least and most < SAFE_SUMS[1]:
        return weights, sums
    weights = scores()
    weights.sub_(weights.amax(2, keepdim=True).nan_to_num_(neginf=0)).exp2_()
    return weights, weights.sum(2, keepdim=True).clamp_(min=1)  # a query with no keys gets zeros, as in torch


class ShortAttention(torch.autograd.Function):
    """`apply(queries, keys, values, allowed, dropout)`, on and to [rows, length, heads, size]."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, rate: float) -> Tensor:
        rows, mixed = len(queries), queries.new_empty(queries.shape)
        bias = None if allowed is None else queries.new_zeros(allowed.shape).masked_fill_(~allowed, -math.inf)
        # Constants ride on the copies. Queries and keys share the scores' scale, and values carry their gradients'.
        half = math.sqrt(math.log2(math.e) / math.sqrt(queries.shape[3]))
        back = half * math.log(2)
        queries, keys, values = _by_head(queries, half), _by_head(keys, half), _by_head(values, back)
        weights, sums = _weights(queries, keys, bias, rows)
        kept, gain = weights, 1.0
        if rate:
            kept, gain = kept_mask(weights, rate)
            kept.mul_(weights)
        shares = (gain / sums).unflatten(0, (rows, -1))
        torch.mul(_by_token(kept @ values, rows), shares.transpose(1, 2) / back, out=mixed)
        ctx.save_for_backward(queries, keys, values, weights, kept, shares, mixed)
        ctx.mean_scale = back / gain
        return mixed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, weights, kept, shares, mixed = ctx.saved_tensors
        mean = ((d_mixed * mixed).sum(3, keepdim=True).transpose(1, 2) * shares).flatten(0, 1)
        d_mixed = _by_head(d_mixed, shares)
        d_scores = (d_mixed @ values.mT).mul_(kept).addcmul_(weights, mean, value=-ctx.mean_scale)
        gradients = d_scores @ keys, _over_queries(d_scores, queries), _over_queries(kept, d_mixed)
        return *(_by_token(each, len(mixed)) for each in gradients), None, None
