"""A ready task for the usual case: a model, a loss function, and pairs of an input and a target."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import default_collate

from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.readers.arrays import Arrays
from rayjobs.data.readers.base import Reader
from rayjobs.data.records import Encoded, Records
from rayjobs.data.sources import Source, Split
from rayjobs.errors import UserError, users_frames
from rayjobs.task import Lane, SettingsT, Task, device_of, to_device

PREDICT_RECORDS = 64
_PREPARING = ("paths", "reader", "survey", "fit", "encode", "lengths")
"""A subclass that changes none of these prepares the same records whatever its settings."""
_OVER_CLASSES = {functional.cross_entropy: nn.CrossEntropyLoss, functional.nll_loss: nn.NLLLoss}
_THRESHOLDS = {nn.BCEWithLogitsLoss: 0.0, nn.BCELoss: 0.5}
_MODULES: dict[Any, Callable[[], nn.Module]] = {
    **_OVER_CLASSES,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.binary_cross_entropy: nn.BCELoss,
}


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"


def _is_labels(y: Any) -> bool:
    """One class number a record. With more dimensions, only torch's own losses tell which holds the classes."""
    return isinstance(y, Tensor) and y.ndim == 1 and not y.is_floating_point()


class Supervised(Task[SettingsT, Source]):
    """Set `criterion`, and `model` or `build_model`. Records are the `(x, y)` items of `datasets` or `dataset`, or the
    rows of NumPy files that a source names as `{x: FILES, y: FILES}`."""

    model: nn.Module | None = None
    """Each run trains a copy of it. Write `build_model` instead where settings or the seed are to shape the network."""
    criterion: Any = None
    """`criterion(model(x), y)` is the batch's mean loss. One of torch's loss modules may have any `reduction`."""
    datasets: Mapping[str, Any] = {}
    """Map-style Datasets by split: `train`, `valid` and `test`."""

    def __init__(self, settings: SettingsT, sources: Mapping[str, Source]) -> None:
        super().__init__(settings, sources)
        self._name = name = type(self).__name__
        if self.criterion is None or isinstance(self.criterion, type) or isinstance(self.loss, nn.Module):
            raise UserError(f"{name} needs its loss function as `criterion`: criterion = nn.CrossEntropyLoss()")
        if not isinstance(self.datasets, Mapping) or self.datasets.keys() - {"train", "valid", "test"}:
            raise UserError(f"{name}.datasets is a dict whose keys are among train, valid and test.")
        if self.datasets and len(sources) > 1:
            raise UserError(f"{name}.datasets is one source. For several, write `dataset(self, source, split)`.")
        function = getattr(self.criterion, "__func__", None)
        if function and not function.__qualname__.endswith(".criterion"):  # a plain function, which Python has bound
            self.criterion = _MODULES[function]() if function in _MODULES else function
        if isinstance(self.criterion, nn.Module):
            if list(self.criterion.parameters()):
                raise UserError(f"{name}.criterion has parameters, which would not train. Put them in the model.")
            self.criterion = copy.deepcopy(self.criterion)
        self._over_classes = isinstance(self.criterion, tuple(_OVER_CLASSES.values()))
        self._threshold = _THRESHOLDS.get(type(self.criterion))
        self._classifies = self._over_classes or self._threshold is not None
        if self._classifies and not any("metric" in vars(each) for each in type(self).__mro__ if each is not Task):
            self.metric = "accuracy"

    def augment(self, x: Any, lane: Lane[Source]) -> Any:
        """A training batch's inputs as the model is to see them: the place for `lane.knobs` and random changes."""
        return x

    def dataset(self, source: Source, split: Split) -> Any:
        return self.datasets.get(split)

    def reader(self, files: Files, source: Source, split: Split) -> Reader:
        return Arrays(
            {"x": files.all()} if split == "predict" else dict(zip("xy", files.by_side("x", "y"), strict=True))
        )

    def encoding(self) -> Any:
        own = any(getattr(type(self), name) is not getattr(Supervised, name) for name in _PREPARING)
        return super().encoding() if own else None

    def encode(self, block: Block[Source]) -> Encoded:
        return {field: np.stack([row[field] for row in block.rows]) for field in block.rows[0]}

    def build_model(self) -> nn.Module:
        if not isinstance(self.model, nn.Module):
            raise UserError(f"{self._name} needs a network: set `model = Network()`, or write `build_model`.")
        return copy.deepcopy(self.model)

    def collate(self, records: Records, lane: Lane[Source]) -> Any:
        batch = super().collate(records, lane)
        if isinstance(batch, Mapping) and batch.keys() == {"x", "y"}:
            return batch["x"], batch["y"]
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise UserError(
                f"sources.{lane.source.name}: {self._name} needs each item to be a pair (input, target). "
                "Return that from the Dataset, or subclass rayjobs.Task."
            )
        return tuple(batch)

    def count(self, records: Records, batch: Any) -> float:
        y, weights = batch[1], getattr(self.criterion, "weight", None)
        if self._over_classes and weights is not None and not y.is_floating_point():
            labels = y[y != self.criterion.ignore_index]
            if len(unknown := labels[(labels < 0) | (labels >= len(weights))]):
                raise UserError(
                    f"{self._name}.criterion has no weight for label {int(unknown[0])}. Count labels from 0."
                )
        return float(self._weight(y, len(records)))

    def _weight(self, y: Any, records: int) -> Tensor | int:
        """What the criterion's mean divides by, so that lanes add up to the mean over the whole step. It stays on
        `y`'s device, so that a step does not wait for it."""
        if not self._over_classes or y.is_floating_point():
            return records
        counted, weights = y != self.criterion.ignore_index, self.criterion.weight
        return (counted if weights is None else weights.to(y.device)[y.long() * counted] * counted).sum()

    def _outputs(self, model: nn.Module, x: Any) -> Any:
        try:
            return model(x)
        except (RuntimeError, TypeError, ValueError) as error:
            if users_frames(error) or isinstance(error, torch.OutOfMemoryError):  # their own line says more
                raise
            raise UserError(
                f"{self._name}'s model cannot take a batch of {_described(x)}: {error}. Change it or its inputs."
            ) from None

    def _total(self, outputs: Any, y: Any) -> Tensor:
        given = f"{self._name}.criterion got outputs of {_described(outputs)} and targets of {_described(y)}"
        both = isinstance(outputs, Tensor) and isinstance(y, Tensor)
        if (
            both
            and outputs.shape != y.shape
            and outputs.squeeze().shape == y.squeeze().shape
            and not self._over_classes
        ):
            raise UserError(f"{given}, which would broadcast. Give them one shape.")
        if isinstance(self.criterion, nn.Module):
            self.criterion.to(y.device if isinstance(y, Tensor) else None)
        try:
            loss = self.criterion(outputs, y)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            if users_frames(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise UserError(f"{given}: {str(error).rstrip('.')}. Change the last layer or the targets.") from None
        weight = self._weight(y, len(y if isinstance(y, Tensor) else torch.utils._pytree.tree_leaves(y)[0]))
        if loss.ndim or getattr(self.criterion, "reduction", None) == "sum":
            return loss.sum()
        return (loss * weight).where(weight != 0, 0) if isinstance(weight, Tensor) else loss * weight

    def loss(self, model: Any, batch: Any, lane: Lane[Source]) -> Tensor:
        x, y = batch
        if lane.split == "train" and (x := self.augment(x, lane)) is None:
            raise UserError(f"{self._name}.augment returned nothing. End it with `return x`.")
        return self._total(self._outputs(model, x), y)

    def _labels(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1) if self._threshold is None else (outputs > self._threshold).long()

    def evaluate(self, model: Any, batch: Any, lane: Lane[Source]) -> Mapping[str, Any]:
        x, y = batch
        outputs = self._outputs(model, x)
        totals = {"loss": self._total(outputs, y)}
        if self._threshold is not None:
            y = (y > 0.5).long()
        elif self._over_classes and y.is_floating_point():
            y = y.argmax(1)
        elif not self._over_classes and not (_is_labels(y) and getattr(outputs, "ndim", 0) == 2):
            return totals
        labelled = y != getattr(self.criterion, "ignore_index", -100)
        return totals | {"right": (self._labels(outputs) == y).sum(), "labelled": labelled.sum()}

    def metrics(self, totals: dict[str, Any], source: Source) -> Mapping[str, Any]:
        means = super().metrics({key: each for key, each in totals.items() if key not in ("right", "labelled")}, source)
        return {"accuracy": totals["right"] / totals["labelled"], **means} if "right" in totals else means

    def predict(self, model: Any, block: Block[Source]) -> list[Any]:
        """A classifier's label, or else the model's output."""
        if "x" not in block.rows[0]:
            raise UserError(f"{self._name} predicts from a .npy file, or from records such as {{'x': input}}.")
        inputs = [row["x"] for row in block.rows]
        results: list[Any] = []
        if isinstance(inputs[0], np.ndarray | np.generic | list):  # in the types that training had
            inputs = list(torch.from_numpy(Records.of({"x": np.stack(inputs)}).array("x")))
        for first in range(0, len(inputs), PREDICT_RECORDS):
            x = to_device(default_collate(inputs[first : first + PREDICT_RECORDS]), device_of(model))
            outputs = self._outputs(model, x)
            results += (self._labels(outputs) if self._classifies else outputs).tolist()
        return results
