"""Cross-entropy over a large vocabulary, a few rows at a time, so that the full logits never exist."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 27}


def _chunks(hidden: Tensor, words: int) -> Iterator[tuple[slice, Tensor]]:
    """Even chunks of rows, each with room for its logits in one buffer that they share."""
    tokens = len(hidden)
    chunks = max(math.ceil(tokens / max(CHUNK_ELEMENTS.get(hidden.device.type, 1 << 24) // words, 64)), 1)
    height = max(math.ceil(tokens / chunks), 1)
    buffer = hidden.new_empty(height, words)
    for start in range(0, tokens, height):
        yield slice(start, start + height), buffer[: min(height, tokens - start)]


def _log_probabilities(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Chunks of rows with their float32 log-probabilities, each overwriting the last."""
    for rows, logits in _chunks(hidden, len(weight)):
        if bias is None:
            torch.mm(hidden[rows], weight.T, out=logits)
        else:
            torch.addmm(bias, hidden[rows], weight.T, out=logits)
        if logits.dtype in (torch.float32, torch.float64):
            yield rows, torch.log_softmax(logits, 1, out=logits)
        else:
            yield rows, torch.log_softmax(logits, 1, dtype=torch.float32)


def _cast(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Operations with `out=` ignore autocast, so its type is applied here."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    return hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


def _in_one_pass(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: Tensor | None
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]] | None:
    """Each token's loss, and the gradients. None if a loss is so large that this form overflows.

    On a CPU, each pass over the logits costs a tenth of a matrix product. Here `exp` is the only one: two more
    columns let the products add the bias, subtract the true word's logit, and take both sums.
    """
    (tokens, width), words = hidden.shape, len(weight)
    spare = -(width + 2) % 16  # the products are a seventh slower on a ragged last vector
    bias = weight.new_zeros(words) if bias is None else bias
    table = torch.cat([weight, bias[:, None], weight.new_ones(words, 1 + spare)], 1)
    true = table[targets]
    inputs = torch.cat([hidden, hidden.new_ones(tokens, 1), hidden.new_zeros(tokens, 1 + spare)], 1)
    inputs[:, -1] = -(inputs * true).sum(1)
    scale = hidden.new_ones(tokens, 1) if scale is None else scale[:, None].to(hidden.dtype)
    sums, d_table = torch.empty_like(inputs), torch.empty_like(table)
    for rows, logits in _chunks(hidden, words):
        odds = torch.mm(inputs[rows], table.T, out=logits).exp_()  # against the true word, so a row sums to 1 or more
        torch.mm(odds, table, out=sums[rows])
        d_table.addmm_(odds.T, inputs[rows] * (scale[rows] / sums[rows, -1:]), beta=1 if rows.start else 0)
    if not sums[:, -1].max() < 1e25:
        return None
    d_table.index_add_(0, targets, inputs * -scale)
    d_hidden = (sums[:, :width] / sums[:, -1:] - true[:, :width]) * scale
    return sums[:, -1].log(), (d_hidden, d_table[:, :width], d_table[:, width])


class _OutputLoss(torch.autograd.Function):
    """Takes the gradients during the forward pass, while each chunk is at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: Tensor | None,
        smoothing: float,
        pad: int,
        differentiate: bool,
    ) -> Tensor:
        ctx.dtypes = hidden.dtype, weight.dtype
        exact = torch.promote_types(weight.dtype, torch.float32)
        hidden, weight, bias = _cast(hidden, weight, bias)
        spread = smoothing / (len(weight) - 2) if smoothing else 0.0
        losses = hidden.new_empty(len(hidden), dtype=exact)
        wanted = [differentiate and needed for needed in ctx.needs_input_grad[:3]]
        plain_cpu = hidden.device.type == "cpu" and hidden.dtype == exact and not smoothing
        if (
            plain_cpu
            and all(wanted[:2])
            and len(hidden) > hidden.shape[1]
            and (found := _in_one_pass(hidden, weight, bias, targets, scale))
        ):
            losses, gradients = found
            ctx.gradients = [each if needed else None for each, needed in zip(gradients, wanted, strict=True)]
            return (losses if scale is None else losses * scale).sum()
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_weight = torch.zeros_like(weight, dtype=exact) if wanted[1] else None
        d_bias = losses.new_zeros(len(weight)) if wanted[2] else None
        for rows, log_p in _log_probabilities(hidden, weight, bias):
            true = targets[rows, None]
            losses[rows] = log_p.gather(1, true)[:, 0] * -(1 - smoothing - spread)
            if smoothing:
                losses[rows] -= spread * (log_p.sum(1) - log_p[:, pad])
            if not any(wanted):
                continue
            error = log_p.exp_()  # becomes probabilities minus the target distribution, [rows, words]
            if smoothing:
                error.sub_(spread)[:, pad] += spread
            error.scatter_add_(1, true, error.new_full(true.shape, -(1 - smoothing - spread)))
            if scale is not None:
                error.mul_(scale[rows, None])
            if d_bias is not None:
                d_bias += error.sum(0)
            error = error.to(hidden.dtype)
            if d_hidden is not None:
                torch.mm(error, weight, out=d_hidden[rows])
            if d_weight is not None and d_weight.dtype == error.dtype:
                d_weight.addmm_(error.T, hidden[rows])
            elif d_weight is not None:
                d_weight += error.T @ hidden[rows]
        ctx.gradients = d_hidden, d_weight, d_bias
        if smoothing:
            losses += (1 - smoothing) * math.log(1 - smoothing) + smoothing * math.log(spread)
        return (losses if scale is None else losses * scale).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        dtypes = ctx.dtypes[0], ctx.dtypes[1], ctx.dtypes[1]
        # Into new tensors that autograd can keep as they are. The old ones are let go, so a second pass fails.
        gradients = ctx.gradients
        del ctx.gradients
        scaled = [
            None if each is None else (each * upstream).to(dtype) for each, dtype in zip(gradients, dtypes, strict=True)
        ]
        return *scaled, None, None, None, None, None


def output_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    scale: Tensor | None = None,
    smoothing: float = 0.0,
    pad: int = 0,
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T + bias`.

    `hidden` is [tokens, width] and `targets` [tokens], with padding already left out; `weight` is [words, width].
    `scale` weights each token's loss and takes no gradient. With `smoothing`, the loss is the KL divergence from a
    target that spreads that much over all words but the true one and `pad`.
    """
    return _OutputLoss.apply(hidden, weight, bias, targets, scale, smoothing, pad, torch.is_grad_enabled())


@torch.no_grad()
def token_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *, hits: bool = True
) -> tuple[Tensor, Tensor]:
    """Each token's negative log-likelihood and, with `hits`, whether it was the likeliest word. Both are [tokens]."""
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    likeliest = torch.zeros_like(targets, dtype=torch.bool)
    for rows, log_p in _log_probabilities(*_cast(hidden, weight, bias)):
        true = log_p.gather(1, targets[rows, None])[:, 0]
        losses[rows] = -true
        if hits:
            likeliest[rows] = true >= log_p.amax(1)
    return losses, likeliest
