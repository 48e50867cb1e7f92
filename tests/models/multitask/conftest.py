from collections import Counter

import numpy as np
import pytest
import torch

from rayjobs.data.blocks import Block, Notes, good_rows
from rayjobs.data.files import Files
from rayjobs.data.records import Records
from rayjobs.models.multitask.settings import Settings, Source
from rayjobs.models.multitask.task import MultiTask
from rayjobs.task import Lane


class Bench:
    """A task fitted on some files, without the engine. Each source is named after its head."""

    def __init__(self, files, source=None, **settings):
        if "backbone" not in settings:
            settings["scratch"] = {"width": 16, "layers": 2} | settings.get("scratch", {})
        self.sources = {head: Source(name=head, head=head, **(source or {})) for head in files}
        self.task = MultiTask(Settings(**settings), self.sources)
        self.files = files
        self.task.state = self.task.fit({head: Counter(self.task.survey(self.block(head))) for head in files})

    def block(self, head, split="train"):
        source, notes = self.sources[head], Notes()
        reader = self.task.reader(Files(str(self.files[head]), head), source, split)
        (piece,) = reader.pieces()
        lines, rows = zip(*good_rows(reader.read(piece), piece, source, notes), strict=True)
        return Block(source, split, list(rows), list(lines), piece, notes)

    def records(self, head, split="train"):
        block = self.block(head, split)
        records = Records.of(self.task.encode(block))
        self.notes = {
            reason: [(line, detail) for _, line, detail in found] for (_, reason), found in block.notes.examples.items()
        }
        return records

    def lane(self, head, split="train", seed=0):
        return Lane(self.sources[head], split, np.random.default_rng(seed))

    def model(self):
        torch.manual_seed(0)
        model = self.task.build_model()
        self.task.initialize(model)
        return model.eval()

    @torch.no_grad()
    def metrics(self, model, head, size):
        records, lane, totals = self.records(head, "valid"), self.lane(head, "valid", seed=size), Counter()
        for start in range(0, len(records), size):
            part = records.take(np.arange(start, min(start + size, len(records))))
            batch = self.task.collate(part, lane)
            totals.update({name: float(value) for name, value in self.task.evaluate(model, batch, lane).items()})
            totals["count"] += self.task.count(part, batch)
        return self.task.metrics(dict(totals), self.sources[head])


@pytest.fixture
def bench():
    return Bench


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The starter's validation files, by head."""
    from rayjobs.models.multitask.starter import write_data

    write_data(folder := tmp_path_factory.mktemp("multitask"))
    names = {"qa": "questions.valid.json", "mlm": "text.valid.txt", "match": "pairs.valid.tsv"}
    return {head: folder / "data" / name for head, name in names.items()}
