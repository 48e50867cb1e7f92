"""Sinusoidal positions."""

import math

import torch
from torch import Tensor


def sinusoids(length: int, width: int, device: torch.device | None = None, start: int = 0) -> Tensor:
    """The encodings of `length` positions from `start`, [length, width]: sines in even columns and cosines in odd."""
    rates = torch.exp(torch.arange(0, width, 2, device=device) * (-math.log(10_000) / width))
    angles = torch.arange(start, start + length, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[:, :width]
