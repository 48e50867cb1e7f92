"""The settings of `translation`. The model's defaults are the base Transformer's."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from rayjobs.data.pairs import PairLimits
from rayjobs.data.readers.pairs import PairSource
from rayjobs.data.subwords import SubwordSettings

Rate = Annotated[float, Field(ge=0, lt=1)]


class Settings(PairLimits):
    subwords: SubwordSettings = Field(default_factory=SubwordSettings)
    """The vocabulary, trained on both sides of every source."""
    width: PositiveInt = 512
    """The size of a token's vector."""
    heads: PositiveInt = 8
    """Attention heads. They must divide the width."""
    encoder_layers: PositiveInt = 6
    """Blocks in the encoder."""
    decoder_layers: PositiveInt = 6
    """Blocks in the decoder."""
    feed_forward: PositiveInt | None = None
    """The inner size of the feed-forward layers. By default, four times the width."""
    dropout: Rate = 0.1
    """Dropout on the embeddings and on each sublayer's output."""
    attention_dropout: Rate | None = None
    """Dropout on attention weights. By default, `dropout`."""
    activation_dropout: Rate | None = None
    """Dropout inside the feed-forward layers. By default, `dropout`."""
    smoothing: Rate = 0.1
    """Label smoothing, in training only."""
    checkpoint: bool = False
    """Recompute each block in the backward pass, to save memory."""
    beam: PositiveInt = 5
    """Hypotheses kept per sentence. 1 is greedy."""
    length_penalty: NonNegativeFloat = 1.0
    """Translations are ranked by log-probability over length to this power."""
    output_ratio: PositiveFloat = 3.0
    """A translation is cut at this many tokens per source token plus 10, or once it is past `max_length`."""
    bleu: Literal["auto", "always", "final", "never"] = "auto"
    """Which evaluations score BLEU. `final` is `rayjobs eval` alone, and `auto` is all if sacrebleu is installed."""
    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] = "13a"
    """How sacreBLEU splits the target language into words."""

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class Source(PairSource):
    """A parallel corpus: `{src: FILES, tgt: FILES}`, or tables with those two columns."""
