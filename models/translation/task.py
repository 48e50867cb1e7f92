"""The translation task: label-smoothed likelihood in training, beam search and BLEU afterwards."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayjobs.data import pairs
from rayjobs.data.batching import by_length
from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.readers.base import Reader
from rayjobs.data.readers.pairs import SIDES, PairSource, pair_reader
from rayjobs.data.records import Encoded, Records, ragged
from rayjobs.data.sources import Split
from rayjobs.data.subwords import Subwords
from rayjobs.models.layers.blocks import Memory
from rayjobs.models.layers.output_loss import output_loss, token_scores
from rayjobs.models.translation import bleu
from rayjobs.models.translation.network import Sentences, Translator
from rayjobs.models.translation.settings import Settings, Source
from rayjobs.task import Lane, Task, device_of, to_device

PREDICT_TOKENS = {"cpu": 8_000, "cuda": 64_000}
"""Source tokens times the beam, in one batch of `predict`."""


class Batch(NamedTuple):
    sources: Sentences
    inputs: Sentences
    outputs: Tensor
    """The token that follows each of the inputs, [tokens]."""
    records: Records


class Translation(Task[Settings, PairSource]):
    Settings = Settings
    Source = Source

    @cached_property
    def subwords(self) -> Subwords:
        return Subwords(**self.state["subwords"])

    @cached_property
    def scorer(self) -> bleu.Bleu | None:
        if self.settings.bleu == "never":
            return None
        if self.settings.bleu == "auto" and not bleu.is_installed():
            logging.getLogger(__name__).warning("No BLEU is reported, as sacrebleu is missing: %s", bleu.INSTALL)
            return None
        return bleu.Bleu(self.settings.bleu_tokenizer, lower=self.subwords.lower)

    def reader(self, files: Files, source: PairSource, split: Split) -> Reader:
        return pair_reader(files, source, split)

    def encoding(self) -> Any:
        return self.settings.model_dump(mode="json", include={"subwords", *pairs.PairLimits.model_fields})

    def survey(self, block: Block[PairSource]) -> Counter[Any]:
        return pairs.count_pair_words(block, lower=self.settings.subwords.lower)

    def fit(self, counts: Mapping[str, Counter[Any]]) -> dict[str, Any]:
        return {"subwords": Subwords.fit(pairs.side_counts(counts.values(), *SIDES), self.settings.subwords).state()}

    def encode(self, block: Block[PairSource]) -> Encoded:
        # A score must cover the whole of its split, so only training pairs are limited.
        limits = self.settings if block.split == "train" else None
        # Training pairs keep their text only where some are held out, to be scored later.
        scored = block.split != "train" or bool(block.source.holdout)
        return pairs.encode_pairs(block, self.subwords.encode, self.subwords.encode, limits, keep_text=scored)

    def lengths(self, records: Records, source: PairSource) -> np.ndarray:
        return pairs.pair_lengths(records)

    def build_model(self) -> Translator:
        return Translator(self.settings, len(self.subwords))

    def initialize(self, model: Translator) -> None:
        if self.settings.bleu == "always":
            _ = self.scorer  # a missing sacrebleu should stop the run now, not at its first evaluation

    def collate(self, records: Records, lane: Lane[PairSource]) -> Batch:
        forced = pairs.teacher_forced(records.flat("tgt"), records.lengths("tgt"))
        inputs = Sentences.of(forced.inputs, forced.lengths)
        return Batch(_sources(records), inputs, torch.from_numpy(forced.outputs), records)

    def count(self, records: Records, batch: Batch) -> float:
        return len(batch.outputs)

    def loss(self, model: Translator, batch: Batch, lane: Lane[PairSource]) -> Tensor:
        hidden = model(model.encode(batch.sources), batch.inputs)
        return output_loss(hidden, model.embedding.weight, None, batch.outputs, smoothing=self.settings.smoothing)

    def evaluate(self, model: Translator, batch: Batch, lane: Lane[PairSource]) -> Mapping[str, Any]:
        memory = model.encode(batch.sources)
        losses, hits = token_scores(model(memory, batch.inputs), model.embedding.weight, None, batch.outputs)
        totals: dict[str, Any] = {"loss": losses.sum(), "hits": hits.sum(), "sentences": len(batch.records)}
        if (lane.final or self.settings.bleu != "final") and self.scorer:
            found = self._translate(model, memory, batch.records.lengths("src"))
            texts = [each["translation"] for each in found]
            totals["ngrams"] = self.scorer.counts(texts, batch.records.values("reference"))
            totals["cut"] = sum(each["cut"] for each in found)
        return totals

    def metrics(self, totals: dict[str, Any], source: PairSource) -> Mapping[str, Any]:
        tokens = totals["count"]
        loss = float(totals["loss"] / tokens)
        metrics = {"loss": loss, "perplexity": math.exp(min(loss, 100)), "accuracy": float(totals["hits"] / tokens)}
        if "ngrams" in totals and self.scorer:
            metrics |= self.scorer.metrics(totals["ngrams"]) | {"cut": int(totals["cut"])}
        return metrics | {"tokens": int(tokens), "sentences": int(totals["sentences"])}

    def predict(self, model: Translator, block: Block[PairSource]) -> list[Any]:
        ids, lengths = self.subwords.encode(pairs.source_texts(block))
        records = Records.of({"src": ragged(ids, lengths)}).take(np.flatnonzero(lengths))
        device = device_of(model)
        size = PREDICT_TOKENS.get(device.type, PREDICT_TOKENS["cpu"]) // self.settings.beam
        found: dict[int, dict[str, Any]] = {}
        for rows in by_length(records.lengths("src"), size):
            some = records.take(rows)
            memory = model.encode(to_device(_sources(some), device))
            found.update(zip(some.numbers.tolist(), self._translate(model, memory, some.lengths("src")), strict=True))
        return [found.get(row, {"translation": "", "score": 0.0, "cut": False}) for row in range(len(lengths))]

    def export(self, model: Translator, folder: Path) -> None:
        self.subwords.tokenizer.save(str(folder / "tokenizer.json"))

    def _translate(self, model: Translator, memory: Memory, lengths: np.ndarray) -> list[dict[str, Any]]:
        settings = self.settings
        limits = np.minimum(lengths * settings.output_ratio + 10, settings.max_length + 1).astype(np.int64)
        found = model.search(
            memory, torch.from_numpy(limits).to(device_of(model)), settings.beam, settings.length_penalty
        )
        return [
            {"translation": self.subwords.decode(tokens), "score": score, "cut": len(tokens) == limit}
            for (tokens, score), limit in zip(found, limits.tolist(), strict=True)
        ]


def _sources(records: Records) -> Sentences:
    return Sentences.of(records.flat("src"), records.lengths("src"))


TASK = Translation
