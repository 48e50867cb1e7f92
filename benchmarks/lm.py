"""The `lm` training step beside a plain PyTorch loop: a tied 2x200 LSTM, 10,000 words, the full softmax, Adam."""

import multiprocessing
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


_plain: dict[str, Any] = {}


def _start_plain(words: int, batches: list[tuple[np.ndarray, np.ndarray]], device: torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    model = PlainModel(words).to(device)
    tensors = [[torch.from_numpy(each).to(device) for each in batch] for batch in batches]
    _plain.update(model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-3), batches=tensors)


def _plain_steps() -> float:
    model, optimizer = _plain["model"], _plain["optimizer"]
    for inputs, targets in _plain["batches"]:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
    return loss.item()


def rows() -> list[Row]:
    """The plain loop runs twice: in this process, whose allocator rayjobs has set, and in one of its own."""
    with tempfile.TemporaryDirectory() as folder, engine_for(lstm_config(Path(folder))) as engine:
        batches = [
            (each["inputs"].numpy(), each["targets"].view(-1, WINDOW).T.flatten().numpy())
            for each, _ in next_batches(engine, STEPS)
        ]
        settings = len(engine.task.state["uses"]), batches, engine.group.device, torch.get_num_threads()
        _start_plain(*settings)
        with multiprocessing.get_context("spawn").Pool(1, _start_plain, settings) as apart:
            seconds = race(lambda: run_steps(engine, STEPS), lambda: apart.apply(_plain_steps), _plain_steps, rounds=9)
    ours, *baselines = (700 * STEPS / each for each in seconds)
    names = "plain PyTorch in its own process", "plain PyTorch with our allocator setting"
    return [Row("training, 2x200 LSTM", "tokens/s", ours, *each) for each in zip(baselines, names, strict=True)]
