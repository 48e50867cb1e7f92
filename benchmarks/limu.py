"""The `limu` pre-training step beside a plain PyTorch loop: the paper's model, 32 windows a step, Adam."""

import tempfile

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Row, engine_for, next_batches, race, run_steps

WINDOWS, LENGTH, CHANNELS, WIDTH, STEPS = 32, 120, 6, 72, 8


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

    def forward(self, inputs: Tensor, steps: Tensor) -> Tensor:
        h = self.norms[0](self.norms[0](self.embed(inputs)) + self.positions)
        for _ in range(4):
            queries, keys, values = self.project(h).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
            attended = nn.functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
            mixed = self.norms[1](attended + self.mix(attended))
            h = self.norms[2](mixed + self.feed(mixed))
        return self.head(h.gather(1, steps[..., None].expand(-1, -1, WIDTH)))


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
            model = PlainModel().to(device)
            optimizer = torch.optim.Adam(model.parameters(), 1e-3)
            # The baseline gets its masks ready made, and ours draws them as it goes.
            batches = [batch for batch, _ in next_batches(engine, STEPS)]

            def plain() -> None:
                for batch in batches:
                    inputs, steps, targets = (batch[name].to(device) for name in ("inputs", "steps", "targets"))
                    optimizer.zero_grad()
                    nn.functional.mse_loss(model(inputs, steps), targets).backward()
                    optimizer.step()

            ours, theirs = race(lambda: run_steps(engine, STEPS), plain, rounds=7)
    return [Row("pre-training, LIMU-BERT", "windows/s", WINDOWS * STEPS / ours, WINDOWS * STEPS / theirs)]
