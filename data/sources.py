"""The settings of a source and of its batches."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rayjobs.data.curves import Curve
from rayjobs.settings import DataPath, Settings

Split = Literal["train", "valid", "test", "predict"]
Paths = DataPath | list[DataPath] | dict[str, DataPath | list[DataPath]]


class SourceBatch(Settings):
    """A source's own batch settings. What is left out comes from `batch`."""

    size: PositiveInt | None = None
    unit: Literal["examples", "tokens"] | None = None
    sort: bool | None = None
    eval_size: PositiveInt | None = None


class Batch(Settings):
    size: PositiveInt = 32
    """The size of a whole step, over all lanes and workers."""
    unit: Literal["examples", "tokens"] = "examples"
    """What `size` counts. Tokens are records times the longest record, so padding counts."""
    lanes: PositiveInt = 1
    """Micro-batches per step. Workers share them out, and a worker with several accumulates."""
    sort: bool | None = None
    """Put records of like length together. By default, only where the unit is tokens."""
    eval_size: PositiveInt | None = None
    """The size of an evaluation batch. By default, a lane's."""

    def overlaid(self, own: SourceBatch) -> "Batch":
        return self.model_copy(update=own.model_dump(exclude_none=True))


class Source(Settings):
    """One body of records. A task with settings per source subclasses this."""

    name: str = Field(default="", exclude=True)
    """The source's key under `sources`; filled in when the config is read."""
    train: Paths | None = None
    """A file, glob or folder, a list of them, or one of those per side: `{src: ..., tgt: ...}`."""
    valid: Paths | None = None
    """Files to validate on."""
    test: Paths | None = None
    """Files that only `eval --split test` reads."""
    ratio: Curve = 1.0
    """The source's weight in the share of lanes: a number or a curve."""
    holdout: PositiveFloat | None = None
    """Training records to validate on instead: a count, or a fraction below 1. The seed does not move them."""
    limit: PositiveInt | None = None
    """Read at most this many records of the training files."""
    skip_malformed: bool = False
    """Count a malformed record and go on, instead of stopping at it."""
    batch: SourceBatch = Field(default_factory=SourceBatch)
    """This source's own `size`, `unit`, `sort` or `eval_size`."""

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.holdout and self.valid:
            raise ValueError("give valid files or a holdout, not both")
        if self.holdout and self.holdout > 1 and self.holdout % 1:
            raise ValueError("holdout is a whole number of records, or a fraction below 1")
        return self
