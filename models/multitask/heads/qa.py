"""Extractive question answering.

A training record is one window. A record of the other splits is a whole question, so that its windows never part
between batches or workers and its scores are plain sums.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rayjobs.data.blocks import Block
from rayjobs.data.readers import squad
from rayjobs.data.readers.base import Reader
from rayjobs.data.records import Encoded, Records
from rayjobs.models.multitask.heads.base import Batch, Head, in_batches
from rayjobs.models.multitask.network import Network, Output
from rayjobs.models.multitask.settings import Settings, Source
from rayjobs.models.multitask.spans import Passage, decide, score, token_span, windows
from rayjobs.models.multitask.tokens import Marked, Tokens, lists, sequences
from rayjobs.task import Lane


class Question(NamedTuple):
    ids: list[int]
    passage_ids: list[int]
    passage: Passage


def _targets(passage: Passage, span: Sequence[int]) -> Iterator[tuple[int, tuple[int, int]]]:
    """The windows that hold a whole span of tokens, and its place in each. An empty span is at 0 in all."""
    for index, window in enumerate(passage.windows):
        shift = passage.lead - window.start
        if not span:
            yield index, (0, 0)
        elif span[0] in window and span[1] in window:
            yield index, (span[0] + shift, span[1] + shift)


class QuestionAnswering(Head):
    fields = squad.FIELDS
    texts = ("question", "context")
    metric = "f1"

    @classmethod
    def reader(cls, files: list[str], source: Source, *, labelled: bool) -> Reader:
        return squad.Questions(files, source)

    @classmethod
    def survey(cls, block: Block[Source]) -> Counter[str]:
        return Counter("unanswerable" for row in block.rows if row.get("answers") == [])

    @classmethod
    def fit(cls, name: str, counts: Counter[str], settings: Settings) -> dict[str, Any]:
        return {"unanswerable": counts["unanswerable"] > 0}

    def output(self) -> Output:
        return Output("QuestionAnswering")

    def _question(self, ids: list[int], passage_ids: list[int], text: str, offsets: np.ndarray) -> Question:
        size = self.settings.max_length - self.pieces.pair_markers - len(ids)
        lead = len(self.pieces.pair_start) + len(ids) + len(self.pieces.middle)
        spans = windows(len(passage_ids), size, self.settings.stride)
        return Question(ids, passage_ids, Passage(text, offsets, spans, lead))

    def _questions(self, block: Block[Source]) -> Iterator[Question]:
        contexts = self.column(block, "context")
        distinct = list(dict.fromkeys(contexts))
        split = dict(zip(distinct, self.pieces.split_with_offsets(distinct), strict=True))
        longest = min(self.settings.question_length, (self.settings.max_length - self.pieces.pair_markers) // 2)
        for row, ids in enumerate(self.pieces.split(self.column(block, "question"))):
            if len(ids) > longest:
                reason = "question longer than task.question_length or half of task.max_length"
                block.cut(row, reason, block.rows[row].get("id") or "")
            passage_ids, offsets = split[contexts[row]]
            yield self._question(ids[:longest], passage_ids, contexts[row], offsets)

    def _labelled(self, block: Block[Source]) -> Iterator[tuple[int, Question, Sequence[int] | None]]:
        """Each question with its span of tokens: empty where it is unanswerable, and None where it is not found."""
        for index, (row, question) in enumerate(zip(block.rows, self._questions(block), strict=True)):
            if "answers" not in row:
                block.malformed(index, f"question {row['id'] or index + 1} has no 'answers' and is not 'is_impossible'")
            elif not question.ids or not question.passage_ids:
                block.skip(index, "empty question or context", row["id"] or "")
            elif not row["answers"]:
                yield index, question, ()
            else:
                yield index, question, row["span"] and token_span(question.passage.offsets, *row["span"])

    def _window(self, question: Question, window: range) -> Marked:
        return self.pieces.pair(question.ids, question.passage_ids[window.start : window.stop])

    def encode(self, block: Block[Source]) -> Encoded:
        return self._encode_windows(block) if block.split == "train" else self._encode_questions(block)

    def _encode_windows(self, block: Block[Source]) -> Encoded:
        marked, answers = [], []
        places: list[tuple[int, int]] = []
        for row, question, span in self._labelled(block):
            name, passage = block.rows[row]["id"] or "", question.passage
            if span is None:
                block.skip(row, "answer is not at its offset in the context", name)
                continue
            targets = dict(_targets(passage, span))
            if not targets:
                block.skip(row, "no window holds the whole answer (task.max_length, task.stride)", name)
            elif len(targets) < len(passage.windows):
                block.cut(row, "windows without the answer left out (task.max_length)", name)
            answer = passage.text[passage.offsets[span[0], 0] : passage.offsets[span[1], 1]] if span else ""
            marked += [self._window(question, passage.windows[index]) for index in targets]
            places += targets.values()
            answers += [answer] * len(targets)
        start, end = np.array(places, np.int32).reshape(-1, 2).T
        # Training does not read `answer`. It is what the target tokens cover, for `rayjobs check` to show.
        return {"answer": pa.array(answers, pa.string()), "start": start.copy(), "end": end.copy()} | sequences(marked)

    def _encode_questions(self, block: Block[Source]) -> Encoded:
        kept = list(self._labelled(block))
        questions = [question for _, question, _ in kept]
        return {
            "question": lists([question.ids for question in questions]),
            "passage": lists([question.passage_ids for question in questions]),
            "offsets": lists([question.passage.offsets.ravel() for question in questions]),
            "context": pa.array([question.passage.text for question in questions], pa.string()),
            "answers": pa.array([block.rows[row]["answers"] for row, _, _ in kept], pa.list_(pa.string())),
            # A wrong offset lies in no window: the question has no loss, and its answer is still scored.
            "span": lists([(-1, -1) if span is None else span for _, _, span in kept]),
        }

    def lengths(self, records: Records) -> np.ndarray:
        if "ids" in records.table.column_names:
            return records.lengths("ids")
        return records.lengths("question") + records.lengths("passage") + self.pieces.pair_markers

    def collate(self, records: Records, lane: Lane[Source]) -> Batch:
        if "ids" in records.table.column_names:
            targets = np.stack([records.array("start"), records.array("end")], 1)
            return {"tokens": Tokens.of(records), "targets": torch.from_numpy(targets)}
        return {"records": records}

    def loss(self, model: Network, batch: Batch) -> Tensor:
        logits, mask = model(batch["tokens"], self.name).float(), batch["tokens"].layout.mask  # [rows, length, 2]
        if mask is not None:  # or the loss would depend on what else is in the batch
            logits = logits.masked_fill(~mask[:, :, None], -torch.inf)
        # Flattened, since CUDA has no deterministic kernel for the loss over more dimensions.
        return cross_entropy(logits.transpose(1, 2).flatten(0, 1), batch["targets"].flatten(), reduction="sum") / 2

    def _logits(self, model: Network, questions: list[Question]) -> list[list[np.ndarray]]:
        """[length, 2] for each window of each question."""
        marked = [self._window(question, window) for question in questions for window in question.passage.windows]
        found = {}
        for rows, tokens in in_batches(model, Records.of(sequences(marked))):
            for row, logits in zip(rows, model(tokens, self.name).float().cpu().numpy(), strict=True):
                found[row] = logits[: len(marked[row].ids)]
        in_order = (found[row] for row in range(len(marked)))
        return [[next(in_order) for _ in question.passage.windows] for question in questions]

    def _decide(self, question: Question, logits: list[np.ndarray], keep: int) -> dict[str, Any]:
        chosen = self.settings.unanswerable
        unanswerable = self.state["unanswerable"] if chosen is None else chosen
        return decide(question.passage, logits, self.settings, unanswerable=unanswerable, keep=keep)

    def evaluate(self, model: Network, batch: Batch) -> Mapping[str, Any]:
        records: Records = batch["records"]
        offsets = np.split(records.flat("offsets").reshape(-1, 2), np.cumsum(records.lengths("passage"))[:-1])
        columns = (records.values(name) for name in ("question", "passage", "context"))
        questions = [self._question(*each) for each in zip(*columns, offsets, strict=True)]
        totals = dict.fromkeys(("exact_match", "f1", "loss", "windows"), 0.0)
        labels = zip(records.values("answers"), records.values("span"), strict=True)
        for question, logits, (answers, span) in zip(questions, self._logits(model, questions), labels, strict=True):
            exact, f1 = score(self._decide(question, logits, 1)["answer"], answers)
            totals["exact_match"] += exact
            totals["f1"] += f1
            for index, target in _targets(question.passage, span):
                scores = logits[index].astype(np.float64)
                totals["loss"] += float((np.logaddexp.reduce(scores) - scores[target, (0, 1)]).mean())
                totals["windows"] += 1
        return totals

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        metrics = {name: 100 * totals[name] / totals["count"] for name in ("f1", "exact_match")}
        if totals["windows"]:
            metrics["loss"] = totals["loss"] / totals["windows"]
        return metrics | {"count": totals["count"]}

    def predict(self, model: Network, block: Block[Source]) -> list[Any]:
        questions = list(self._questions(block))
        return [
            {"id": row.get("id")} | self._decide(question, logits, self.settings.n_best)
            for row, question, logits in zip(block.rows, questions, self._logits(model, questions), strict=True)
        ]
