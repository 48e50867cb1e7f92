"""The sample embedder, the description embedder, the encoder and the decoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rayjobs.models.chaincoder.settings import Settings
from rayjobs.models.layers.blocks import Cache, Decoder, Encoder, Memory, Shape
from rayjobs.models.layers.dropout import Dropout
from rayjobs.models.layers.layout import Layout

EPS = 1e-12
POOLED = 4
"""First, last, max and min."""


class Prompt(NamedTuple):
    """What the encoder is given for a batch of problems. No padding between problems is ever computed on."""

    columns: Tensor
    """[columns, examples]: the ids that the examples hold at one position. Equal columns are listed once."""
    pairs: Tensor
    """[positions, 2]: each position's column of frames and column of content."""
    description: Tensor | None
    """Word ids, [words], or pooled features, [problems, 4, features]."""
    order: Tensor
    """[tokens]: takes the description vectors, then the example vectors, into each problem's row."""
    layout: Layout


def _table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.randn(rows, width) * width**-0.5, freeze=False)


def _shape(settings: Settings, width: int, layers: int) -> Shape:
    return Shape(
        width,
        settings.heads,
        layers,
        dropout=settings.dropout,
        norm=settings.norm,
        eps=EPS,
        checkpoint=settings.checkpoint,
    )


class Placed(nn.Module):
    """Adds learned positions, and normalises."""

    def __init__(self, positions: int, width: int) -> None:
        super().__init__()
        self.positions = _table(positions, width)
        self.norm = nn.LayerNorm(width, EPS)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.norm(x + self.positions(positions))


class SampleEmbedder(nn.Module):
    """Attends across the examples at each position, for frames and content apart, and keeps the first's outputs."""

    def __init__(self, settings: Settings, ids: int) -> None:
        super().__init__()
        self.embedding = _table(ids, settings.width)
        self.placed = Placed(settings.positions, settings.width)
        self.stack = Encoder(_shape(settings, settings.width, settings.sample_layers))

    def forward(self, columns: Tensor, pairs: Tensor) -> Tensor:
        """[positions, width]"""
        layout = Layout.full(*columns.shape, columns.device)  # type: ignore[call-arg]
        x = self.stack(self.placed(self.embedding(columns.flatten()), layout.positions), layout, only=layout.firsts())
        return nn.functional.embedding(pairs, x).sum(1)


class PooledDescription(nn.Module):
    """Maps the frozen encoder's four pooled vectors, which `prepare` stored, to the encoder's width."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        inner = features * 3 // 2
        self.mlp = nn.Sequential(
            nn.Linear(features, inner), nn.LayerNorm(inner), nn.GELU(), Dropout(0.2), nn.Linear(inner, width)
        )
        self.markers = nn.Parameter(torch.randn(POOLED, width) * width**-0.5)

    def forward(self, features: Tensor) -> Tensor:
        return (self.mlp(features) + self.markers).flatten(0, 1)


class ProblemEncoder(nn.Module):
    def __init__(self, settings: Settings, ids: int, description: int) -> None:
        """`description` is the number of words, or of pooled features."""
        super().__init__()
        self.samples = SampleEmbedder(settings, ids)
        self.description: nn.Module | None = None
        if settings.description.type == "words":
            self.description = _table(description, settings.width)
        elif settings.description.type == "pretrained":
            self.description = PooledDescription(description, settings.width)
        self.placed = Placed(settings.positions, settings.width)
        self.stack = Encoder(_shape(settings, settings.width, settings.encoder_layers))

    def forward(self, prompt: Prompt) -> Memory:
        x = self.samples(prompt.columns, prompt.pairs)
        if self.description is not None:
            x = torch.cat([self.description(prompt.description), x]).index_select(0, prompt.order)
        return Memory(self.stack(self.placed(x, prompt.layout.positions), prompt.layout), prompt.layout)


class ProgramDecoder(nn.Module):
    """All that pre-training trains. Its output weights are the embedding."""

    def __init__(self, settings: Settings, ids: int) -> None:
        super().__init__()
        width = settings.decoder_width or settings.width
        self.embedding = _table(ids, width)
        self.bias = nn.Parameter(torch.zeros(ids))
        self.placeholder = nn.Parameter(torch.randn(1, settings.width) * settings.width**-0.5)
        self.placed = Placed(settings.positions, width)
        self.stack = Decoder(_shape(settings, width, settings.decoder_layers), settings.width)

    def forward(self, tokens: Tensor, layout: Layout, memory: Memory | None) -> Tensor:
        """The states that predict each next token, [tokens, width]. Code alone attends to the placeholder."""
        if memory is None:
            memory = Memory(
                self.placeholder, Layout.full(1, 1, tokens.device), Layout.full(1, len(tokens), tokens.device)
            )
        return self.stack(self.placed(self.embedding(tokens), layout.positions), layout, memory)

    def step(self, tokens: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        x = self.stack.step(self.placed(self.embedding(tokens), tokens.new_full((1,), cache.length)), cache)
        return nn.functional.linear(x, self.embedding.weight, self.bias), cache


class ChainCoder(nn.Module):
    def __init__(self, encoder: ProblemEncoder | None, decoder: ProgramDecoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, prompt: Prompt | None, tokens: Tensor, layout: Layout, readers: Layout) -> Tensor:
        """The encoder runs once per problem. `readers` says how many of `tokens` belong to each."""
        if prompt is None or self.encoder is None:
            return self.decoder(tokens, layout, None)
        return self.decoder(tokens, layout, self.encoder(prompt)._replace(readers=readers))
