"""The `lm` task: predict each token of a text."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rayjobs.data.batching import by_length
from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.readers.base import Reader, Row
from rayjobs.data.readers.tables import Table
from rayjobs.data.readers.text import TextLines
from rayjobs.data.records import Encoded, Records, ragged
from rayjobs.data.sources import Split
from rayjobs.data.vocabulary import UNK, count_words, encode_texts, load_tokenizer
from rayjobs.errors import UserError
from rayjobs.models.layers.output_loss import output_loss, token_scores
from rayjobs.models.lm import gpt2, settings
from rayjobs.models.lm.network import LanguageModel
from rayjobs.models.lm.sampled import Sampler, sampled_loss
from rayjobs.models.lm.sequences import make_batch, packed_batch, pieces, spread, with_context
from rayjobs.models.lm.text import Codec, fit_state
from rayjobs.models.lm.transformer import Transformer
from rayjobs.task import Lane, Task, device_of, to_device

SHORTEST_PIECE = 4
PREDICT_TOKENS = 4096
BLANK = re.compile(r"_{2,}|<blank>")

Model = LanguageModel | Transformer


def _perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


class LanguageModelling(Task[settings.Settings, settings.Source]):
    Settings = settings.Settings
    Source = settings.Source
    knobs = ("length",)
    metric = "perplexity"

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.state)

    @cached_property
    def _given_tokenizer(self) -> Any:
        return load_tokenizer(str(self.settings.tokenizer_name))

    @cached_property
    def sampler(self) -> Sampler | None:
        """None where the sample would be about the whole vocabulary, and so no quicker than the full softmax."""
        uses = self.state["uses"]
        return Sampler(uses, self.settings.sampled) if 0 < self.settings.sampled < len(uses) - 4 else None

    def reader(self, files: Files, source: settings.Source, split: Split) -> Reader:
        if not all(map(source.format_of, files.all())):
            if tables := [file for file in files.all() if source.format_of(file)]:
                raise UserError(
                    f"{files.key} mixes plain text with tables, such as {tables[0]}. Narrow it with a glob."
                )
            # In running text a blank line is part of the stream: it adds an end marker.
            return TextLines(files.all(), keep_blank=bool(self.settings.window) and split != "predict")
        if split == "predict":
            return Table(
                files.all(),
                source.model_copy(update={"format": None, "names": None}),
                [],
                ["text", "question", "choices"],
                text=["text", "question"],
                rest=True,
            )
        return Table(files.all(), source, ["text"], text=["text"])

    def encoding(self) -> Any:
        keys = {"architecture", "window", "min_length", "max_length", "vocab", "tokenizer"}
        if self.settings.pretrained:  # `fit` checks these against it
            keys |= {"pretrained", "width", "layers", "heads", "feed_forward", "positions"}
        return self.settings.model_dump(mode="json", include=keys) | {"surveyed": self._needs_counts}

    @property
    def _needs_counts(self) -> bool:
        """For a vocabulary, an output bias or a sampler. Without those, a corpus is tokenised only once."""
        return not (self.settings.is_transformer and self.settings.tokenizer_name) or bool(self.settings.sampled)

    @property
    def survey_mb(self) -> float | None:
        """A given tokeniser needs only rough frequencies, which are not worth tokenising a large corpus twice."""
        return 8 if self.settings.tokenizer_name else None

    def survey(self, block: Block[settings.Source]) -> Counter[Any] | None:
        if not self._needs_counts:
            return None
        texts = [row["text"] for row in block.rows]
        counts: Counter[Any]
        if self.settings.tokenizer_name:
            counts = Counter(dict(enumerate(np.bincount(encode_texts(self._given_tokenizer, texts)[0]).tolist())))
        else:
            counts = Counter[Any](count_words(texts, lower=self.settings.vocab.lower))
        counts.update({None: len(texts)})
        return counts

    def fit(self, counts: Mapping[str, Counter[Any]]) -> dict[str, Any]:
        state = fit_state(self.settings, sum(counts.values(), Counter()))
        if self.settings.pretrained:
            gpt2.check_pretrained(self.settings, Codec(state))
        return state

    def inherit(self, fitted: dict[str, Any], parent: dict[str, Any]) -> dict[str, Any]:
        if "uses" not in parent:
            raise UserError("init_from: that run is not a language model's.")
        return parent

    def encode(self, block: Block[settings.Source]) -> Encoded:
        stream, lengths = self.codec.stream([row["text"] for row in block.rows])
        if not self.settings.window:
            starts = np.cumsum(lengths) - lengths + 1
            short = lengths <= (self.settings.min_length if block.split == "train" else 1)
            for row in np.flatnonzero(short).tolist():
                block.skip(row, "fewer tokens than task.min_length")
            for row in np.flatnonzero(lengths > self.settings.longest).tolist():
                block.cut(row, "split at task.max_length")
            starts, lengths = pieces(starts[~short], lengths[~short], self.settings.longest)
        elif lengths.max() > 1:
            starts = np.arange(1, len(stream), self.settings.window)
            lengths = np.minimum(self.settings.window, len(stream) - starts)
        else:
            for row in range(len(lengths)):
                block.skip(row, "blank line")
            return []
        return {"tokens": ragged(*with_context(stream, starts, lengths))}

    def lengths(self, records: Records, source: settings.Source) -> np.ndarray:
        return records.lengths("tokens") - 2

    def build_model(self) -> Model:
        if self.settings.is_transformer:
            return Transformer(self.settings, len(self.state["uses"]))
        return LanguageModel(self.settings, self.state["uses"])

    def initialize(self, model: Transformer) -> None:
        if self.settings.pretrained:
            gpt2.load_weights(model, self.settings.pretrained)

    def snap(self, knob: str, value: float, amplitude: float | None) -> float:
        return max(round(value), SHORTEST_PIECE)

    def collate(self, records: Records, lane: Lane[settings.Source]) -> dict[str, Any]:
        sizes = records.lengths("tokens")
        starts, lengths = np.cumsum(sizes) - sizes + 1, sizes - 2
        if "length" in lane.knobs:
            starts, lengths = pieces(starts, lengths, int(lane.knobs["length"]))
        batch = self._batch(records.flat("tokens"), starts, lengths, rectangle=bool(self.settings.window))
        if lane.split == "train" and self.sampler:
            batch |= self.sampler.candidates(lane.rng, batch["targets"])
        return batch

    def _batch(self, stream: np.ndarray, starts: np.ndarray, lengths: np.ndarray, *, rectangle: bool) -> dict[str, Any]:
        if self.settings.is_transformer:
            return packed_batch(stream, starts, lengths, rectangle=rectangle)
        return make_batch(stream, starts, lengths, two_way=self.settings.bidirectional)

    def count(self, records: Records, batch: dict[str, Any]) -> float:
        return len(batch["targets"])

    def loss(self, model: Model, batch: dict[str, Any], lane: Lane[settings.Source]) -> Tensor:
        if "candidates" in batch:
            return sampled_loss(model(batch), model.output, model.bias, batch["candidates"], batch["log_chance"])
        return output_loss(model(batch), model.output, model.bias, batch["targets"])

    def evaluate(self, model: Model, batch: dict[str, Any], lane: Lane[settings.Source]) -> dict[str, Any]:
        losses, _ = token_scores(model(batch), model.output, model.bias, batch["targets"], hits=False)
        return {
            "loss": losses.double().sum(),
            "unknown": 0 if self.codec.tokenizer else (batch["targets"] == UNK).sum(),
        }

    def metrics(self, totals: dict[str, Any], source: settings.Source) -> dict[str, Any]:
        loss = totals["loss"] / totals["count"]
        return {"loss": loss, "perplexity": _perplexity(loss), "tokens": totals["count"], "unknown": totals["unknown"]}

    def predict(self, model: Model, block: Block[settings.Source]) -> list[Any]:
        """A text's score. For a question with choices, each completed sentence's, and the best of them."""
        questions = [self._question(block, index) for index in range(len(block.rows))]
        scores = iter(self._score(model, [sentence for _, _, sentences in questions for sentence in sentences]))
        results: list[Any] = []
        for row, (text, choices, sentences) in enumerate(questions):
            found = [next(scores) for _ in sentences]
            if isinstance(model, Transformer) and any(tokens > model.context for _, tokens in found):
                block.cut(row, f"scored in pieces of at most {model.context:,} tokens")
            if not sentences:
                results.append({"skipped": "malformed"})
            elif choices:
                losses = [loss for loss, _ in found]
                best = int(np.argmin(losses))
                results.append({"text": sentences[best], "choice": best, "answer": choices[best], "losses": losses})
            else:
                ((loss, tokens),) = found
                results.append(
                    {"text": text, "tokens": tokens, "log_probability": -loss * tokens, "perplexity": _perplexity(loss)}
                )
                if self.settings.generate and not self.settings.bidirectional:
                    ids = self.codec.stream([text])[0][:-1].tolist()
                    more = model.continued(ids, self.settings.generate, self.codec.end, self.codec.banned)
                    results[-1]["continuation"] = self.codec.decode(more)
        return results

    def _question(self, block: Block[settings.Source], index: int) -> tuple[str, list[str], list[str]]:
        """A row's text, its choices, and the sentences to score."""
        row: Row = block.rows[index]
        text = row.get("text", row.get("question"))
        lettered = [value for name, value in row.items() if re.fullmatch(r"[a-e]\)?", name.strip().lower()) and value]
        choices = row.get("choices", lettered)
        if not isinstance(choices, list) or not all(isinstance(each, str) for each in choices):
            block.malformed(index, "its choices should be a list of texts")
        elif text is None and not choices:
            block.malformed(index, "it has no 'text' to score and no 'choices'")
        elif not choices:
            return str(text), [], [str(text)]
        elif text is None or not (blank := BLANK.search(text)):
            return "", choices, choices
        else:
            return text, choices, [text[: blank.start()] + each + text[blank.end() :] for each in choices]
        return "", [], []

    def _score(self, model: Model, texts: list[str]) -> list[tuple[float, int]]:
        """Each text's mean loss per token, and its tokens with the end marker."""
        if not texts:
            return []
        stream, tokens = self.codec.stream(texts)
        firsts = np.cumsum(tokens) - tokens + 1
        starts, lengths = pieces(firsts, tokens, model.context if isinstance(model, Transformer) else tokens.max())
        stream = np.append(stream, stream[:1])  # a second end marker, as context after the last text
        losses = np.zeros(len(stream))
        for rows in by_length(lengths, PREDICT_TOKENS):
            batch = to_device(self._batch(stream, starts[rows], lengths[rows], rectangle=False), device_of(model))
            found = token_scores(model(batch), model.output, model.bias, batch["targets"], hits=False)[0]
            losses[spread(starts[rows], lengths[rows])] = found.cpu().numpy()
        return list(zip((np.add.reduceat(losses, firsts) / tokens).tolist(), tokens.tolist(), strict=True))

    def export(self, model: Model, folder: Path) -> None:
        if isinstance(model, Transformer):
            gpt2.export(model, self.codec, folder)
        else:
            self.codec.save(folder)


TASK = LanguageModelling
