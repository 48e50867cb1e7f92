"""Recurrent language models, one-way and two-way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rayjobs.data.vocabulary import PAD
from rayjobs.models.layers.decoding import sample
from rayjobs.models.layers.dropout import Dropout
from rayjobs.models.layers.recurrent import GRU, LSTM
from rayjobs.models.lm.settings import Settings


class Direction(nn.Module):
    """An embedding, a recurrent stack and a projection."""

    def __init__(self, settings: Settings, embedding: nn.Embedding, out: int) -> None:
        super().__init__()
        self.embedding = embedding
        cell = LSTM if settings.cell == "lstm" else GRU
        # One module a layer, because cuDNN's own dropout keeps a state that a lane's seed would have to rebuild.
        sizes = [embedding.embedding_dim] + [settings.width] * (settings.layers - 1)
        self.layers = nn.ModuleList(cell(size, settings.width) for size in sizes)
        self.input_dropout = Dropout(settings.dropout if settings.input_dropout is None else settings.input_dropout)
        self.dropout = Dropout(settings.dropout)
        self.projection = (
            nn.Linear(settings.width, out, bias=False)
            if settings.projection or out != settings.width
            else nn.Identity()
        )

    def forward(self, inputs: Tensor, places: Tensor) -> Tensor:
        """[time, records] ids to [places, out]."""
        states = self.input_dropout(self.embedding(inputs))
        for index, layer in enumerate(self.layers):
            states = layer(self.dropout(states) if index else states)[0]
        return self.projection(self.dropout(states.flatten(0, 1).index_select(0, places)))

    def read(self, tokens: Tensor, states: list[Any]) -> tuple[Tensor, list[Any]]:
        """The output after [time, 1] more ids of one text, and each layer's new state."""
        hidden, after = self.embedding(tokens), []
        for layer, state in zip(self.layers, states, strict=True):
            hidden, state = layer(hidden, state)
            after.append(state)
        return self.projection(hidden[-1]), after


class LanguageModel(nn.Module):
    def __init__(self, settings: Settings, uses: list[int]) -> None:
        super().__init__()
        size = settings.embedding or settings.projection or settings.width
        out = size if settings.tied else settings.projection or settings.width

        def table(width: int) -> nn.Embedding:
            return nn.Embedding.from_pretrained(torch.empty(len(uses), width).uniform_(-0.1, 0.1), freeze=False)

        self.forwards = Direction(settings, table(size), out)
        # Two separate stacks: a stock bidirectional one would show upper layers the word to predict.
        shared = self.forwards.embedding if settings.shared_embedding else None
        self.backwards = Direction(settings, shared or table(size), out) if settings.bidirectional else None
        self.output = self.forwards.embedding.weight if settings.tied else table(out).weight
        self.bias = nn.Parameter(torch.empty(len(uses))) if settings.bias is not False else None
        self._start(settings, uses)

    @torch.no_grad()
    def _start(self, settings: Settings, uses: list[int]) -> None:
        if settings.init_range:
            for name, parameter in self.named_parameters():
                parameter.uniform_(-settings.init_range, settings.init_range)
                if settings.cell == "lstm" and ".bias_" in name:
                    parameter[settings.width : 2 * settings.width] = 1
        if self.bias is not None:
            counts = torch.tensor(uses, dtype=torch.float32) + 1
            self.bias.copy_((counts / counts.sum()).log())
        for direction in filter(None, (self.forwards, self.backwards)):
            direction.embedding.weight[PAD] = 0

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """The vector that predicts each target: [targets, out]."""
        hidden = self.forwards(batch["inputs"], batch["places"])
        if self.backwards is not None:
            hidden = (hidden + self.backwards(batch["reversed"], batch["reversed_places"])) / 2
        return hidden

    def continued(self, ids: list[int], most: int, end: int, banned: Sequence[int]) -> list[int]:
        """The likeliest next token after `ids`, and so on up to an end marker."""
        start = torch.tensor(ids, device=self.output.device)
        states: list[Any] = [None] * len(self.forwards.layers)
        if len(ids) > 1:
            states = self.forwards.read(start[:-1, None], states)[1]

        def step(tokens: Tensor, before: list[Any]) -> tuple[Tensor, list[Any]]:
            hidden, after = self.forwards.read(tokens[None], before)
            return nn.functional.linear(hidden, self.output, self.bias), after

        return sample(step, states, start[-1:], eos=end, max_length=most, temperature=0, banned=banned)[0]
