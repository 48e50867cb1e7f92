"""The task interface. The engine owns time; a task owns the maths.

In `prepare`:   reader -> survey -> fit -> encode -> lengths
In a step:      collate -> count -> loss
In evaluation:  collate -> evaluate -> metrics
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, default_collate

from rayjobs import seeding, settings
from rayjobs.data import sources
from rayjobs.data.blocks import Block, SourceT
from rayjobs.data.files import Files
from rayjobs.data.readers.base import Reader
from rayjobs.data.readers.text import TextLines
from rayjobs.data.records import Encoded, Records, is_list
from rayjobs.data.sources import Paths, Split
from rayjobs.errors import UserError

SettingsT = TypeVar("SettingsT", bound=settings.Settings)
Mode = Literal["min", "max"]


@dataclass(frozen=True)
class Phase:
    """A stretch of a run with its own schedule, best score and patience. The next starts from its best weights."""

    name: str = "train"
    share: float = 1.0
    """Its weight in the split of the run's steps."""
    turns: tuple[str, ...] = ("main",)
    """The optimiser of each step, by its name in `Task.parameters`, in a cycle."""
    metric: str | None = None
    """The score of this phase, if not the task's. `train.metric` overrides the last phase's."""
    lr_scale: float = 1.0


@dataclass
class Lane(Generic[SourceT]):
    """One micro-batch's place in the run. Torch's, NumPy's and Python's global generators are seeded for it too."""

    source: SourceT
    split: Split
    rng: np.random.Generator
    """Keyed by (seed, step, lane) in training, and the same in every evaluation."""
    step: int = 0
    """From 1 in training. In evaluation, the steps that the weights have had."""
    knobs: Mapping[str, float] = field(default_factory=dict)
    """The curriculum's values. A knob that the config leaves alone is absent, as are all in evaluation."""
    phase: str = "train"
    turn: str = "main"
    """The optimiser that this step moves."""
    final: bool = False
    """True under `rayjobs eval`, false during training: for metrics too costly to take at every evaluation."""
    logged: dict[str, tuple[Tensor | float, float]] = field(default_factory=dict)

    def log(self, name: str, total: Tensor | float, count: float) -> None:
        """From `loss`, add to a mean that is written with the step's metrics."""
        self.logged[name] = (total.detach() if isinstance(total, Tensor) else total, count)


class Task(Generic[SettingsT, SourceT]):
    """Subclass this, and write `encode` (or `dataset`), `build_model` and `loss`. The rest has defaults.

    Every worker builds its own task. Whatever training changes belongs in the model, as a parameter or a buffer.
    """

    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    """The keys under `task`."""
    Source: ClassVar[type[sources.Source]] = sources.Source
    """The keys under each source."""

    knobs: tuple[str, ...] = ()
    """The names that `curriculum` may turn."""
    metric: str = "loss"
    """The default score, among the main source's metrics."""
    modes: Mapping[str, Mode] = {}
    """Which way is better, for metrics beyond the usual (loss, perplexity, error, accuracy, f1, bleu and so on)."""
    init_part: str | None = None
    """The submodule that `init_from` loads when the config names none. By default, the whole model."""

    def __init__(self, settings: SettingsT, sources: Mapping[str, SourceT]) -> None:
        self.settings = settings
        self.sources = sources
        self.state: dict[str, Any] = {}
        """What `fit` returned. It is set before `encode` or anything later is called, and kept with the weights."""
        self._datasets: dict[tuple[str, Split], Any] = {}

    # Preparing records

    def paths(self, source: SourceT, split: Split) -> Paths | None:
        """Where a split is. Override it to draw several splits from the same files."""
        return getattr(source, split)

    def reader(self, files: Files, source: SourceT, split: Split) -> Reader:
        return TextLines(files.all())

    def dataset(self, source: SourceT, split: Split) -> Any:
        """A map-style `torch` Dataset to use in place of files and `encode`, or None."""
        return None

    def opened_dataset(self, source: SourceT, split: Split) -> Any:
        """`dataset`, made once and always under one seed, so that a random split is the same in every process."""
        if (source.name, split) not in self._datasets:
            with seeding.aside(0):
                found = self.dataset(source, split)
            if found is not None and (isinstance(found, IterableDataset) or not _is_map_style(found)):
                raise UserError(
                    f"{type(self).__name__} gave a {type(found).__name__} for sources.{source.name}.{split}. "
                    "Give a Dataset with `__len__` and `__getitem__`; rayjobs does the shuffling and batching."
                )
            self._datasets[source.name, split] = found
        return self._datasets[source.name, split]

    def encoding(self) -> Any:
        """The settings that reading, fitting and encoding depend on. Runs that agree on them share prepared data."""
        return self.settings.model_dump(mode="json")

    @property
    def survey_mb(self) -> float | None:
        """About how much of each source `survey` sees, spread over its files. By default, all of it."""
        return None

    def survey(self, block: Block[SourceT]) -> Counter[Any] | None:
        """Counts or sums over a block of training records, for `fit`. None, for a source's first block, skips it."""
        return None

    def fit(self, counts: Mapping[str, Counter[Any]]) -> dict[str, Any]:
        """The task's state, as JSON data, from each source's summed surveys: a vocabulary, classes, statistics."""
        return {}

    def inherit(self, fitted: dict[str, Any], parent: dict[str, Any]) -> dict[str, Any]:
        """The state to use under `init_from`. By default the parent's wins, since its weights depend on it."""
        return fitted | parent

    def encode(self, block: Block[SourceT]) -> Encoded:
        """Encoded records, any number per row. Report what is left out with `block.skip`, `cut` or `malformed`."""
        return block.rows

    def lengths(self, records: Records, source: SourceT) -> np.ndarray:
        """Each record's size in tokens, for sorting and batching. By default, the length of its first list."""
        lists = [column.name for column in records.table.schema if is_list(column.type)]
        return records.lengths(lists[0]) if lists else np.ones(len(records), np.int64)

    # Training

    def build_model(self) -> nn.Module:
        """The network, on the CPU. It is also called to load saved weights, so it reads and downloads nothing."""
        raise UserError(f"{type(self).__name__} needs a method `build_model(self)` that returns its nn.Module.")

    def initialize(self, model: Any) -> None:
        """Load pretrained weights. Called at the start of a run, before `init_from`, and never on resume."""

    def parameters(self, model: Any) -> Mapping[str, Iterable[nn.Parameter]]:
        """What each optimiser moves, by name. They may overlap. Frozen parameters are left out."""
        return {"main": model.parameters()}

    def phases(self) -> list[Phase]:
        return [Phase()]

    def enter_phase(self, model: Any, phase: str) -> None:
        """Called once, on every worker, before a phase's first step. It may change weights and buffers."""

    def snap(self, knob: str, value: float, amplitude: float | None) -> float:
        """The value that a knob takes when its curve is at `value`. Only a triangle has an `amplitude`."""
        return value

    def collate(self, records: Records, lane: Lane[SourceT]) -> Any:
        """A batch from one or more records. Tensors in it, also within dicts, lists and tuples, go to the device."""
        if not records.table.num_columns:
            dataset = self.opened_dataset(lane.source, lane.split)
            return default_collate([dataset[number] for number in records.numbers.tolist()])
        batch: dict[str, Any] = {}
        for column in records.table.schema:
            if pa.types.is_string(column.type):
                batch[column.name] = records.values(column.name)
            else:
                read = records.padded if is_list(column.type) else records.array
                batch[column.name] = torch.from_numpy(read(column.name))
        return batch

    def count(self, records: Records, batch: Any) -> float:
        """What the loss is a sum over. The engine divides by this, added over all lanes; a lane with 0 is not run."""
        return len(records)

    def loss(self, model: Any, batch: Any, lane: Lane[SourceT]) -> Tensor:
        """The batch's loss as a sum, not a mean."""
        raise UserError(f"{type(self).__name__} needs a method `loss(self, model, batch, lane)` that returns a sum.")

    # Using a model. These run in eval mode, without gradients.

    def evaluate(self, model: Any, batch: Any, lane: Lane[SourceT]) -> Mapping[str, Any]:
        """A batch's totals. Numbers, tensors and arrays are added up over the split, and lists are joined."""
        return {"loss": self.loss(model, batch, lane)}

    def metrics(self, totals: dict[str, Any], source: SourceT) -> Mapping[str, Any]:
        """A split's metrics, as JSON data, from its totals. Those also hold `count`. By default, means."""
        count = totals["count"]
        return {name: total if name == "count" else total / count for name, total in totals.items()}

    def predict(self, model: Any, block: Block[SourceT]) -> list[Any]:
        """One JSON value per row of the block."""
        raise UserError(f"{type(self).__name__} cannot predict. Give it a `predict` method.")

    def export(self, model: Any, folder: Path) -> None:
        """Write files for other libraries, such as a tokeniser. Weights, state and config are added afterwards."""


def _is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def to_device(batch: Any, device: torch.device) -> Any:
    """A batch with its tensors on `device`."""
    if device.type == "cpu":
        return batch

    def move(tensor: Tensor) -> Tensor:
        # From pinned memory the copy is queued, so the host goes on to the next batch while the device computes.
        pinnable = device.type == "cuda" and tensor.is_cpu and not tensor.is_sparse
        return (tensor.contiguous().pin_memory() if pinnable else tensor).to(device, non_blocking=True)

    return torch.utils._pytree.tree_map_only(Tensor, move, batch)
