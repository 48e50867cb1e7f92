"""Telling that a Dataset has changed, from a sample of its items."""

import hashlib
from typing import Any

import numpy as np
import torch

from rayjobs import seeding

SAMPLED = 32


def _outline(value: Any) -> Any:
    """Fractions count by two digits of their mean size, so that another machine's rounding is no change."""
    if isinstance(value, str | bytes):
        return value
    if not isinstance(value, torch.Tensor | np.ndarray | np.number | int | float):
        return type(value).__name__
    if isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", torch.float64 if value.is_floating_point() else None)
    array = np.asarray(value)
    if array.dtype.kind == "f" and array.size:
        return array.shape, f"{np.abs(array).mean(dtype=np.float64):.1e}"
    return array.shape, array.tobytes() if array.dtype.kind in "biu" else None


def fingerprint(dataset: Any) -> str:
    """Empty where items differ from one reading to the next, even under one seed."""

    def read() -> str:
        with seeding.aside(0):
            items = [dataset[index] for index in range(0, len(dataset), max(len(dataset) // SAMPLED, 1))]
        return repr([_outline(leaf) for leaf in torch.utils._pytree.tree_leaves(items)])

    return hashlib.sha256(first.encode()).hexdigest() if (first := read()) == read() else ""
