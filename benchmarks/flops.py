"""The arithmetic in a training step's matrix products, and the most that this machine does in a second."""

import math
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Size
from torch.utils.flop_counter import FlopCounterMode

from rayjobs.engine.products import fast_products
from rayjobs.models.layers import output_loss

aten = torch.ops.aten


def _accumulated(_total: Size, left: Size, right: Size, **_: Any) -> int:
    return 2 * left.numel() * right[1]


def _attention(queries: Size, keys: Size, *_: Any, **__: Any) -> int:
    return 4 * queries.numel() * keys[2]


def _attention_backward(_gradient: Size, *shapes: Any, **_: Any) -> int:
    """Without the scores that a fused kernel works out a second time."""
    return 2 * _attention(*shapes)


def _cudnn_rnn(inputs: Size, weights: list[Size], *_: Any, **__: Any) -> int:
    return 2 * inputs[:-1].numel() * sum(each.numel() for each in weights if len(each) == 2)


def _onednn_rnn(inputs: Size, *weights: Any, **_: Any) -> int:
    return _cudnn_rnn(inputs, list(weights[:2]))


FORMULAS = {
    aten.addmm_: _accumulated,
    aten.mkldnn_rnn_layer: _onednn_rnn,
    aten.mkldnn_rnn_layer_backward: lambda *shapes, **_: 2 * _onednn_rnn(*shapes),
    aten._cudnn_rnn: _cudnn_rnn,
    aten._cudnn_rnn_backward: lambda *shapes, **_: 2 * _cudnn_rnn(*shapes),
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    aten._scaled_dot_product_flash_attention_backward: _attention_backward,
    aten._scaled_dot_product_efficient_attention_backward: _attention_backward,
    aten._scaled_dot_product_cudnn_attention_backward: _attention_backward,
}


def count_flops(work: Callable[[], object]) -> int:
    """Two for each multiply-add in the products of `work`. Attention counts whole squares of scores, padding and all,
    and a recurrent layer its padded steps. The columns that the output loss adds for its own speed do not count."""
    with (
        patch.object(output_loss, "_suits_one_pass", return_value=False),
        torch.compiler.set_stance("force_eager"),
        FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter,
    ):
        work()
    return counter.get_total_flops()


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of one large square product, through the same library as a step's."""
    side = 8192 if device.type == "cuda" else 2048
    left, right, product = torch.randn(3, side, side, device=device, dtype=dtype)
    least = math.inf
    with fast_products(device):
        for _ in range(12):
            start = time.perf_counter()
            torch.mm(left, right, out=product)[0, 0].item()  # reading it waits for the device
            least = min(least, time.perf_counter() - start)
    return 2 * side**3 / least
