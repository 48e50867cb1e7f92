"""LIMU-BERT's encoder, its reconstruction head and the GRU classifier."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from rayjobs.models.layers.attention import attend
from rayjobs.models.layers.dropout import Dropout
from rayjobs.models.layers.recurrent import GRU
from rayjobs.models.limu.settings import ClassifierSettings, EncoderSettings

EPS = 1e-12
KEPT_BYTES = 1 << 30


def at_steps(x: Tensor, steps: Tensor) -> Tensor:
    """[rows, length, size] at [rows, chosen]."""
    return x.gather(1, steps[..., None].expand(-1, -1, x.shape[2]))


class Encoder(nn.Module):
    """One block, applied several times. It has no residual connection around attention, so it is no stock layer."""

    def __init__(self, channels: int, window: int, shape: EncoderSettings) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        self.embed = nn.Linear(channels, width)
        self.positions = nn.Embedding(window, width)
        self.embed_norm = nn.LayerNorm(width, EPS)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.mix_norm = nn.LayerNorm(width, EPS)
        self.expand = nn.Linear(width, shape.hidden)
        self.contract = nn.Linear(shape.hidden, width)
        self.output_norm = nn.LayerNorm(width, EPS)

    def forward(self, x: Tensor, steps: Tensor | None = None) -> Tensor:
        """Embeddings of [rows, length, channels]. With `steps`, the last layer works out only those."""
        h = self.embed(x)
        if self.shape.embed_norm:
            h = self.embed_norm(h)
        h = self.embed_norm(h + self.positions.weight[: x.shape[1]])
        parts = self.query, self.key, self.value  # one wide product is quicker than three
        weight, bias = torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        heads = self.shape.heads, -1
        for _ in range(self.shape.layers - (steps is not None)):
            h = self._block(*linear(h, weight, bias).unflatten(2, (3, *heads)).unbind(2))
        if steps is None:
            return h
        last = self.query(at_steps(h, steps)), self.key(h), self.value(h)
        return self._block(*(each.unflatten(2, heads) for each in last))

    @torch.no_grad()
    def localize(self, heads: int) -> None:
        """Start that many heads attending to nearby steps, and the rest to the whole window evenly.

        With no residual, a step keeps its identity only if attention finds it. From PyTorch's default weights every
        step gets the window's mean, and reconstructions stay flat for thousands of steps.
        """
        (length, width), every = self.positions.weight.shape, self.shape.heads
        local = heads * width // every
        # Each head gets the whole range of rates, in radians a step, so its scores peak sharply at distance 0.
        rates = torch.logspace(math.log10(0.03), math.log10(1.5), width // 2).view(-1, every).T.flatten()
        angles = torch.arange(length)[:, None] * rates
        self.positions.weight.copy_(torch.stack([angles.sin(), angles.cos()], 2).flatten(1) * math.sqrt(2))
        self.positions.weight[:, local:] *= 0.3
        for layer, gain in (self.query, 1.2), (self.key, 1.2), (self.value, 1.0):
            nn.init.eye_(layer.weight).mul_(gain)
        self.query.weight[local:] *= 0.05

    def _block(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attended = attend(queries, keys, values, None)
        mixed = self.mix_norm(attended + self.mix(attended))
        return self.output_norm(mixed + self.contract(gelu(self.expand(mixed))))


class Reconstructor(nn.Module):
    def __init__(self, channels: int, window: int, shape: EncoderSettings) -> None:
        super().__init__()
        self.encoder = Encoder(channels, window, shape)
        width = shape.width
        self.head = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, EPS), nn.Linear(width, channels)
        )

    def forward(self, x: Tensor, steps: Tensor) -> Tensor:
        """The readings at `steps`, [rows, chosen, channels]."""
        return self.head(self.encoder(x, steps))


class Classifier(nn.Module):
    def __init__(self, features: int, classes: int, settings: ClassifierSettings) -> None:
        super().__init__()
        self.standardize = nn.BatchNorm1d(features, affine=False) if settings.standardize else nn.Identity()
        self.input_dropout = Dropout(settings.input_dropout)
        self.wide = GRU(features, 20, 2, batch_first=True)
        self.narrow = GRU(20, 10, batch_first=True)
        self.dropout = Dropout(settings.dropout)
        self.output = nn.Linear(10, classes)

    def forward(self, pieces: Tensor) -> Tensor:
        """Logits of [rows, steps, features]."""
        pieces = self.input_dropout(self.standardize(pieces.flatten(0, 1))).view_as(pieces)
        return self.output(self.dropout(self.narrow(self.wide(pieces)[0])[0][:, -1]))


class Recognizer(nn.Module):
    """A classifier, on an encoder or on raw readings."""

    def __init__(self, encoder: Encoder | None, classifier: Classifier) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, classifier

    def forward(self, pieces: Tensor) -> Tensor:
        return self.classifier(pieces if self.encoder is None else self.encoder(pieces))


class Embeddings:
    """A frozen encoder's embedding of each window, computed once and kept by the window's key."""

    def __init__(self) -> None:
        self.kept: dict[int, Tensor] = {}
        self.weights: list[tuple[int, int]] = []

    @torch.no_grad()
    def of(self, encoder: Encoder, windows: Tensor, keys: Sequence[int], starts: Sequence[int], length: int) -> Tensor:
        """`length` steps of each window's embedding from its start, [rows, length, width]."""
        weights = [(weight.data_ptr(), weight._version) for weight in encoder.parameters()]
        if weights != self.weights:
            self.kept, self.weights = {}, weights
        pieces = []
        for row, (key, start) in enumerate(zip(keys, starts, strict=True)):
            if (embedding := self.kept.get(key)) is None:
                # Alone and in float32, since rounding would otherwise depend on the batch that first asked for it,
                # and a resumed run would drift.
                with torch.autocast(windows.device.type, enabled=False):
                    embedding = encoder(windows[row : row + 1].clone())[0]
                if len(self.kept) * embedding.nbytes < KEPT_BYTES:
                    self.kept[key] = embedding
            pieces.append(embedding[start : start + length])
        return torch.stack(pieces)
