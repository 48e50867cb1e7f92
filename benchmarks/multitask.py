"""`multitask` at SQuAD's lengths, beside `nn.TransformerEncoder` with the same three heads."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import ON_GPU, Row, Update, engine_for, race, race_steps
from rayjobs.data.batching import by_length
from rayjobs.data.blocks import Block
from rayjobs.engine.engine import Engine
from rayjobs.models.multitask.heads.base import PREDICT_TOKENS
from rayjobs.models.multitask.tokens import MARKERS
from rayjobs.task import to_device

NAME, WIDTH, LAYERS, HEADS, BATCH = ("BERT-base", 768, 12, 12, 64) if ON_GPU else ("BERT-tiny", 128, 2, 2, 16)
WORDS, LENGTH, DROPOUT = 30_522, 384, 0.1
STEPS, QUESTIONS, BEST, LONGEST = 9, 200, 20, 30


class PlainModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions, self.segments = (nn.Embedding(size, WIDTH) for size in (WORDS, 512, 2))
        nn.init.normal_(self.words.weight, std=0.02)
        self.embedded = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(DROPOUT))
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, DROPOUT, "gelu", batch_first=True)
        layer.dropout.p = 0.0  # BERT has none within its feed-forward layers
        self.encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        self.qa = nn.Linear(WIDTH, 2)
        self.match = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(DROPOUT), nn.Linear(WIDTH, 2))
        self.mlm = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))
        self.mlm[3].weight = self.words.weight

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        x = self.words(ids) + self.positions.weight[: ids.shape[1]] + self.segments(segments)
        return self.encoder(self.embedded(x), src_key_padding_mask=ids == 0)

    def spans(self, ids: Tensor, segments: Tensor) -> Tensor:
        return self.qa(self(ids, segments)).masked_fill((ids == 0)[:, :, None], -torch.inf)

    def loss(self, head: str, ids: Tensor, segments: Tensor, targets: Tensor, selected: Tensor) -> Tensor:
        if head == "qa":
            return cross_entropy(self.spans(ids, segments), targets)
        states = self(ids, segments)
        return cross_entropy(
            self.mlm(states.flatten(0, 1)[selected]) if head == "mlm" else self.match(states[:, 0]), targets
        )


def write_corpus(folder: Path, passages: int = 25 * BATCH) -> list[dict[str, Any]]:
    """Zipf-distributed words, in passages of about 150 tokens with five questions each."""
    rng, words = np.random.default_rng(0), WORDS - len(MARKERS)

    def text(length: float) -> str:
        return " ".join(f"w{word}" for word in (words ** rng.random(int(length) + 4)).astype(int))

    contexts = [text(length) for length in rng.gamma(5, 29, passages)]
    questions = [
        {"question": text(8), "context": each, "answer": each.split()[2]} for each in contexts for _ in range(5)
    ]
    (folder / "vocab.txt").write_text("\n".join([*MARKERS.values(), *(f"w{word}" for word in range(words))]))
    (folder / "qa.jsonl").write_text("\n".join(map(json.dumps, questions)))
    (folder / "mlm.txt").write_text("\n".join(contexts))
    pairs = [f"{index % 2}\t{text(8)}\t{text(length)}" for index, length in enumerate(rng.gamma(5, 14, passages))]
    (folder / "match.tsv").write_text("\n".join(["label\ttext\tpair", *pairs]))
    return questions[:QUESTIONS]


def padded(batch: dict[str, Any]) -> tuple[str, Tensor, Tensor, Tensor, Tensor]:
    ids, segments, layout = batch["tokens"]
    selected = batch.get("selected", ids[:0])
    selected = selected if layout.places is None else layout.places[selected]
    targets = batch["labels"] if "labels" in batch else batch["targets"]
    return batch["head"], layout.pad(ids), layout.pad(segments), targets, selected


def training(engine: Engine) -> list[Row]:
    device = engine.group.device

    def baseline() -> list[Update]:
        model = PlainModel().to(device)
        return [Update(model.loss, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), 1.0)]

    return race_steps(
        f"training, {NAME} with three heads",
        "tokens/s",
        engine,
        baseline=baseline,
        convert=lambda batch: to_device(padded(batch), device),
        size=lambda batch: len(batch["tokens"].ids),
        steps=STEPS,
        rounds=21,  # its batches vary the most
    )


def plain_predict(model: PlainModel, tokenizer: Tokenizer, questions: list[dict[str, Any]]) -> list[list[Any]]:
    """The tokeniser's own sliding windows, batches of like length, and the best spans by array operations."""
    device = model.qa.weight.device
    encoded = tokenizer.encode_batch([(each["question"], each["context"]) for each in questions])
    windows = [(index, window) for index, first in enumerate(encoded) for window in (first, *first.overflowing)]
    found: list[dict[str, float]] = [{} for _ in questions]
    for rows in by_length([len(window) for _, window in windows], PREDICT_TOKENS[device.type]):
        ids = pad_sequence([torch.tensor(windows[row][1].ids) for row in rows], batch_first=True)
        segments = pad_sequence([torch.tensor(windows[row][1].type_ids) for row in rows], batch_first=True)
        logits = model.spans(ids.to(device), segments.to(device)).cpu()
        values, places = logits.masked_fill(((segments == 0) | (ids == 3))[:, :, None], -torch.inf).topk(BEST, 1)
        extent = places[:, None, :, 1] - places[:, :, None, 0]
        sums = (values[:, :, None, 0] + values[:, None, :, 1]).masked_fill(
            (extent < 0) | (extent >= LONGEST), -torch.inf
        )
        for row, place, scores, pairs in zip(
            rows, places.tolist(), *(each.tolist() for each in sums.flatten(1).topk(BEST)), strict=True
        ):
            index, offsets = windows[row][0], windows[row][1].offsets
            for score, pair in zip(scores, pairs, strict=True):
                if score > -np.inf:
                    start, end = offsets[place[pair // BEST][0]][0], offsets[place[pair % BEST][1]][1]
                    found[index].setdefault(questions[index]["context"][start:end], score)
    ranked = [sorted(each.items(), key=lambda item: -item[1])[:BEST] for each in found]
    return [list(zip(each, torch.tensor([s for _, s in each]).softmax(0).tolist(), strict=True)) for each in ranked]


@torch.no_grad()
def prediction(engine: Engine, questions: list[dict[str, Any]]) -> Row:
    task, block, device = engine.task, Block(engine.config.main, "predict", questions), engine.group.device
    ours, theirs = task.build_model().to(device).eval(), PlainModel().to(device).eval()
    tokenizer = Tokenizer.from_str(task.state["tokenizer"])
    tokenizer.enable_truncation(LENGTH, stride=LENGTH - 15 - 128, strategy="only_second")  # its stride is the overlap
    seconds = race(lambda: task.predict(ours, block), lambda: plain_predict(theirs, tokenizer, questions), rounds=3)
    return Row(f"prediction, {BEST} best answers", "records/s", *(len(questions) / each for each in seconds))


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        questions = write_corpus(Path(folder))
        scratch = {"width": WIDTH, "layers": LAYERS, "attention_heads": HEADS, "vocab": f"{folder}/vocab.txt"}
        config = {
            "task": {"type": "multitask", "scratch": scratch, "dropout": DROPOUT, "max_length": LENGTH},
            "sources": {
                "qa": {"head": "qa", "train": f"{folder}/qa.jsonl"},
                "mlm": {"head": "mlm", "train": f"{folder}/mlm.txt", "ratio": 0.4, "batch": {"size": 3 * BATCH // 8}},
                "match": {"head": "match", "train": f"{folder}/match.tsv", "ratio": 0.4},
            },
            "batch": {"size": BATCH, "sort": True},
            "optimizer": {"type": "adamw", "lr": 1e-4, "clip": 1.0},
            "train": {"steps": 100_000},
        }
        with engine_for(config) as engine:
            return [*training(engine), prediction(engine, questions)]
