"""A pre-norm encoder-decoder whose source, target and output share one embedding."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rayjobs.data.vocabulary import BOS, EOS, PAD, UNK
from rayjobs.models.layers.blocks import Cache, Decoder, Encoder, Memory, Shape
from rayjobs.models.layers.decoding import Hypothesis, beam_search
from rayjobs.models.layers.dropout import Dropout
from rayjobs.models.layers.layout import Layout
from rayjobs.models.layers.positions import sinusoids
from rayjobs.models.translation.settings import Settings


class Sentences(NamedTuple):
    ids: Tensor
    """End to end, [tokens]."""
    layout: Layout

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "Sentences":
        return cls(torch.from_numpy(ids), Layout.of(lengths))


class Translator(nn.Module):
    def __init__(self, settings: Settings, words: int) -> None:
        super().__init__()
        self.width = settings.width
        shape = Shape(
            settings.width,
            settings.heads,
            settings.encoder_layers,
            settings.feed_forward,
            settings.dropout,
            settings.dropout if settings.attention_dropout is None else settings.attention_dropout,
            settings.dropout if settings.activation_dropout is None else settings.activation_dropout,
            checkpoint=settings.checkpoint,
        )
        self.embedding = nn.Embedding(words, self.width)
        nn.init.normal_(self.embedding.weight, std=self.width**-0.5)
        self.dropout = Dropout(settings.dropout)
        self.encoder = Encoder(shape)
        self.decoder = Decoder(replace(shape, layers=settings.decoder_layers), self.width)

    def _embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.dropout(torch.add(positions, self.embedding(ids), alpha=self.width**0.5))

    def _embed_all(self, sentences: Sentences) -> Tensor:
        ids, layout = sentences
        return self._embed(ids, sinusoids(layout.length, self.width, ids.device).index_select(0, layout.positions))

    def encode(self, sources: Sentences) -> Memory:
        return Memory(self.encoder(self._embed_all(sources), sources.layout), sources.layout)

    def forward(self, memory: Memory, targets: Sentences) -> Tensor:
        """The state after each target token, [tokens, width]. The logits are its products with the embedding."""
        return self.decoder(self._embed_all(targets), targets.layout, memory)

    def step(self, tokens: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        x = self._embed(tokens, sinusoids(1, self.width, tokens.device, start=cache.length))
        return self.decoder.step(x, cache) @ self.embedding.weight.T, cache

    def search(self, memory: Memory, limits: Tensor, beam: int, length_penalty: float) -> list[Hypothesis]:
        """The best translation of each source, of at least one token and at most its limit."""
        return beam_search(
            self.step,
            self.decoder.start(memory),
            torch.full_like(limits, BOS),
            eos=EOS,
            max_length=limits,
            beam=beam,
            length_penalty=length_penalty,
            min_length=1,
            banned=(PAD, UNK, BOS),
        )
