"""A bias-corrected exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Average:
    """Holds e / (1 - decay^t) for an e that starts at zero, so a constant weight averages to exactly itself."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self.decay = decay or 0.0
        self.parameters = [each for each in model.parameters() if each.requires_grad] if decay else []
        self.values = [each.detach().clone() for each in self.parameters]
        self.count = 0

    @torch.no_grad()
    def update(self) -> None:
        if self.parameters:
            self.count += 1
            torch._foreach_lerp_(self.values, self.parameters, (1 - self.decay) / (1 - self.decay**self.count))  # type: ignore[arg-type]

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, value in zip(self.parameters, self.values, strict=True):
            raw = parameter.clone()
            parameter.copy_(value)
            value.copy_(raw)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average meanwhile, and `values` the raw weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def load(self, raw: list[torch.Tensor], count: int) -> None:
        """Take up saved raw weights, in a model that was loaded with the average."""
        for value, saved in zip(self.values, raw, strict=True):
            value.copy_(saved)
        self._swap()
        self.count = count
