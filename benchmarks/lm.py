"""The `lm` training step beside a plain PyTorch loop: a tied 2x200 LSTM, 10,000 words, the full softmax, Adam."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.harness import Row, engine_for, next_batches, race, run_steps
from benchmarks.plain_lstm import DROPOUT, WIDTH, WINDOW, PlainModel

WORDS, STEPS = 10_000, 8


def write_corpus(file: Path, tokens: int = 140_000) -> None:
    """Zipf-distributed words, each at least once, in lines of 34 that fill a window with their end marker."""
    rng = np.random.default_rng(0)
    drawn = np.append(np.arange(WORDS), (WORDS ** rng.random(tokens - WORDS)).astype(int))
    lines = rng.permutation(drawn)[: tokens // 34 * 34].reshape(-1, 34)
    file.write_text("".join(" ".join(f"w{word}" for word in line) + "\n" for line in lines))


def lstm_config(folder: Path) -> dict[str, Any]:
    write_corpus(folder / "train.txt")
    return {
        "task": {"type": "lm", "width": WIDTH, "layers": 2, "dropout": DROPOUT, "window": WINDOW},
        "sources": {"text": {"train": f"{folder}/train.txt"}},
        "batch": {"size": 700, "unit": "tokens"},
        "optimizer": {"type": "adam", "lr": 1e-3, "clip": 0.25},
        "train": {"steps": 100_000},
    }


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, engine_for(lstm_config(Path(folder))) as engine:
        device = engine.group.device
        model = PlainModel(len(engine.task.state["uses"])).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        batches = [
            (batch["inputs"], batch["targets"].view(-1, WINDOW).T.flatten()) for batch, _ in next_batches(engine, STEPS)
        ]

        def plain() -> None:
            for inputs, targets in batches:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs.to(device)).flatten(0, 1), targets.to(device)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.25)
                optimizer.step()

        ours, theirs = race(lambda: run_steps(engine, STEPS), plain, rounds=7)
    return [Row("training, 2x200 LSTM", "tokens/s", 700 * STEPS / ours, 700 * STEPS / theirs)]
