"""The settings of the `limu` task and of its sources."""

import unicodedata
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from rayjobs import settings
from rayjobs.data.readers.tables import TableSource

CHANNELS = tuple(f"{sensor}_{axis}" for sensor in ("acc", "gyro", "mag") for axis in "xyz")

Chance = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]


class EncoderSettings(settings.Settings):
    width: PositiveInt = 72
    """The size of a step's embedding."""
    heads: PositiveInt = 4
    """Attention heads."""
    hidden: PositiveInt = 144
    """The inner size of the feed-forward layer."""
    layers: PositiveInt = 4
    """How many times the one block is applied."""
    embed_norm: bool = True
    """Normalise the readings' embedding before positions are added, as well as after."""

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class MaskSettings(settings.Settings):
    ratio: Share = 0.15
    """The share of a window's steps to reconstruct."""
    stop: Chance = 0.2
    """The chance that a span ends after each step. Lower makes longer spans."""
    longest: PositiveInt = 10
    """The longest span."""
    zero_prob: Chance = 0.8
    """The chance that a window's chosen steps are zeroed."""
    replace_prob: Chance = 0.0
    """The chance that they are filled with uniform noise, where they are not zeroed."""


class ClassifierSettings(settings.Settings):
    dropout: float = Field(default=0.5, ge=0, lt=1)
    """Dropout before the last layer."""
    input_dropout: float = Field(default=0, ge=0, lt=1)
    """Dropout on the features that the GRU reads. The original has none."""
    standardize: bool = True
    """Give each input feature zero mean and unit variance over the labelled pieces. The original does not."""


class LabelSettings(settings.Settings):
    rate: Share | None = None
    """The share of training pieces that keep their label. By default, all do."""
    balanced: bool = True
    """Under `rate`, keep as many pieces of each class."""
    seed: NonNegativeInt = 0
    """Which pieces keep their label. The run's `seed` does not move them."""


class SplitSettings(settings.Settings):
    by: Literal["subject", "file", "window"] = "subject"
    """What stays together. The paper splits by `window`, so the same people are on both sides."""
    valid: float = Field(default=0.1, ge=0, lt=1)
    """The share of the training files to validate on, for a source without `valid` files."""
    test: float = Field(default=0.1, ge=0, lt=1)
    """The share to test on, for a source without `test` files."""
    seed: int = Field(default=3431, ge=0, lt=2**32)
    """The shuffle behind the split. The run's `seed` does not move it."""

    @model_validator(mode="after")
    def _some_training(self) -> Self:
        if self.valid + self.test >= 1:
            raise ValueError("valid and test leave nothing to train on")
        return self


class Settings(settings.Settings):
    mode: Literal["pretrain", "frozen", "joint", "raw"] = "pretrain"
    """Pre-train the encoder, or classify: on a `frozen` encoder, training it `joint`ly, or on `raw` readings."""
    channels: Literal[3, 6, 9] = 6
    """The channels to use: accelerometer, then gyroscope, then magnetometer."""
    rate: PositiveFloat = 20
    """The model's steps per second. Recordings are resampled to it."""
    window: PositiveInt = 120
    """The steps that the encoder reads at once."""
    piece: PositiveInt = 20
    """The steps that get one label."""
    encoder: EncoderSettings = Field(default_factory=EncoderSettings)
    """The encoder's shape."""
    local_heads: NonNegativeInt = 0
    """Start this many heads attending to nearby steps, which shortens pre-training. 0 is PyTorch's initialisation."""
    mask: MaskSettings = Field(default_factory=MaskSettings)
    """Masking in training. Validation always uses the defaults, so that its score means one thing."""
    classifier: ClassifierSettings = Field(default_factory=ClassifierSettings)
    """The GRU classifier."""
    labels: LabelSettings = Field(default_factory=LabelSettings)
    """Which training pieces the classifier sees."""
    split: SplitSettings = Field(default_factory=SplitSettings)
    """How validation and test are drawn from the training files."""
    weights: list[settings.DataPath] = Field(default_factory=list)
    """Safetensors files to start from, with the tensor names of the authors' implementation."""
    transfer: bool = False
    """Allow `init_from` a run that trained on other data. You vouch that it saw none of this run's held-out data."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mode != "pretrain" and (self.window % self.piece or self.piece < 2):
            raise ValueError(f"piece ({self.piece}) must be at least 2 and divide window ({self.window})")
        shape = self.encoder
        if self.local_heads and (self.local_heads > shape.heads or shape.width % (2 * shape.heads)):
            raise ValueError("local_heads cannot exceed encoder.heads, and needs heads of an even size")
        return self


class Source(TableSource):
    FIELDS = (*CHANNELS, "time", "label", "subject")

    rate: PositiveFloat | None = None
    """Samples per second of recordings that have no `time` column."""
    time_unit: Literal["s", "ms", "us", "ns"] = "s"
    """The unit of a numeric `time` column."""
    max_gap: PositiveFloat = 0.5
    """A longer pause between samples, in seconds, ends a stretch of a recording. Shorter ones are interpolated."""
    acc_unit: Literal["m/s2", "g"] | None = None
    """The accelerometer's unit. By default m/s2, and a file that looks as if it were in g is refused."""
    gyro_unit: Literal["rad/s", "deg/s"] = "rad/s"
    """The gyroscope's unit."""
    label_columns: list[str] = Field(default_factory=list)
    """The names of the columns of a `labels` array, in order."""
    classes: dict[str, str] = Field(default_factory=dict)
    """Names for coded labels: `{1: walk, 2: sit}`, or a list for codes from 0. By default, a label is its own name."""

    @field_validator("classes", mode="before")
    @classmethod
    def _by_code(cls, value: Any) -> Any:
        if isinstance(value, list):
            value = dict(enumerate(value))
        return {name_of(code): name for code, name in value.items()} if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _no_holdout(self) -> Self:
        if self.holdout:
            raise ValueError("holdout would put one subject on both sides. Use task.split.valid")
        return self


def name_of(value: Any) -> str:
    """A label or subject as text, so that 3, 3.0 and " 3" are one. A blank or NaN gives ""."""
    return "" if value is None else _name(str(value))


@lru_cache(1024)  # every sample repeats its own
def _name(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).strip()
    whole, _, fraction = text.replace(",", ".").partition(".")
    if whole.removeprefix("-").isdecimal() and not fraction.strip("0"):
        return str(int(whole))
    return "" if text.lower() == "nan" else text
