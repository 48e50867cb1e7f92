"""Scoring each record of a split once, with the same result on any number of workers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayjobs.config.schema import Config
from rayjobs.data.batching import by_length
from rayjobs.data.randomness import key_of
from rayjobs.data.records import Records
from rayjobs.data.sources import Batch, Split
from rayjobs.data.store import Store, in_file_order, load_whole
from rayjobs.engine.device import autocast, compute_type
from rayjobs.engine.group import Group
from rayjobs.seeding import seed_everything
from rayjobs.task import Lane, Task, to_device

STRETCH_BLOCKS = 16


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value.long()).numpy()
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


@dataclass
class Evaluator:
    config: Config
    task: Task[Any, Any]
    model: nn.Module
    group: Group
    most_batches: int | None = None
    """Per source and worker, for a trial run."""

    def run(
        self, stores: Mapping[str, Store], split: Split, step: int, phase: str, *, final: bool = False
    ) -> dict[str, Any]:
        """The main source's metrics by name and, where there are others, every source's as `SOURCE/NAME`."""
        self.model.eval()
        metrics = {}
        for name, store in stores.items():
            source = self.config.sources[name]
            found = self._metrics(store, Lane(source, split, np.random.default_rng(0), step, phase=phase, final=final))
            if source is self.config.main:
                metrics.update(found)
            if len(self.config.sources) > 1:
                metrics.update({f"{name}/{key}": value for key, value in found.items()})
        return metrics

    @torch.no_grad()
    def _metrics(self, store: Store, lane: Lane[Any]) -> dict[str, Any]:
        device, results = self.group.device, []
        for place, records in islice(
            self._batches(store, self.config.batch.overlaid(lane.source.batch)), self.most_batches
        ):
            # Not keyed by the seed or the step, so that every evaluation of every trial sees the same draws.
            key = key_of("evaluation", *place)
            seed_everything(key, device)
            lane.rng = np.random.default_rng(key)
            batch = self.task.collate(records, lane)
            count = self.task.count(records, batch)
            with autocast(device, compute_type(self.config.train.precision, device)):
                found = {"count": count, **self.task.evaluate(self.model, to_device(batch, device), lane)}
            results.append((place, {name: _on_host(value) for name, value in found.items()}))
        totals: dict[str, Any] = {}
        for _, found in sorted(
            (each for theirs in self.group.share(results) for each in theirs), key=lambda each: each[0]
        ):
            for name, value in found.items():
                if isinstance(value, list):
                    totals.setdefault(name, []).extend(value)
                else:
                    totals[name] = totals[name] + value if name in totals else value
        return {name: _as_json(value) for name, value in self.task.metrics(totals, lane.source).items()}

    def _batches(self, store: Store, batch: Batch) -> Iterator[tuple[tuple[int, int], Records]]:
        """This worker's batches, each with its place among all."""
        size, rank, workers = batch.eval_size or -(-batch.size // batch.lanes), self.group.rank, self.group.size
        if store.bytes <= self.config.data.memory_mb * 2**20:
            records, lengths = load_whole(store)
            for index, rows in list(enumerate(by_length(lengths, size, batch.unit)))[rank::workers]:
                yield (0, index), records.take(rows)
            return
        for first in range(0, store.blocks, STRETCH_BLOCKS)[rank::workers]:
            refs = map(store.block, range(first, min(first + STRETCH_BLOCKS, store.blocks)))
            records, lengths = in_file_order((ref, ref.read()) for ref in refs)
            for index, rows in enumerate(by_length(lengths, size, batch.unit)):
                yield (first, index), records.take(rows)
