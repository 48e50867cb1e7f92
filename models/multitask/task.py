"""The `multitask` task. It owns the backbone and the tokeniser, and hands each source's records to its head."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.readers.base import Reader
from rayjobs.data.records import Encoded, Records
from rayjobs.data.sources import Split
from rayjobs.errors import UserError, suggest
from rayjobs.models.multitask import pretrained
from rayjobs.models.multitask.bert import Bert, is_plain_bert, scratch_config
from rayjobs.models.multitask.export import export_head
from rayjobs.models.multitask.heads.base import Batch, Head
from rayjobs.models.multitask.heads.classify import Classify, Match
from rayjobs.models.multitask.heads.mlm import MaskedLM
from rayjobs.models.multitask.heads.qa import QuestionAnswering
from rayjobs.models.multitask.network import Network
from rayjobs.models.multitask.settings import Settings as MultiSettings
from rayjobs.models.multitask.settings import Source as MultiSource
from rayjobs.models.multitask.tokens import Pieces, count_words, wordpiece
from rayjobs.task import Lane, Task

KINDS: dict[str, type[Head]] = {"qa": QuestionAnswering, "mlm": MaskedLM, "classify": Classify, "match": Match}


class MultiTask(Task[MultiSettings, MultiSource]):
    """Its state holds the backbone's `config` (None from scratch), its tokeniser, and what the `heads` fitted."""

    Settings = MultiSettings
    Source = MultiSource

    def __init__(self, settings: MultiSettings, sources: Mapping[str, MultiSource]) -> None:
        super().__init__(settings, sources)
        known = KINDS | {name: KINDS[head.type] for name, head in settings.heads.items()}
        for key, source in sources.items():
            if source.head not in known:
                raise UserError(f"sources.{key}.head: task.heads has no '{source.head}'. {suggest(source.head, known)}")
            if hasattr(nn.ModuleDict(), source.head):
                raise UserError(f"task.heads: torch keeps the name '{source.head}' for itself. Choose another.")
            for field in source.columns:
                if field not in (fields := known[source.head].fields):
                    raise UserError(
                        f"sources.{key}.columns: the head '{source.head}' reads no '{field}'. {suggest(field, fields)}"
                    )
        self.kinds = {source.head: known[source.head] for source in sources.values()}
        """The heads in use, the main source's first."""
        self.metric = next(iter(self.kinds.values())).metric
        self.modes = {"exact_match": "max"}

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.state)

    @cached_property
    def heads(self) -> dict[str, Head]:
        if self.settings.max_length > (most := self.state["positions"]):
            raise UserError(f"task.max_length is {self.settings.max_length}. Lower it to the backbone's {most}.")
        fitted = self.state["heads"]
        return {name: kind(name, self.settings, self.pieces, fitted[name]) for name, kind in self.kinds.items()}

    # Preparing records

    def reader(self, files: Files, source: MultiSource, split: Split) -> Reader:
        return self.kinds[source.head].reader(files.all(), source, labelled=split != "predict")

    def encoding(self) -> Any:
        keys: dict[str, Any] = dict.fromkeys(("backbone", "heads", "max_length", "question_length", "stride"), True)
        return self.settings.model_dump(mode="json", include=keys | {"scratch": {"vocab_size", "vocab", "lower"}})

    def survey(self, block: Block[MultiSource]) -> Counter[Any]:
        kind = self.kinds[block.source.head]
        counts = Counter({("head", key): count for key, count in kind.survey(block).items()})
        if not self.settings.backbone and not self.settings.scratch.vocab:
            # A passage counts once, however many questions follow it.
            for field in kind.texts:
                texts = (text for text, _ in groupby(row.get(field, "") for row in block.rows))
                counts.update({("word", word): n for word, n in count_words(texts, self.settings.scratch).items()})
        return counts

    def fit(self, counts: Mapping[str, Counter[Any]]) -> dict[str, Any]:
        words: Counter[str] = Counter()
        by_head: dict[str, Counter[str]] = {name: Counter() for name in self.kinds}
        for source, surveyed in counts.items():
            for (what, key), count in surveyed.items():
                (words if what == "word" else by_head[self.sources[source].head])[key] += count
        heads = {name: kind.fit(name, by_head[name], self.settings) for name, kind in self.kinds.items()}
        if self.settings.backbone:
            return pretrained.describe(self.settings.backbone) | {"heads": heads}
        state = {"config": None, "positions": max(self.settings.max_length, 512), "heads": heads}
        return wordpiece(words, self.settings.scratch) | state

    def inherit(self, fitted: dict[str, Any], parent: dict[str, Any]) -> dict[str, Any]:
        """The parent's backbone and tokeniser. A head keeps the parent's classes where those cover its own."""
        if "heads" not in parent:
            raise UserError("init_from names a run of another workload. It needs a multitask run.")
        if fitted["config"] and any(fitted[key] != parent[key] for key in ("config", "tokenizer")):
            raise UserError("the run in init_from brings its own backbone, which is not task.backbone. Remove one.")
        heads = dict(fitted["heads"])
        for name, theirs in parent["heads"].items():
            if "classes" in heads.get(name, {}) and set(heads[name]["classes"]) <= set(theirs.get("classes", ())):
                heads[name] = theirs
        return parent | {"heads": heads}

    def encode(self, block: Block[MultiSource]) -> Encoded:
        return self.heads[block.source.head].encode(block)

    def lengths(self, records: Records, source: MultiSource) -> np.ndarray:
        return self.heads[source.head].lengths(records)

    # Training

    def build_model(self) -> Network:
        state, rate = self.state, self.settings.dropout
        pieces = self.pieces
        config = state["config"] or scratch_config(self.settings.scratch, pieces.size, state["positions"], pieces.pad)
        if rate is not None:
            config = config | {
                key: rate for key, old in config.items() if "dropout" in key and type(old) in (int, float)
            }
        outputs = {name: head.output() for name, head in self.heads.items()}
        return Bert(config, outputs) if is_plain_bert(config) else pretrained.AnyEncoder(config, outputs)

    def initialize(self, model: Network) -> None:
        if self.settings.backbone:
            pretrained.load_weights(model, self.settings.backbone)

    def collate(self, records: Records, lane: Lane[MultiSource]) -> Batch:
        head = lane.source.head
        return {"head": head} | self.heads[head].collate(records, lane)

    def count(self, records: Records, batch: Batch) -> float:
        return self.heads[batch["head"]].count(records, batch)

    def loss(self, model: Network, batch: Batch, lane: Lane[MultiSource]) -> Tensor:
        return self.heads[lane.source.head].loss(model, batch)

    # Using a model

    def evaluate(self, model: Network, batch: Batch, lane: Lane[MultiSource]) -> Mapping[str, Any]:
        return self.heads[lane.source.head].evaluate(model, batch)

    def metrics(self, totals: dict[str, Any], source: MultiSource) -> Mapping[str, Any]:
        return self.heads[source.head].metrics(totals)

    def predict(self, model: Network, block: Block[MultiSource]) -> list[Any]:
        return self.heads[block.source.head].predict(model, block)

    def export(self, model: Network, folder: Path) -> None:
        for index, head in enumerate(self.heads):
            export_head(model, head, self.state, folder / "heads" / head if index else folder)


TASK = MultiTask
