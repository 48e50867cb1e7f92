"""Transformer encoder and decoder stacks. They take and return packed tokens, [tokens, width], with a `Layout`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rayjobs.models.layers.attention import CrossAttention, Past, SelfAttention
from rayjobs.models.layers.dropout import Dropout, add_dropped
from rayjobs.models.layers.layout import Layout, rounded

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
}


@dataclass(frozen=True)
class Shape:
    """What a stack is built from."""

    width: int
    heads: int
    layers: int
    feed_forward: int | None = None
    """By default, four times the width."""
    dropout: float = 0.0
    """On each sublayer's output."""
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    norm: Literal["pre", "post"] = "pre"
    """With `pre`, the stack ends in a LayerNorm of its own."""
    eps: float = 1e-5
    activation: Literal["relu", "gelu", "gelu_tanh"] = "relu"
    checkpoint: bool = False
    """Recompute each block in the backward pass instead of keeping its activations."""


class Memory(NamedTuple):
    """What a decoder attends to. With k times as many target rows, each k consecutive ones share a memory row."""

    states: Tensor
    """[tokens, memory width]"""
    layout: Layout
    readers: Layout | None = None
    """For uneven sharing: `Layout.of` the number of target tokens, over all its rows, that read each memory row."""


def _in_round_numbers(x: Tensor, *layouts: Layout | None) -> tuple[Any, ...]:
    """Ragged tokens and their layouts, filled up so that shapes recur from batch to batch. Whole rows already do."""
    if not x.is_cpu or torch.compiler.is_compiling() or any(each and each.mask is None for each in layouts):
        return x, *layouts
    count = rounded(len(x)) - len(x)
    return nn.functional.pad(x, (0, 0, 0, count)), *(each and each.with_spares(count) for each in layouts)


class Block(nn.Module):
    def __init__(self, shape: Shape, *, causal: bool, memory_width: int | None) -> None:
        super().__init__()
        self.shape = shape
        width, inner = shape.width, shape.feed_forward or 4 * shape.width
        self.attention = SelfAttention(width, shape.heads, shape.attention_dropout, causal=causal)
        self.attention_norm = nn.LayerNorm(width, shape.eps)
        if memory_width:
            self.cross = CrossAttention(width, shape.heads, shape.attention_dropout, memory_width)
            self.cross_norm = nn.LayerNorm(width, shape.eps)
        activation = ACTIVATIONS[shape.activation]()
        self.feed_forward = nn.Sequential(
            nn.Linear(width, inner), activation, Dropout(shape.activation_dropout), nn.Linear(inner, width)
        )
        self.feed_forward_norm = nn.LayerNorm(width, shape.eps)

    def _residual(self, x: Tensor, norm: nn.Module, sublayer: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.shape.norm == "pre":
            return add_dropped(x, sublayer(norm(x), *arguments), self.shape.dropout, self.training)
        return norm(add_dropped(x, sublayer(x, *arguments), self.shape.dropout, self.training))

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        memory: Memory | None = None,
        past: Past | None = None,
        remembered: tuple[Layout, Tensor, Tensor | None] | None = None,
        only: Tensor | None = None,
    ) -> Tensor:
        """Training passes `memory`. Decoding passes `past` and the cross-attention's arguments, `remembered`."""
        x = self._residual(x, self.attention_norm, self.attention, layout, past)
        if memory is not None:
            remembered = memory.readers or layout, self.cross.remember(memory.states, memory.layout), memory.layout.mask
        if remembered is not None:
            x = self._residual(x, self.cross_norm, self.cross, *remembered)
        return self._residual(x if only is None else x.index_select(0, only), self.feed_forward_norm, self.feed_forward)


class _Stack(nn.Module):
    def __init__(self, shape: Shape, *, causal: bool, memory_width: int | None) -> None:
        super().__init__()
        self.shape = shape
        self.blocks = nn.ModuleList(Block(shape, causal=causal, memory_width=memory_width) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width, shape.eps) if shape.norm == "pre" else nn.Identity()
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def forward(self, x: Tensor, layout: Layout, memory: Memory | None = None, only: Tensor | None = None) -> Tensor:
        """With `only`, the outputs of just those tokens, which spares the last feed-forward layer the others."""
        recompute, wanted = self.shape.checkpoint and torch.is_grad_enabled(), len(x if only is None else only)
        x, layout, readers = _in_round_numbers(x, layout, memory and memory.readers)
        memory = memory and Memory._make((*_in_round_numbers(memory.states, memory.layout), readers))
        for block in self.blocks:
            run = partial(checkpoint, block, use_reentrant=False) if recompute else block
            x = run(x, layout, memory, only=only if block is self.blocks[-1] else None)
        return self.norm(x[:wanted])


class Encoder(_Stack):
    """Every token attends to all of its row: `encoder(x, layout)`."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, causal=False, memory_width=None)


class Cache:
    """A decoder's state between steps. It starts with one row per memory row, and `take_rows` changes it in place."""

    def __init__(self, layers: int, remembered: list[Tensor], layout: Layout | None) -> None:
        self.length = 0
        """The positions decoded so far, which is the next token's position."""
        self.pasts = [Past() for _ in range(layers)]
        self.remembered = remembered
        self.mask = None if layout is None else layout.mask
        self.owners = None if layout is None else torch.arange(layout.rows, device=layout.positions.device)
        """Each row's memory row."""

    def take_rows(self, rows: Tensor) -> Self:
        """Keep, repeat or reorder rows. Those that share a memory row must stay together."""
        for past in self.pasts:
            past.keep(rows)
        if self.owners is not None:
            kept, self.owners = self.owners[rows].unique_consecutive(return_inverse=True)
            if not torch.equal(kept, torch.arange(len(self.remembered[0]), device=kept.device)):
                self.remembered = [each.index_select(0, kept) for each in self.remembered]
                self.mask = None if self.mask is None else self.mask[kept]
        return self


class Decoder(_Stack):
    """Causal blocks: `decoder(x, layout, memory)`. Without `memory_width` there is no cross-attention."""

    def __init__(self, shape: Shape, memory_width: int | None = None) -> None:
        super().__init__(shape, causal=True, memory_width=memory_width)

    def start(self, memory: Memory | None = None) -> Cache:
        """An empty cache. The memory's keys and values are computed here, once."""
        if memory is None:
            return Cache(len(self.blocks), [], None)
        crosses = [module for module in self.modules() if isinstance(module, CrossAttention)]
        remembered = [cross.remember(memory.states, memory.layout) for cross in crosses]
        return Cache(len(self.blocks), remembered, memory.layout)

    def step(self, x: Tensor, cache: Cache) -> Tensor:
        """Outputs for each row's next token, [rows, width], or next few, [rows, length, width]. Advances `cache`."""
        shape, x = x.shape, x.flatten(0, -2)
        layout = Layout.full(shape[0], len(x) // shape[0], x.device)
        readers = None if cache.owners is None else Layout.of(cache.owners.bincount() * layout.length)
        for index, block in enumerate(self.blocks):
            remembered = None if readers is None else (readers, cache.remembered[index], cache.mask)
            x = block(x, layout, None, cache.pasts[index], remembered)
        cache.length += layout.length
        return self.norm(x).view(shape)
