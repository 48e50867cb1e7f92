"""A decoder-only Transformer in GPT-2's form."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rayjobs.models.layers.blocks import Cache, Decoder, Shape
from rayjobs.models.layers.decoding import sample
from rayjobs.models.layers.dropout import Dropout
from rayjobs.models.lm.settings import Settings

ROW_MULTIPLE = 64
START_DEVIATION = 0.02
NEVER = -1e4
"""A logit whose probability is exactly 0, and that float16 holds."""


class Transformer(nn.Module):
    bias: Tensor

    def __init__(self, settings: Settings, words: int) -> None:
        super().__init__()
        self.words, self.context = words, settings.longest
        # Tensor cores are several times slower on a ragged table. Its spare rows are never predicted, so stay at zero.
        rows = -(-words // ROW_MULTIPLE) * ROW_MULTIPLE
        self.register_buffer("bias", NEVER * (torch.arange(rows) >= words), persistent=False)
        self.embedding = nn.Embedding(rows, settings.width)
        self.positions = nn.Embedding(settings.positions or settings.longest, settings.width)
        self.dropout = Dropout(settings.dropout if settings.input_dropout is None else settings.input_dropout)
        self.decoder = Decoder(
            Shape(
                settings.width,
                settings.heads,
                settings.layers,
                settings.feed_forward,
                dropout=settings.dropout,
                attention_dropout=settings.attention_dropout,
                activation="gelu_tanh",
                checkpoint=settings.checkpoint,
            )
        )
        self._start(settings.layers)

    @torch.no_grad()
    def _start(self, layers: int) -> None:
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                # What adds to the residual stream starts smaller, so that the stream's variance ignores the depth.
                adds = name.endswith(("attention.output.weight", "feed_forward.3.weight"))
                parameter.normal_(0, START_DEVIATION / math.sqrt(2 * layers if adds else 1))
        self.output[self.words :] = 0

    @property
    def output(self) -> Tensor:
        return self.embedding.weight

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """The vector that predicts each target: [targets, width]."""
        layout = batch["layout"]
        hidden = self.decoder(self.dropout(self.embedding(batch["inputs"]) + self.positions(layout.positions)), layout)
        return hidden.index_select(0, batch["places"]) if "places" in batch else hidden

    def read(self, tokens: Tensor, cache: Cache) -> Tensor:
        """The output after [rows, length] more ids: [rows, width]."""
        positions = self.positions.weight[cache.length : cache.length + tokens.shape[1]]
        return self.decoder.step(self.embedding(tokens) + positions, cache)[:, -1]

    def step(self, tokens: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """One step of `sample` or `beam_search`."""
        return nn.functional.linear(self.read(tokens[:, None], cache), self.output, self.bias), cache

    def continued(self, ids: list[int], most: int, end: int, banned: Sequence[int]) -> list[int]:
        """The likeliest next token after `ids`, and so on up to an end marker.

        When the context is full, the text's last part is read again from the first position.
        """
        made: list[int] = []
        while wanted := most - len(made):
            text = ids + made
            if len(text) > self.context:
                text = text[-max(self.context - wanted + 1, self.context // 2, 1) :]
            prompt, cache = torch.tensor([text], device=self.output.device), self.decoder.start()
            if len(text) > 1:
                self.read(prompt[:, :-1], cache)
            room = min(wanted, self.context - len(text) + 1)
            (more,) = sample(self.step, cache, prompt[:, -1], eos=end, max_length=room, temperature=0, banned=banned)
            made += more
            if len(more) < room:
                break
        return made
