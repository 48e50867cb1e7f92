"""Beam search and sampling, for any model that can take one step.

A model is `step(tokens, state) -> (logits, state)`, with tokens [rows] and logits [rows, words], which are overwritten.
The state starts with one row per input. It is a tensor with rows first, an object with `take_rows` such as a decoder's
`Cache`, or a tuple, list or dict of those. (An `nn.LSTM` puts rows second, so transpose its state.) Finished rows are
dropped from it, and the rows of one input stay together. Outputs are lists of ids without the end marker.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]
NEVER = float("-inf")


class Hypothesis(NamedTuple):
    tokens: list[int]
    score: float
    """The log-probability, over length ** length_penalty. Both count the end marker."""


def take_rows(state: Any, rows: Tensor) -> Any:
    def take(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.index_select(0, rows)
        return part.take_rows(rows) if hasattr(part, "take_rows") else part

    return tree_map(take, state)


def _forbid(scores: Tensor, banned: Sequence[int], eos: int, may_end: bool) -> None:
    for word in banned if may_end else [*banned, eos]:
        scores[:, word] = NEVER


def _unpadded(outputs: Tensor, eos: int) -> list[list[int]]:
    return [row[: row.index(eos)] if eos in row else row for row in outputs.tolist()]


@torch.no_grad()
def beam_search(
    step: Step,
    state: Any,
    first: Tensor,
    *,
    eos: int,
    max_length: int | Tensor,
    beam: int = 5,
    length_penalty: float = 1.0,
    min_length: int = 0,
    banned: Sequence[int] = (),
) -> list[Hypothesis]:
    """The best output for each input. `first` is each one's start token, and `max_length` may be one per input.

    A hypothesis finishes when its end marker is among the `beam` best continuations, or is cut at `max_length` tokens.
    An input is done when nothing can overtake its best, or when `beam` have finished and none that goes on leads it.
    """
    device, inputs = first.device, len(first)
    limits = torch.as_tensor(max_length, device=device).expand(inputs)
    outputs = first.new_full((inputs, int(limits.max())), eos)
    best = torch.full((inputs,), NEVER, device=device)
    live = torch.arange(inputs, device=device)  # the inputs still searched; the next four follow it
    finished = torch.zeros_like(live)
    scores = torch.zeros(inputs, 1, device=device)  # [live, hypotheses]
    history = first.new_empty(inputs, 1, 0)  # [live, hypotheses, length]
    tokens = first
    for length in range(1, outputs.shape[1] + 1):
        logits, state = step(tokens, state)
        log_p = logits.log_softmax(1, dtype=torch.float32)
        _forbid(log_p, banned, eos, length > min_length)
        # At most one continuation of a hypothesis ends it, so its beam + 1 best are all that can matter.
        log_p, words = log_p.topk(min(beam + 1, log_p.shape[1]))
        width, choices = scores.shape[1], words.shape[1]
        totals, order = (scores.view(-1, 1) + log_p).view(len(live), -1).topk(min(2 * beam, width * choices))
        words, parents = words.view(len(live), -1).gather(1, order), order // choices
        each = torch.arange(len(live), device=device)
        history = torch.cat([history[each[:, None], parents], words[:, :, None]], 2)

        cut = limits[live] <= length
        ends = ((words == eos) | cut[:, None])[:, :beam] & (totals[:, :beam] > NEVER)
        score, which = (totals[:, :beam] / length**length_penalty).masked_fill(~ends, NEVER).max(1)
        better = score > best[live]
        best[live[better]] = score[better]
        outputs[live[better], :length] = history[each, which][better]
        finished += ends.sum(1)

        scores, order = totals.masked_fill(words == eos, NEVER).topk(min(beam, totals.shape[1]))
        hopeless = best[live] >= scores[:, 0] / limits[live] ** length_penalty
        settled = (finished >= beam) & (best[live] >= scores[:, 0] / length**length_penalty)
        going = each[~(cut | hopeless | settled)]
        if not len(going):
            break
        chosen = going[:, None], order[going]
        live, finished, scores, history = live[going], finished[going], scores[going], history[chosen]
        tokens = words[chosen].flatten()
        if beam > 1 or len(going) < len(each):
            state = take_rows(state, (going[:, None] * width + parents[chosen]).flatten())
    return [Hypothesis(*pair) for pair in zip(_unpadded(outputs, eos), best.tolist(), strict=True)]


def _draw(logits: Tensor, temperatures: Tensor, uniform: Tensor) -> Tensor:
    """Inverts each row's distribution function: one random number a row, where `multinomial` takes one a word."""
    top, likeliest = logits.max(1, keepdim=True)
    cumulative = logits.sub_(top).div_(temperatures.clamp(min=1e-6)[:, None]).exp_().cumsum_(1)
    # 1 - uniform is above 0, so a word of probability 0 is never the first to reach it.
    drawn = torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:])
    return torch.where(temperatures[:, None] > 0, drawn.clamp_(max=logits.shape[1] - 1), likeliest)[:, 0]


@torch.no_grad()
def sample(
    step: Step,
    state: Any,
    first: Tensor,
    *,
    eos: int,
    max_length: int,
    temperature: float | Sequence[float] = 1.0,
    samples: int = 1,
    min_length: int = 0,
    banned: Sequence[int] = (),
    uniform: Tensor | None = None,
) -> list[list[int]]:
    """`samples` outputs for each input, an input's together. One of `max_length` tokens was cut before its end.

    Temperature 0 is greedy. A list gives each of an input's samples its own. A row's draws are its column of
    `uniform`, [max_length, rows] in [0, 1), which by default comes from torch's global generator.
    """
    device, rows = first.device, len(first) * samples
    temperatures = torch.tensor(temperature, dtype=torch.float32, device=device).expand(len(first), samples).flatten()
    uniform = torch.rand(max_length, rows, device=device) if uniform is None else uniform.to(device, torch.float32)
    outputs = first.new_full((rows, max_length), eos)
    live = torch.arange(rows, device=device)
    tokens = first.repeat_interleave(samples)
    if samples > 1:
        state = take_rows(state, live // samples)
    for position in range(max_length):
        logits, state = step(tokens, state)
        logits = logits.float()
        _forbid(logits, banned, eos, position >= min_length)
        outputs[live, position] = tokens = _draw(logits, temperatures[live], uniform[position, live])
        going = (tokens != eos).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(live):
            live, tokens, state = live[going], tokens[going], take_rows(state, going)
    return _unpadded(outputs, eos)
