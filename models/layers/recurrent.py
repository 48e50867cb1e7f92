"""Recurrent layers that stay in float32 under autocast.

Autocast runs cuDNN's in float16 even when asked for bfloat16, and without loss scaling their gradients underflow.
"""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class _FullPrecision(nn.RNNBase):
    def __call__(self, inputs: Any, state: Any = None) -> Any:
        kind = next(self.parameters()).device.type
        if not torch.is_autocast_enabled(kind):
            return super().__call__(inputs, state)
        with torch.autocast(kind, enabled=False):
            return super().__call__(inputs.float(), tree_map_only(torch.Tensor, torch.Tensor.float, state))


class LSTM(_FullPrecision, nn.LSTM):
    pass


class GRU(_FullPrecision, nn.GRU):
    pass
