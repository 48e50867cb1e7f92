"""The `limu` pre-training step beside a plain PyTorch loop: the paper's model, with Adam."""

import tempfile

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import ON_GPU, Row, Update, engine_for, race_steps

LENGTH, CHANNELS, WIDTH, STEPS = 120, 6, 72, 8
WINDOWS = 512 if ON_GPU else 32


class PlainModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(CHANNELS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, 1e-12) for _ in range(4))
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), self.norms[3], nn.Linear(WIDTH, CHANNELS))

    def forward(self, inputs: Tensor, steps: Tensor, targets: Tensor) -> Tensor:
        h = self.norms[0](self.norms[0](self.embed(inputs)) + self.positions)
        for _ in range(4):
            queries, keys, values = self.project(h).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
            attended = nn.functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
            mixed = self.norms[1](attended + self.mix(attended))
            h = self.norms[2](mixed + self.feed(mixed))
        return nn.functional.mse_loss(self.head(h.gather(1, steps[..., None].expand(-1, -1, WIDTH))), targets)


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        readings = np.random.default_rng(0).normal(0, [5] * 3 + [0.5] * 3, (WINDOWS * 16, LENGTH, CHANNELS))
        np.save(f"{folder}/windows.npy", readings)
        config = {
            "task": {"type": "limu", "split": {"valid": 0, "test": 0}},
            "sources": {"sensors": {"train": f"{folder}/windows.npy"}},
            "batch": {"size": WINDOWS},
            "optimizer": {"type": "adam", "lr": 1e-3},
            "train": {"steps": 100_000},
        }
        with engine_for(config) as engine:
            device = engine.group.device

            def baseline() -> list[Update]:
                model = PlainModel().to(device)
                return [Update(model, torch.optim.Adam(model.parameters(), 1e-3))]

            # The baseline gets its masks ready made, and ours draws them as it goes.
            return race_steps(
                f"pre-training, LIMU-BERT on {WINDOWS} windows",
                "windows/s",
                engine,
                baseline=baseline,
                convert=lambda batch: [batch[name].to(device) for name in ("inputs", "steps", "targets")],
                size=lambda batch: len(batch["inputs"]),
                steps=STEPS,
            )
