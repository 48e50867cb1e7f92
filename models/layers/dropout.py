"""Dropout that is cheap on a CPU, where torch's own spends most of its time drawing random numbers."""

import numpy as np
import torch
from torch import Tensor, nn

LEVELS = 1 << 16


def is_cheap(x: Tensor, rate: float) -> bool:
    return x.device.type == "cpu" and rate < 1 - 1 / LEVELS and not torch.compiler.is_compiling()


def kept_mask(x: Tensor, rate: float) -> tuple[Tensor, float]:
    """A mask of ones and zeros like `x`, and the scale that keeps the mean. The rate is rounded to 16 bits."""
    # Seeding from torch's generator keeps the lanes' seeds and activation checkpointing in charge of the mask.
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw((x.numel() + 3) // 4)
    draws = torch.from_numpy(bits.view(np.int16)[: x.numel()]).view(x.shape)
    dropped = round(rate * LEVELS)
    return draws.ge_(dropped - LEVELS // 2).to(x.dtype), LEVELS / (LEVELS - dropped)


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    if not training or not rate:
        return x
    if not is_cheap(x, rate):
        return nn.functional.dropout(x, rate)
    kept, scale = kept_mask(x, rate)
    return x * kept.mul_(scale)


def add_dropped(residual: Tensor, x: Tensor, rate: float, training: bool = True) -> Tensor:
    """`residual + dropout(x)`, in one pass."""
    if not training or not rate or not is_cheap(x, rate):
        return residual + dropout(x, rate, training)
    kept, scale = kept_mask(x, rate)
    return torch.addcmul(residual, x, kept, value=scale)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)
