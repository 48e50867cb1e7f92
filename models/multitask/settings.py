"""The settings of the `multitask` workload."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from rayjobs import settings
from rayjobs.data.readers.tables import TableSource
from rayjobs.settings import DataPath, NameOrPath

Kind = Literal["qa", "mlm", "classify", "match"]


class Scratch(settings.Settings):
    width: PositiveInt = 128
    """The size of a token's vector."""
    layers: PositiveInt = 2
    """Transformer blocks."""
    attention_heads: PositiveInt = 2
    """Attention heads per block. They divide the width."""
    vocab_size: int = Field(default=8000, ge=16)
    """The most WordPieces: the training text's characters, and then its most frequent words."""
    vocab: DataPath | None = None
    """A file with one WordPiece per line, to use instead."""
    lower: bool = True
    """Lower-case the text and strip its accents."""

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % self.attention_heads:
            raise ValueError(f"{self.attention_heads} attention_heads do not divide a width of {self.width}")
        return self


class HeadSettings(settings.Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: Kind
    """`qa`, `mlm`, `classify` (one text) or `match` (two)."""
    classes: list[str] | None = Field(default=None, min_length=2)
    """The labels, in the order of the logits. By default, those in the training records, sorted."""

    @model_validator(mode="after")
    def _distinct_classes(self) -> Self:
        if self.classes and self.type not in ("classify", "match"):
            raise ValueError(f"a head of type {self.type} has no classes")
        if self.classes and len({name.casefold() for name in self.classes}) < len(self.classes):
            raise ValueError("classes lists a label twice")
        return self


class Settings(settings.Settings):
    backbone: NameOrPath | None = None
    """A Hugging Face encoder, by name or folder. Without one, a BERT is trained from scratch."""
    scratch: Scratch = Field(default_factory=Scratch)
    """The shape and vocabulary of a BERT trained from scratch."""
    heads: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], HeadSettings] = Field(default_factory=dict)
    """Heads by name, beyond `qa`, `mlm`, `classify` and `match`, which need no entry."""
    dropout: float | None = Field(default=None, ge=0, lt=1)
    """Every dropout rate. By default the backbone's own, and 0.1 from scratch."""
    max_length: int = Field(default=512, ge=8)
    """The most tokens in a sequence, markers included."""
    question_length: PositiveInt = 64
    """Questions are cut to this many tokens, and to half of a sequence."""
    stride: PositiveInt = 128
    """The most tokens between the starts of two windows of a passage."""
    answer_length: PositiveInt = 30
    """The most tokens in a predicted answer."""
    n_best: PositiveInt = 20
    """The starts and ends tried in each window, and the answers or words that `predict` lists."""
    unanswerable: bool | None = None
    """Whether an answer may be empty. By default, where the head's training records have unanswerable questions."""
    null_threshold: float = 0.0
    """The answer is empty when the null score beats the best span's by more than this."""
    mask_rate: float = Field(default=0.15, gt=0, le=1)
    """The share of tokens that masked language modelling selects."""

    @model_validator(mode="after")
    def _one_backbone(self) -> Self:
        if self.backbone and self.scratch.model_dump() != Scratch().model_dump():
            raise ValueError("a pretrained backbone has its own shape and vocabulary: remove `scratch` or `backbone`")
        return self


class Source(TableSource):
    head: str = "qa"
    """`qa`, `mlm`, `classify`, `match` or a name under `task.heads`. Sources that name one head share it."""
