"""Recurrent layers that stay in float32 under autocast.

Autocast runs cuDNN's in float16 even when asked for bfloat16, and without loss scaling their gradients underflow.
"""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class _FullPrecision(nn.RNNBase):
    def __call__(self, inputs: Any, state: Any = None) -> Any:
        kind = self.weight_ih_l0.device.type  # type: ignore[union-attr]
        if not torch.is_autocast_enabled(kind):
            return super().__call__(inputs, state)
        with torch.autocast(kind, enabled=False):
            return super().__call__(inputs.float(), tree_map_only(torch.Tensor, torch.Tensor.float, state))


class LSTM(_FullPrecision, nn.LSTM):  # type: ignore[misc]
    pass


class GRU(_FullPrecision, nn.GRU):  # type: ignore[misc]
    pass
