"""The Transformer's training step beside a plain PyTorch GPT with the same weights and batches.

On a GPU the model is GPT-2 small, compiled as in its recipe, and on a CPU a small one of the same form.
The text is random words.
"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import ON_GPU, Row, Update, engine_for, race_steps
from benchmarks.plain_gpt import PlainGPT
from rayjobs.data.vocabulary import SPECIALS
from rayjobs.models.lm.transformer import Transformer

# Rated dense bfloat16 TFLOP/s. The first entry found in a card's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


class Size(NamedTuple):
    name: str
    words: int
    width: int
    layers: int
    heads: int
    window: int
    batch: int

    @property
    def flops(self) -> int:
        """Per token, forward and backward, as in the PaLM paper: 6 for each weight of a product, and attention's."""
        weights = 12 * self.layers * self.width**2 + self.words * self.width
        return 6 * weights + 12 * self.layers * self.width * self.window


def chosen_size() -> Size:
    if not ON_GPU:
        return Size("4x256 GPT", 8192, 256, 4, 4, 256, 8)
    # The float32 loop takes about 1.6 GB a window.
    gigabytes = torch.cuda.get_device_properties().total_memory / 1e9
    return Size("GPT-2 small", 50_257, 768, 12, 12, 1024, 32 if gigabytes > 75 else 8 if gigabytes > 23 else 2)


def gpt_config(folder: Path, size: Size) -> dict[str, Any]:
    """Zipf-distributed words, each at least once, in lines that fill a window with their end marker."""
    rng, words, lines = np.random.default_rng(0), size.words - len(SPECIALS), 16 * max(size.batch, 8)
    drawn = np.append(np.arange(words), (words ** rng.random(lines * (size.window - 1) - words)).astype(int))
    text = "".join(" ".join(f"w{word}" for word in line) + "\n" for line in rng.permutation(drawn).reshape(lines, -1))
    (folder / "train.txt").write_text(text)
    sizes = {key: getattr(size, key) for key in ("width", "layers", "heads", "window")}
    return {
        "task": {"type": "lm", "architecture": "transformer", "dropout": 0, "vocab": {"size": None}, **sizes},
        "sources": {"text": {"train": f"{folder}/train.txt"}},
        "batch": {"size": size.batch},
        "optimizer": {"type": "adamw", "lr": 6e-4, "clip": 1.0},
        "train": {"steps": 100_000, "compile": ON_GPU},
    }


def plain_updates(ours: Transformer) -> list[Update]:
    model = PlainGPT(ours)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets)

    return [Update(loss, torch.optim.AdamW(model.parameters(), 6e-4, fused=True), clip=1.0)]


def arithmetic(size: Size, tokens_per_second: float, card: str) -> list[Row]:
    achieved = tokens_per_second * size.flops / 1e12
    found = [Row(f"model arithmetic, {size.name}", "TFLOP/s", achieved)]
    if peak := next((peak for name, peak in PEAKS.items() if name in card), None):
        found.append(Row(f"share of the rated bf16 peak of {card}", "%", 100 * achieved / peak))
    return found


def rows() -> list[Row]:
    size = chosen_size()
    with tempfile.TemporaryDirectory() as folder, engine_for(gpt_config(Path(folder), size)) as engine:
        device, model = engine.group.device, engine.learner.model
        assert isinstance(model, Transformer) and model.words == size.words
        found = race_steps(
            f"training, {size.name}",
            "tokens/s",
            engine,
            baseline=lambda: plain_updates(model),
            convert=lambda batch: (batch["inputs"].view(-1, size.window).to(device), batch["targets"].to(device)),
            size=lambda batch: len(batch["targets"]),
            steps=3 if ON_GPU else 2,
            rounds=3 if ON_GPU else 5,
        )
    return found + arithmetic(size, found[0].ours, torch.cuda.get_device_name(device)) if ON_GPU else found
