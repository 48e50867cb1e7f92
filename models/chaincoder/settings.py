"""The config keys of `chaincoder`. The defaults are a small model; `original.yaml` has the published size."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayjobs import settings
from rayjobs.data.readers.tables import TableSource
from rayjobs.data.vocabulary import VocabSettings
from rayjobs.settings import NameOrPath


class Limits(settings.Settings):
    """What a program may use on one example."""

    seconds: PositiveFloat = 20
    """Time on the clock."""
    memory_mib: int = Field(default=1024, ge=64)
    """The address space of each process."""
    processes: PositiveInt = 8
    """Processes and threads at once."""
    output_kib: PositiveInt = 4096
    """What it may print."""


class Description(settings.Settings):
    """How the problem's statement reaches the encoder."""

    type: Literal["words", "pretrained", "none"] = "words"
    """`words` learns an embedding per word. `pretrained` pools a frozen Hugging Face encoder into four vectors."""
    model: NameOrPath = "distilbert/distilbert-base-uncased"
    """The encoder for `pretrained`: a name or a folder."""
    max_tokens: PositiveInt = 512
    """A longer statement is cut, and counted."""
    vocab: VocabSettings = Field(default_factory=VocabSettings)
    """The vocabulary for `words`."""


class Sampling(settings.Settings):
    """How programs are drawn and scored."""

    k: PositiveInt = 8
    """Programs per problem: one greedy, and the rest sampled."""
    n: PositiveInt = 1
    """How many of them are submitted, chosen by the shown examples."""
    temperature: NonNegativeFloat = 0.8
    """Of the sampled programs."""
    shown: PositiveInt = 4
    """Examples that the model sees in evaluation, and in training without the `io` knob."""
    hidden: PositiveInt | None = None
    """The most examples that are held out to judge a program. By default, all that are not shown."""
    in_training: bool = False
    """Draw and score programs at every evaluation. By default, only `rayjobs eval` does."""

    @model_validator(mode="after")
    def _submits_what_it_draws(self) -> Self:
        if self.n > self.k:
            raise ValueError(f"n ({self.n}) must not exceed k ({self.k})")
        return self


class Settings(settings.Settings):
    width: PositiveInt = 128
    """Of the sample embedder and the encoder."""
    decoder_width: PositiveInt | None = None
    """By default, `width`."""
    heads: PositiveInt = 4
    """Of all three Transformers."""
    sample_layers: PositiveInt = 1
    """Layers that attend across the examples."""
    encoder_layers: PositiveInt = 2
    """Layers over the statement and the merged examples."""
    decoder_layers: PositiveInt = 3
    """Causal layers."""
    norm: Literal["post", "pre"] = "post"
    """Where a block's LayerNorms are."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On each sublayer's output."""
    checkpoint: bool = False
    """Recompute each block in the backward pass, to save memory."""
    positions: PositiveInt = 4096
    """Learned positions, and so the longest target."""
    coarse: bool = True
    """Begin each target with the outline (S1) and the hint (S2)."""
    vocab_size: NonNegativeInt = 16_000
    """The most frames, and the most accessories, that get an id beside the base pieces. The rest are spelled."""
    min_count: PositiveInt = 2
    """The fewest uses that earn a frame or an accessory an id."""
    max_example_pairs: PositiveInt = 200
    """A longer example is never shown to the model. It still tests programs."""
    max_program_pairs: PositiveInt = 500
    """A longer program is dropped, and counted. A file of code is cut into parts of at most this length."""
    programs: PositiveInt = 4
    """Target programs per problem in evaluation, and in training without the `code` knob."""
    description: Description = Field(default_factory=Description)
    """How the problem's statement reaches the encoder."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How programs are drawn and scored."""
    limits: Limits = Field(default_factory=Limits)
    """What a program may use in the sandbox."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        for width in (self.width, self.decoder_width or self.width):
            if width % self.heads:
                raise ValueError(f"heads ({self.heads}) must divide the width ({width})")
        statement = {"words": self.description.max_tokens, "pretrained": 4, "none": 0}[self.description.type]
        if (needed := statement + self.max_example_pairs) > self.positions:
            raise ValueError(f"positions must be at least {needed}, to hold the statement and max_example_pairs")
        return self


class Source(TableSource):
    FIELDS = ("question", "solutions", "input_output")

    kind: Literal["problems", "code"] = "problems"
    """APPS-style problems, or Python files to pre-train on."""
    verify: bool = False
    """In `prepare`, drop the programs that fail one of their examples. It needs the sandbox."""
    extra_examples: NonNegativeInt = 0
    """In `prepare`, add this many examples by running solutions on similar inputs. It needs the sandbox."""
