"""Cross-entropy over a large vocabulary, a few rows at a time, so that the full logits never exist."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rayjobs.models.layers.layout import rounded

CHUNK_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 27}
MOST_ODDS = 1e25


def _chunks(hidden: Tensor, words: int) -> Iterator[tuple[slice, Tensor]]:
    """Even chunks of rows, each with room for its logits in one buffer that they share."""
    tokens = len(hidden)
    chunks = max(math.ceil(tokens / max(CHUNK_ELEMENTS.get(hidden.device.type, 1 << 24) // words, 64)), 1)
    height = max(math.ceil(tokens / chunks), 1)
    buffer = hidden.new_empty(height, words)
    for start in range(0, tokens, height):
        yield slice(start, start + height), buffer[: min(height, tokens - start)]


def _aligned(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With spare words up to a multiple of 64: a GPU's fast 16-bit products need each row of logits aligned."""
    spare = -len(weight) % 64
    if weight.itemsize > 2 or not spare:
        return weight, bias
    return functional.pad(weight, (0, 0, 0, spare)), None if bias is None else functional.pad(bias, (0, spare))


def _log_probabilities(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, words: int
) -> Iterator[tuple[slice, Tensor]]:
    """Chunks of rows with their float32 log-probabilities, each overwriting the last. Only the first `words` occur."""
    for rows, logits in _chunks(hidden, len(weight)):
        if bias is None:
            torch.mm(hidden[rows], weight.T, out=logits)
        else:
            torch.addmm(bias, hidden[rows], weight.T, out=logits)
        logits[:, words:].fill_(-math.inf)
        if logits.dtype in (torch.float32, torch.float64):
            yield rows, torch.log_softmax(logits, 1, out=logits)
        else:
            yield rows, torch.log_softmax(logits, 1, dtype=torch.float32)


def _cast(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Operations with `out=` ignore autocast, so its type is applied here."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    return hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


class _Aim(NamedTuple):
    """The distribution that each token is held to: `spread` on every word but `pad`, and `peak` more on its target."""

    targets: Tensor
    peak: float
    spread: float
    pad: int


Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def _suits_one_pass(hidden: Tensor) -> bool:
    """With few tokens, copying the weights would cost more than it saves."""
    exact = hidden.dtype in (torch.float32, torch.float64)
    return hidden.device.type == "cpu" and exact and len(hidden) > hidden.shape[1]


def _widened(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> tuple[Tensor, Tensor]:
    """`hidden` and `weight` with two more columns, so that their product adds the bias and subtracts the true word's
    logit. The last column of the second is all ones, so that a product with it also takes a sum."""
    (tokens, width), words = hidden.shape, len(weight)
    spare = -(width + 2) % 16  # the products are a seventh slower on a ragged last vector
    bias = weight.new_zeros(words) if bias is None else bias
    table = torch.cat([weight, bias[:, None], weight.new_ones(words, 1 + spare)], 1)
    inputs = torch.cat([hidden, hidden.new_ones(tokens, 1), hidden.new_zeros(tokens, 1 + spare)], 1)
    inputs[:, -1] = -(inputs * table.index_select(0, targets)).sum(1)
    return inputs, table


def _odds(inputs: Tensor, table: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Chunks of rows with each word's odds against the true word. `exp` takes four times as long where MKL is slow."""
    inputs = inputs * math.log2(math.e)
    for rows, logits in _chunks(inputs, len(table)):
        yield rows, torch.mm(inputs[rows], table.T, out=logits).exp2_()


def _in_one_pass(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, aim: _Aim, scale: Tensor | None
) -> tuple[Tensor, Gradients] | None:
    """Each token's cross-entropy, and the gradients. None if a loss is so large that this form overflows.

    On a CPU, each pass over the logits costs a tenth of a matrix product. Here the exponential is the only one.
    """
    tokens, width = hidden.shape
    inputs, table = _widened(hidden, weight, bias, aim.targets)
    scale = hidden.new_ones(tokens, 1) if scale is None else scale[:, None].to(hidden.dtype)
    filled = functional.pad(inputs, (0, 0, 0, rounded(tokens) - tokens))  # rows of zeros add nothing to `d_table`
    scaled, sums, d_table = torch.zeros_like(filled), torch.empty_like(filled), torch.empty_like(table)
    torch.mul(inputs, scale, out=scaled[:tokens])
    for rows, odds in _odds(filled, table):
        torch.mm(odds, table, out=sums[rows])
        d_table.addmm_(odds.T, scaled[rows] / sums[rows, -1:], beta=1 if rows.start else 0)
    scaled, sums = scaled[:tokens], sums[:tokens]
    if not sums[:, -1].max() < MOST_ODDS:
        return None
    losses, aimed = sums[:, -1].log(), table.index_select(0, aim.targets)
    d_table.index_add_(0, aim.targets, scaled * -aim.peak)
    if aim.spread:  # its terms are linear in the logits, so they need only the sum of the words' rows
        aimed = aimed * aim.peak + (table.sum(0) - table[aim.pad]) * aim.spread
        losses -= (inputs * aimed).sum(1)
        shared = scaled.sum(0) * aim.spread
        d_table.sub_(shared)[aim.pad] += shared
    d_hidden = (sums[:, :width] / sums[:, -1:] - aimed[:, :width]) * scale
    return losses, (d_hidden, d_table[:, :width], d_table[:, width])


def _by_softmax(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, aim: _Aim, scale: Tensor | None, wanted: list[bool]
) -> tuple[Tensor, Gradients]:
    """The same for any logits, type and device, and with only the `wanted` gradients."""
    words, (weight, bias) = len(weight), _aligned(weight, bias)
    losses = hidden.new_empty(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
    d_hidden = torch.empty_like(hidden) if wanted[0] else None
    d_weight = torch.zeros_like(weight, dtype=losses.dtype) if wanted[1] else None
    d_bias = losses.new_zeros(len(weight)) if wanted[2] else None
    for rows, log_p in _log_probabilities(hidden, weight, bias, words):
        true = aim.targets[rows, None]
        losses[rows] = log_p.gather(1, true)[:, 0] * -aim.peak
        if aim.spread:
            losses[rows] -= aim.spread * (log_p[:, :words].sum(1) - log_p[:, aim.pad])
        if not any(wanted):
            continue
        error = log_p.exp_()  # becomes probabilities minus the target distribution, [rows, words]
        if aim.spread:
            error[:, :words].sub_(aim.spread)[:, aim.pad] += aim.spread
        error.scatter_add_(1, true, error.new_full(true.shape, -aim.peak))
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
    return losses, (
        d_hidden,
        None if d_weight is None else d_weight[:words],
        None if d_bias is None else d_bias[:words],
    )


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
        hidden, weight, bias = _cast(hidden, weight, bias)
        spread = smoothing / (len(weight) - 2) if smoothing else 0.0
        aim = _Aim(targets, 1 - smoothing - spread, spread, pad)
        wanted = [differentiate and needed for needed in ctx.needs_input_grad[:3]]
        quick = _in_one_pass(hidden, weight, bias, aim, scale) if all(wanted[:2]) and _suits_one_pass(hidden) else None
        losses, gradients = quick or _by_softmax(hidden, weight, bias, aim, scale, wanted)
        ctx.gradients = [each if needed else None for each, needed in zip(gradients, wanted, strict=True)]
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
    hidden, weight, bias = _cast(hidden, weight, bias)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    likeliest = torch.zeros_like(targets, dtype=torch.bool)

    def note_hits(rows: slice, scores: Tensor) -> None:
        if hits:
            likeliest[rows] = scores.gather(1, targets[rows, None])[:, 0] >= scores.amax(1)

    if _suits_one_pass(hidden):
        for rows, odds in _odds(*_widened(hidden, weight, bias, targets)):
            losses[rows] = odds.sum(1).log_()
            note_hits(rows, odds)
        if losses.isfinite().all():
            return losses, likeliest
    for rows, log_p in _log_probabilities(hidden, *_aligned(weight, bias), len(weight)):
        losses[rows] = -log_p.gather(1, targets[rows, None])[:, 0]
        note_hits(rows, log_p)
    return losses, likeliest
