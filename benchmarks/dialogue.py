"""The `dialogue` steps beside a plain PyTorch loop, at the sizes of the DailyDialog recipe, or larger on a GPU.

`python -m benchmarks.dialogue RUN` instead reports on a finished run: a unigram baseline, and each phase's scores and
replies.
"""

import json
import math
import sys
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import rayjobs
from benchmarks.harness import ON_GPU, Row, Update, engine_for, race_steps, run_steps
from rayjobs import runs
from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.records import Records
from rayjobs.data.vocabulary import BOS, EOS, UNK
from rayjobs.models.dialogue.batches import Pairs, Texts
from rayjobs.models.layers.positions import sinusoids
from rayjobs.trained import Trained

WORDS, EMBEDDING, WIDTH, BATCH, PAIRS = (32_000, 512, 512, 256, 24_000) if ON_GPU else (4000, 96, 128, 64, 6000)
DROPOUT, LONGEST, STEPS, WARM_STEPS = 0.1, 50, 6, 20

Padded = tuple[Tensor, Tensor]
"""Ids, [rows, length], and the lengths on the host."""


class Plain(nn.Module):
    """The same networks from torch's layers, starting from our weights, so that both sample replies of like length."""

    def __init__(self, ours: Any, dropout: float = DROPOUT) -> None:
        super().__init__()
        self.tables, self.bridges, self.lstms = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        parts = {"memory": ours.memory, "generator": ours.generator.reader, "discriminator": ours.discriminator.reader}
        for name, part in parts.items():
            self.tables[name] = nn.Embedding.from_pretrained(part.embedding.weight.detach().clone(), freeze=False)
            self.lstms[name] = nn.LSTM(EMBEDDING, WIDTH, batch_first=True, bidirectional=name == "memory")
            if name == "memory":
                backwards = {f"{key}_reverse": value for key, value in part.backwards.state_dict().items()}
                self.lstms[name].load_state_dict(part.forwards.state_dict() | backwards)
            else:
                self.lstms[name].load_state_dict(part.lstm.state_dict())
                self.bridges[name] = deepcopy(part.bridge)
        self.output, self.score, self.critic = map(
            deepcopy, (ours.generator.output, ours.discriminator.score, ours.critic)
        )
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("positions", sinusoids(LONGEST + 1, EMBEDDING))

    def owned(self, name: str, *heads: nn.Module) -> list[nn.Parameter]:
        parts = [self.tables["memory"], self.lstms["memory"], self.tables[name], self.bridges[name], self.lstms[name]]
        return list(nn.ModuleList([*parts, *heads]).parameters())

    def embed(self, name: str, ids: Tensor, drop: bool = True, start: int = 0) -> Tensor:
        x = self.tables[name](ids) * EMBEDDING**0.5 + self.positions[start : start + ids.shape[1]]
        return self.dropout(x) if drop else x

    def memory(self, ids: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.embed("memory", ids), lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.lstms["memory"](packed)[0], True, -math.inf)[0].max(1).values

    def start(self, name: str, memory: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        cell, context = self.bridges[name](memory).split([WIDTH, EMBEDDING], 1)
        return (cell.tanh()[None], cell[None].contiguous()), context[:, None]

    def read(self, name: str, memory: Tensor, ids: Tensor, drop: bool) -> Tensor:
        state, context = self.start(name, memory)
        return self.lstms[name](self.embed(name, ids, drop) + context, state)[0]

    def nll(self, memory: Tensor, reply: Padded, advantage: Tensor | None = None) -> Tensor:
        """Only real tokens reach the output layer."""
        ids, lengths = reply[0], reply[1].to(memory.device)[:, None]
        places = torch.arange(ids.shape[1], device=ids.device)
        targets, real = ids.roll(-1, 1).masked_fill(places == lengths - 1, EOS), places < lengths
        if advantage is not None:
            real &= places < LONGEST
        hidden = self.read("generator", memory, ids, advantage is None)[real]
        losses = cross_entropy(self.output(hidden), targets[real], reduction="none")
        return (losses if advantage is None else losses * advantage[:, None].expand_as(real)[real]).sum() / len(ids)

    def logits(self, memory: Tensor, reply: Padded, drop: bool = True) -> Tensor:
        final = self.read("discriminator", memory, reply[0], drop)[torch.arange(len(memory)), reply[1] - 1]
        return self.score(self.dropout(final) if drop else final)[:, 0]

    @torch.no_grad()
    def sample(self, memory: Tensor) -> Padded:
        """Finished rows are dropped."""
        (output, cell), context = self.start("generator", memory)
        ids = torch.full((len(memory), LONGEST + 1), BOS, device=memory.device)
        live, lengths = torch.arange(len(memory), device=memory.device), torch.ones_like(ids[:, 0])
        for at in range(LONGEST):
            x = self.embed("generator", ids[live, at, None], False, at) + context[live]
            _, (output, cell) = self.lstms["generator"](x, (output, cell))
            ids[live, at + 1] = words = self.output(output[0]).softmax(1).multinomial(1)[:, 0]
            going = words != EOS
            live, output, cell = live[going], output[:, going], cell[:, going]
            if not len(live):
                break
            lengths[live] += 1
        return ids[:, : int(lengths.max())], lengths.cpu()

    def loss(self, turn: str, utterance: Padded, human: Padded) -> Tensor:
        memory = self.memory(*utterance)
        if turn == "likelihood":
            return self.nll(memory, human)
        sampled = self.sample(memory)
        if turn == "discriminator":
            logits = torch.cat([self.logits(memory, human), self.logits(memory, sampled)])
            labels = torch.arange(len(logits), device=logits.device) < len(memory)
            return binary_cross_entropy_with_logits(logits, labels.float())
        with torch.no_grad():
            reward = self.logits(memory, sampled, drop=False).sigmoid()
        baseline = self.critic(nn.functional.normalize(memory.detach()))[:, 0]
        policy = self.nll(memory, sampled, reward - baseline.detach().sigmoid())
        return policy + self.nll(memory, human) + binary_cross_entropy_with_logits(baseline, reward)


def padded(batch: Pairs, device: torch.device) -> tuple[Padded, Padded]:
    def pad(texts: Texts) -> Padded:
        lengths = texts.rows.bincount()
        return pad_sequence(list(texts.ids.split(lengths.tolist())), batch_first=True).to(device), lengths

    return pad(batch.utterances), pad(batch.replies.inputs)


def write_corpus(folder: str, pairs: int = PAIRS) -> dict[str, str]:
    """Zipf-distributed words, in turns with DailyDialog's spread of lengths: a median of 9 and a mean of 11."""
    rng = np.random.default_rng(0)
    for side in ("src", "tgt"):
        lengths = rng.lognormal(math.log(9), 0.7, pairs).round().astype(int).clip(1, LONGEST)
        words = rng.permutation(np.append(np.arange(WORDS), (WORDS ** rng.random(lengths.sum() - WORDS)).astype(int)))
        lines = np.split(words, lengths.cumsum()[:-1])
        Path(folder, side).write_text("".join(" ".join(f"w{word}" for word in line) + "\n" for line in lines))
    return {side: f"{folder}/{side}" for side in ("src", "tgt")}


def configured(files: dict[str, str], likelihood_steps: int) -> dict[str, Any]:
    phases = {
        "likelihood": {"share": likelihood_steps},
        "discriminator": {"share": 0},
        "adversarial": {"share": 100_000 - likelihood_steps, "discriminator_steps": 1, "lr_scale": 0.01},
    }
    return {
        "task": {"type": "dialogue", "embedding_width": EMBEDDING, "width": WIDTH, "dropout": DROPOUT, **phases},
        "sources": {"pairs": {"train": files}},
        "batch": {"size": BATCH},
        "optimizer": {"type": "adam", "lr": 5e-3, "clip": 5},
        "train": {"steps": 100_000},
    }


def _race(name: str, files: dict[str, str], turns: list[str]) -> list[Row]:
    adversarial = "generator" in turns
    with engine_for(configured(files, WARM_STEPS if adversarial else 100_000)) as engine:
        if adversarial:
            run_steps(engine, WARM_STEPS)  # an untrained generator never ends a reply
        device, lr = engine.group.device, 5e-5 if adversarial else 5e-3

        def baseline() -> list[Update]:
            model = Plain(engine.learner.model).to(device)
            owned = {"discriminator": model.owned("discriminator", model.score)}
            owned["generator"] = owned["likelihood"] = model.owned("generator", model.output, model.critic)
            return [Update(partial(model.loss, turn), torch.optim.Adam(owned[turn], lr), 5) for turn in turns]

        return race_steps(
            f"{name}, width {WIDTH}",
            "pairs/s",
            engine,
            baseline=baseline,
            convert=partial(padded, device=device),
            size=lambda batch: len(batch.numbers),
            steps=STEPS,
        )


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        files = write_corpus(folder)
        return [
            *_race("likelihood steps", files, ["likelihood"]),
            *_race("adversarial steps, in turns", files, ["discriminator", "generator"]),
        ]


def unigram_perplexity(train: Records, scored: Records, words: int) -> float:
    """Of the replies and their end markers, under the training replies' frequencies with one added to each count."""
    fitted, counts = (
        np.bincount(np.append(each.flat("tgt"), [EOS] * len(each)), minlength=words) for each in (train, scored)
    )
    return math.exp(-(counts * np.log((fitted + 1) / (fitted + 1).sum())).sum() / counts.sum())


def _pairs(trained: Trained, split: Any) -> list[dict[str, str]]:
    source = trained.config.main
    reader = trained.task.reader(Files(getattr(source, split), split), source, split)
    return [row for piece in reader.pieces() for _, row in reader.read(piece) if isinstance(row, dict)]


def report(run: str) -> dict[str, Any]:
    """`new` is the validation pairs that do not occur in training."""
    trained = rayjobs.load(run)
    source, task = trained.config.main, trained.task
    train, valid = _pairs(trained, "train"), _pairs(trained, "valid")
    seen = {(row["src"], row["tgt"]) for row in train}
    new = [row for row in valid if (row["src"], row["tgt"]) not in seen]
    fitted, *scored = (Records.of(task.encode(Block(source, "valid", each))) for each in (train, valid, new))
    found: dict[str, Any] = {
        name: {
            "pairs": len(records),
            "unknown_words": (records.flat("tgt") == UNK).mean(),
            "unigram_perplexity": unigram_perplexity(fitted, records, len(task.vocabularies["tgt"])),
        }
        for name, records in zip(("valid", "new"), scored, strict=True)
    }
    shown = [row["src"] for row in new[:: max(len(new) // 8, 1)]][:8]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in new))
        for phase, best in runs.read_summary(run)["phases"].items():
            model = rayjobs.load(run, [f"sources.{source.name}.test={folder}/new.jsonl"], checkpoint=best["step"])
            replies = dict(zip(shown, (each["reply"] for each in model.predict(shown)), strict=True))
            found[phase] = {"valid": best["metrics"], "new": model.evaluate("test"), "replies": replies}
    return found


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1]), indent=1))
