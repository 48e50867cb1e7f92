"""The settings of `lm`."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayjobs import settings
from rayjobs.data.readers.tables import TableSource
from rayjobs.data.vocabulary import VocabSettings
from rayjobs.settings import NameOrPath

ONLY_FOR = {
    "recurrent": ("cell", "embedding", "projection", "tied", "bias", "bidirectional", "shared_embedding", "init_range"),
    "transformer": ("heads", "feed_forward", "positions", "attention_dropout", "checkpoint", "pretrained"),
}


class Settings(settings.Settings):
    architecture: Literal["recurrent", "transformer"] = "recurrent"
    """An LSTM or GRU, or a decoder-only Transformer in GPT-2's form."""
    cell: Literal["lstm", "gru"] = "lstm"
    """Recurrent: the kind of layer."""
    width: PositiveInt = 200
    """The size of the recurrent state, or of the Transformer's vectors."""
    layers: PositiveInt = 2
    """Recurrent layers per direction, or Transformer blocks."""
    heads: PositiveInt = 4
    """Transformer: attention heads, which must divide `width`."""
    feed_forward: PositiveInt | None = None
    """Transformer: the size inside a feed-forward layer. By default, four times `width`."""
    positions: PositiveInt | None = None
    """Transformer: how many positions have a vector. By default, as many as the longest record needs."""
    checkpoint: bool = False
    """Transformer: compute each block again in the backward pass, instead of keeping its activations."""
    pretrained: NameOrPath | None = None
    """Transformer: a Hugging Face GPT-2, by name or folder, whose weights and tokeniser to start from."""
    embedding: PositiveInt | None = None
    """Recurrent: the size of a word's vector. By default, `projection` or else `width`."""
    projection: PositiveInt | None = None
    """Recurrent: a linear layer to this size before the output. Tied weights get one if `embedding` is not `width`."""
    tied: bool = True
    """Use the embedding as the output layer's weights. A Transformer always does."""
    bias: bool | None = None
    """Recurrent: unless false, the output layer has a bias, which starts at each word's log frequency."""
    bidirectional: bool = False
    """Recurrent: predict each word from both sides. That gives a pseudo-perplexity, unlike a one-way model's."""
    shared_embedding: bool = True
    """Two-way: one embedding for both directions."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """After each recurrent layer, or each of a block's two sublayers."""
    input_dropout: float | None = Field(default=None, ge=0, lt=1)
    """After the embedding. By default, `dropout`."""
    attention_dropout: float = Field(default=0, ge=0, lt=1)
    """Transformer: on the attention weights."""
    init_range: PositiveFloat | None = None
    """Recurrent: start all weights from U(-x, x) and the LSTM's forget biases at 1. By default, torch's own start."""
    sampled: NonNegativeInt = 0
    """Train with a sampled softmax over this many words. Evaluation always uses the full one."""
    window: NonNegativeInt = 0
    """A record's length in tokens, cut from the running text. With 0, each line is a record."""
    min_length: PositiveInt = 1
    """Line mode: skip training lines with fewer tokens."""
    max_length: PositiveInt = 1024
    """Line mode: split lines with more tokens into several records."""
    vocab: VocabSettings = Field(default_factory=VocabSettings)
    tokenizer: NameOrPath | None = None
    """A Hugging Face tokeniser, by name, folder or file, in place of a word vocabulary."""
    generate: NonNegativeInt = 0
    """One-way: `predict` also continues each text by at most this many tokens."""

    @property
    def is_transformer(self) -> bool:
        return self.architecture == "transformer"

    @property
    def longest(self) -> int:
        """The most targets in a record. A line's end marker is one of them."""
        return self.window or self.max_length + 1

    @property
    def tokenizer_name(self) -> str | None:
        return self.tokenizer or self.pretrained

    @model_validator(mode="after")
    def _fits_the_architecture(self) -> Self:
        other = "recurrent" if self.is_transformer else "transformer"
        for name in ONLY_FOR[other]:
            if getattr(self, name) != Settings.model_fields[name].default:
                raise ValueError(f"{name} is a setting of architecture: {other}. Remove it, or choose that one")
        if self.is_transformer and self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.positions and self.positions < self.longest:
            remedy = f"window to {self.positions}" if self.window else f"max_length to {self.positions - 1}"
            raise ValueError(f"a record may need {self.longest} positions. Raise positions, or lower {remedy}")
        return self

    @model_validator(mode="after")
    def _tied_sizes_agree(self) -> Self:
        if self.tied and self.embedding and self.projection and self.embedding != self.projection:
            raise ValueError("tied weights need embedding and projection to be equal; or set tied: false")
        return self


class Source(TableSource):
    FIELDS = ("text", "choices")
