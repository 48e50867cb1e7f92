"""Beam search and sampling beside plain batched loops that read each whole prefix again, on the same Transformer.

The end marker is forbidden on both sides, so all outputs have the full length and ours gains nothing by dropping rows.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Row, race
from benchmarks.plain_gpt import PlainGPT
from rayjobs.engine.device import keep_freed_memory, local_device
from rayjobs.engine.products import fast_products
from rayjobs.models.layers.decoding import beam_search, sample
from rayjobs.models.lm.settings import Settings
from rayjobs.models.lm.transformer import Transformer

WORDS, END, BEAM = 8192, 0, 4
WIDTH, LAYERS, HEADS = 256, 4, 4
ROWS = {16: 32, 64: 8}
"""The rows decoded together, by the outputs' length. In beam search they are hypotheses."""

Outputs = list[list[int]]


def random_model(device: torch.device) -> Transformer:
    """Its weights are large enough that each word depends on the prefix, and a few words hold most probability."""
    torch.manual_seed(0)
    settings = Settings(architecture="transformer", width=WIDTH, layers=LAYERS, heads=HEADS, window=max(ROWS))
    model = Transformer(settings, WORDS).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.normal_(0, WIDTH**-0.5)
    model.decoder.get_parameter("norm.weight").fill_(5)
    return model.to(device).eval()


def our_beams(model: Transformer, first: Tensor, length: int) -> Outputs:
    with fast_products(first.device):
        cache = model.decoder.start()
        found = beam_search(model.step, cache, first, eos=END, beam=BEAM, min_length=length, max_length=length)
    return [each.tokens for each in found]


def our_samples(model: Transformer, first: Tensor, uniform: Tensor) -> Outputs:
    with fast_products(first.device):
        cache, length = model.decoder.start(), len(uniform)
        return sample(model.step, cache, first, eos=END, min_length=length, max_length=length, uniform=uniform)


def plain_beams(model: PlainGPT, first: Tensor, length: int) -> Outputs:
    inputs = torch.arange(len(first), device=first.device)[:, None]
    ids, scores = first[:, None, None], torch.zeros(len(first), 1, device=first.device)
    for _ in range(length):
        log_p = model(ids.flatten(0, 1), last_only=True).log_softmax(1)
        log_p[:, END] = -torch.inf
        scores, best = (scores.view(-1, 1) + log_p).view(len(first), -1).topk(BEAM)
        ids = torch.cat([ids[inputs, best // WORDS], best[:, :, None] % WORDS], 2)
    return ids[:, 0, 1:].tolist()


def plain_samples(model: PlainGPT, first: Tensor, uniform: Tensor) -> Outputs:
    """It inverts the distribution function as ours does, so that the same random numbers draw the same words."""
    ids = first[:, None]
    for numbers in uniform:
        logits = model(ids, last_only=True)
        logits[:, END] = -torch.inf
        cumulative = logits.softmax(1).cumsum(1)
        ids = torch.cat([ids, torch.searchsorted(cumulative, (1 - numbers[:, None]) * cumulative[:, -1:])], 1)
    return ids[:, 1:].tolist()


def compared(name: str, ours: Callable[[], Outputs], plain: Callable[[], Outputs]) -> Row:
    outputs = ours()
    different = sum(one != other for one, other in zip(outputs, plain(), strict=True))
    # Rounding can tip a draw that falls between two words, and the rest of that row then differs.
    if different > len(outputs) // 8:
        raise AssertionError(f"{name}: {different} of {len(outputs)} outputs differ from the plain loop's")
    tokens, (our_seconds, plain_seconds) = sum(map(len, outputs)), race(ours, plain, rounds=5)
    return Row(name, "tokens/s", tokens / our_seconds, tokens / plain_seconds, "a plain uncached loop")


@torch.no_grad()
def rows() -> list[Row]:
    keep_freed_memory()
    device = local_device(None)
    model, found = random_model(device), []
    plain = PlainGPT(model)
    for length, count in ROWS.items():
        first, uniform = torch.randint(1, WORDS, (count,)).to(device), torch.rand(length, count).to(device)
        inputs = first[: count // BEAM]
        found += [
            compared(
                f"beam search, {len(inputs)} inputs x {BEAM} beams x {length} tokens",
                partial(our_beams, model, inputs, length),
                partial(plain_beams, plain, inputs, length),
            ),
            compared(
                f"sampling, {count} rows x {length} tokens",
                partial(our_samples, model, first, uniform),
                partial(plain_samples, plain, first, uniform),
            ),
        ]
    return found
