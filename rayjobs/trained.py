"""Using a trained model: evaluation, prediction and export, with no Ray."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rayjobs import checkpoints, locating, runs, storage, workloads
from rayjobs.checkpoints import Checkpoint
from rayjobs.config.loading import Overrides
from rayjobs.data.blocks import Block, Notes, good_rows, in_blocks
from rayjobs.data.files import Files
from rayjobs.data.readers.base import Item, Malformed, Piece, Skipped
from rayjobs.data.sources import Source, Split
from rayjobs.data.store import Store
from rayjobs.engine.device import autocast, compute_type, keep_freed_memory, local_device
from rayjobs.engine.evaluation import Evaluator
from rayjobs.engine.group import Group
from rayjobs.engine.guards import new_model
from rayjobs.engine.history import finite
from rayjobs.engine.products import fast_products
from rayjobs.engine.weights import deserialise, load_part
from rayjobs.errors import UserError, suggest
from rayjobs.preparation import Preparation
from rayjobs.redaction import printable
from rayjobs.seeding import seed_everything


class Trained:
    """A run's model, in eval mode, with its task and config."""

    def __init__(self, located: locating.Located, overrides: Overrides = ()) -> None:
        self.config = located.config(overrides)
        self.checkpoint = Checkpoint.open(located.checkpoint)
        self._validated_on = {} if overrides else (runs.read_experiment(located.run) or {}).get("valid", {})
        self.task = workloads.make_task(self.config, runs.read_state(located.run))
        self.device = local_device(None)
        self.model = new_model(self.task)
        load_part(self.model, deserialise(self.checkpoint.weights()), None, located.checkpoint)
        self.model.to(self.device).eval()
        keep_freed_memory()

    @property
    def step(self) -> int:
        return int(self.checkpoint.contents["progress"]["step"])

    def evaluate(self, split: Split = "valid") -> dict[str, Any]:
        """The metrics on `valid` or `test`. Nothing is written to the run or its cache, which may be someone else's."""
        with tempfile.TemporaryDirectory() as scratch:
            # The run's own records, where the cache still has them: a job's data files may be out of reach.
            cached = {name: Store.open(f"{self.config.cache}/{folder}") for name, folder in self._validated_on.items()}
            stores = {name: store for name, store in cached.items() if store}
            if split != "valid" or not stores or len(stores) < len(cached):
                stores = Preparation(self.config, scratch).stores(split, self.task.state)
            if not stores:
                example = f"sources.{self.config.main.name}.{split}=FILE"
                raise UserError(f"no source has {split} records. Name some: {example}")
            evaluator = Evaluator(self.config, self.task, self.model, Group(self.device))
            phase = self.checkpoint.contents["progress"]["phase"]
            with fast_products(self.device):
                return finite(evaluator.run(stores, split, self.step, phase, final=True))

    def predict(self, records: str | os.PathLike[str] | Iterable[Any], source: str | None = None) -> list[Any]:
        """One result per record of a file, or per given record: a dict of its fields, a line of text or an input."""
        if isinstance(records, str | os.PathLike):
            return list(self.predict_file(os.fspath(records), source))
        rows = [
            dict(each) if isinstance(each, Mapping) else {"text" if isinstance(each, str) else "x": each}
            for each in records
        ]
        return self._predict(Block(self._source(source), "predict", rows)) if rows else []

    def predict_file(self, file: str, source: str | None = None) -> Iterator[Any]:
        """One result per record, in the file's order. A blank or skipped one gives `{"skipped": reason}`."""
        chosen = self._source(source)
        reader = self.task.reader(Files(file, "predict"), chosen, "predict")
        for piece in reader.pieces():
            yield from self._predict_piece(reader.read(piece), piece, chosen)

    def _predict_piece(self, items: Iterator[Item], piece: Piece, source: Source) -> Iterator[Any]:
        waiting: list[str | None] = []

        def noted() -> Iterator[Item]:
            for line, item in items:
                waiting.append(
                    item.reason if isinstance(item, Skipped) else item.problem if isinstance(item, Malformed) else None
                )
                yield line, item

        for block in in_blocks(good_rows(noted(), piece, source, Notes()), piece, source, "predict", Notes()):
            results = iter(self._predict(block))
            yield from ({"skipped": reason} if reason else next(results) for reason in waiting)
            waiting.clear()
        yield from ({"skipped": reason} for reason in waiting)

    @torch.no_grad()
    def _predict(self, block: Block[Any]) -> list[Any]:
        seed_everything(self.config.seed, self.device)
        with fast_products(self.device), autocast(self.device, compute_type(self.config.train.precision, self.device)):
            results = self.task.predict(self.model, block)
        if len(results) != len(block.rows):
            raise UserError(
                f"{type(self.task).__name__}.predict gave {len(results)} results for {len(block.rows)} rows."
            )
        for (kind, reason), count in block.notes.counts.items():
            print(printable(f"{block.piece.file}: {count:,} {kind}, {reason}"), file=sys.stderr)
        return finite(list(results))

    def _source(self, name: str | None) -> Source:
        if name is not None and name not in self.config.sources:
            raise UserError(f"there is no source '{name}'. {suggest(name, self.config.sources)}")
        return self.config.sources[name] if name else self.config.main

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights, the task's state and files, and the config to a new folder, which `load` also opens."""
        folder = storage.absolute(folder)
        if storage.info(folder).is_file or storage.listing(folder):
            raise UserError(f"{folder} is not an empty folder. Name a new one.")
        try:
            storage.write_json(f"{folder}/{runs.EXPERIMENT}", {"state": self.task.state})
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror or error}. Name another folder.") from None
        with tempfile.TemporaryDirectory() as scratch:
            self.task.export(self.model, Path(scratch))
            own = [name for name, entry in storage.listing(scratch, recursive=True).items() if entry.is_file]
            for name in own:
                storage.write(f"{folder}/{name}", storage.read(f"{scratch}/{name}"))
        runs.write_config(folder, self.config)
        if ":" in self.config.task.type:
            locating.mark_as_mine(folder)
        progress = {key: self.checkpoint.contents["progress"][key] for key in ("step", "phase")}
        name = "rayjobs.safetensors" if checkpoints.MODEL in own else checkpoints.MODEL
        checkpoints.publish(folder, {name: self.checkpoint.weights()}, {"progress": progress})


def load(run: str | os.PathLike[str], overrides: Overrides = (), *, checkpoint: str | int = "best") -> Trained:
    """The model of a run, a sweep's best trial, a checkpoint or an export. `checkpoint` is best, last or a step."""
    return Trained(locating.locate(run, checkpoint), overrides)
