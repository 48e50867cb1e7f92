"""The settings of `lm`."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayjobs import settings
from rayjobs.data.readers.tables import TableSource
from rayjobs.data.vocabulary import VocabSettings
from rayjobs.settings import NameOrPath


class Settings(settings.Settings):
    cell: Literal["lstm", "gru"] = "lstm"
    """The recurrent layer."""
    width: PositiveInt = 200
    """The size of the recurrent state."""
    layers: PositiveInt = 2
    """Recurrent layers per direction."""
    embedding: PositiveInt | None = None
    """The size of a word's vector. By default, `projection` or else `width`."""
    projection: PositiveInt | None = None
    """A linear layer to this size before the output. Tied weights get one where `embedding` is not `width`."""
    tied: bool = True
    """Use the embedding as the output layer's weights."""
    bias: bool = True
    """Give the output layer a bias, which starts at each word's log frequency."""
    bidirectional: bool = False
    """Predict each word from both sides. The result is a pseudo-perplexity, not comparable with a one-way model's."""
    shared_embedding: bool = True
    """Two-way: one embedding for both directions."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """After each recurrent layer."""
    input_dropout: float | None = Field(default=None, ge=0, lt=1)
    """After the embedding. By default, `dropout`."""
    init_range: PositiveFloat | None = None
    """Start all weights from U(-x, x) and the LSTM's forget biases at 1. By default, torch's own start."""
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

    @model_validator(mode="after")
    def _tied_sizes_agree(self) -> Self:
        if self.tied and self.embedding and self.projection and self.embedding != self.projection:
            raise ValueError("tied weights need embedding and projection to be equal; or set tied: false")
        return self


class Source(TableSource):
    FIELDS = ("text", "choices")
