"""The `lm` training step beside a plain PyTorch loop: a tied two-layer LSTM, 10,000 words, the full softmax, Adam."""

import multiprocessing
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import ON_GPU, Row, Update, engine_for, plain_loop, race_steps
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


def _baseline(words: int, width: int, device: torch.device) -> list[Update]:
    model = PlainModel(words, width).to(device)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(inputs)[0], targets)

    return [Update(loss, torch.optim.Adam(model.parameters(), 1e-3), 0.25)]


_apart: list[Callable[[], None]] = []


def _start_apart(words: int, arrays: list[list[np.ndarray]], threads: int) -> None:
    torch.set_num_threads(threads)
    batches = [[torch.from_numpy(each) for each in batch] for batch in arrays]
    _apart.append(plain_loop(_baseline(words, WIDTH, torch.device("cpu")), batches, STEPS))


def _train_apart() -> None:
    _apart[0]()


def rows() -> list[Row]:
    """On a CPU the plain loop runs twice: in this process, whose allocator rayjobs has set, and in one of its own."""
    width, tokens = (1024, 512 * WINDOW) if ON_GPU else (WIDTH, 20 * WINDOW)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        config = lstm_config(Path(folder))
        engine = stack.enter_context(engine_for(config, {"task.width": width, "batch.size": tokens}))
        words, device = len(engine.task.state["uses"]), engine.group.device

        def convert(batch: dict[str, Tensor]) -> list[Tensor]:
            return [batch["inputs"].to(device), batch["targets"].view(-1, WINDOW).T.flatten().to(device)]

        def apart(batches: list[list[Tensor]]) -> dict[str, Callable[[], object]]:
            if ON_GPU:
                return {}
            settings = words, [[each.numpy() for each in batch] for batch in batches], torch.get_num_threads()
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(1, _start_apart, settings))
            return {"plain PyTorch in its own process": lambda: pool.apply(_train_apart)}

        return race_steps(
            f"training, 2x{width} LSTM",
            "tokens/s",
            engine,
            baseline=lambda: _baseline(words, width, device),
            convert=convert,
            size=lambda batch: len(batch["targets"]),
            steps=STEPS,
            others=apart,
        )
