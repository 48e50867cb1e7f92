"""What the heads need of a backbone, whoever implements it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rayjobs.models.multitask.tokens import Tokens


class Output(NamedTuple):
    """What a head computes."""

    task: str
    """By the name that `transformers` has for it: `QuestionAnswering`, `MaskedLM` or `SequenceClassification`."""
    classes: Sequence[str] = ()

    def config(self) -> dict[str, Any]:
        """What it changes in the backbone's config. A span's start and end count as two labels there."""
        names = self.classes or ("LABEL_0", "LABEL_1")
        return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


class Network(nn.Module, ABC):
    """A `backbone` and its `heads`. A call runs one head, so the others get no gradient."""

    def __init__(self, config: dict[str, Any], outputs: Mapping[str, Output]) -> None:
        super().__init__()
        self.config, self.outputs = config, outputs

    @abstractmethod
    def forward(self, tokens: Tokens, head: str, selected: Tensor | None = None) -> Tensor:
        """Logits: [rows, length, 2] for spans, [rows, classes], or [selected, vocabulary] at the `selected` tokens."""

    def masked_loss(self, tokens: Tokens, head: str, selected: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self(tokens, head, selected).float(), targets, reduction="sum")

    @abstractmethod
    def as_transformers(self, head: str) -> tuple[str, dict[str, Tensor]]:
        """The `transformers` class of the backbone with one head, and views of our weights under its names."""
