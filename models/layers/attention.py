"""Multi-head attention over packed tokens, and the keys and values that decoding keeps."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rayjobs.models.layers.dropout import is_cheap
from rayjobs.models.layers.layout import Layout
from rayjobs.models.layers.short_attention import ShortAttention

MOST_SHORT_KEYS, FEWEST_SHORT_QUERIES = 384, 8
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _is_short(queries: Tensor, keys: Tensor, dropout: float) -> bool:
    """With dropout, torch keeps all the scores too. A decoding step has too few queries to repay copying the keys."""
    return (
        is_cheap(queries, dropout)
        and queries.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
        and (keys.shape[1] <= MOST_SHORT_KEYS or dropout > 0)
        and (queries.shape[1] >= FEWEST_SHORT_QUERIES or queries.requires_grad)
        and queries.numel() > 0
    )


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, *, causal: bool = False, dropout: float = 0.0
) -> Tensor:
    """All are [rows, length, heads, size], and `mask` is [rows, keys], true at real keys. Heads come back joined.

    Under `causal`, the queries are the last of the keys' positions.
    """
    asked, held = queries.shape[1], keys.shape[1]
    allowed = None if mask is None else mask[:, None, None, :]
    short = _is_short(queries, keys, dropout)
    if asked == 1:  # as an expression, torch.compile would make `causal` symbolic, which the kernels refuse
        causal = False
    if causal and (short or allowed is not None or asked != held):
        earlier = torch.ones(asked, held, dtype=torch.bool, device=keys.device).tril(held - asked)
        allowed, causal = earlier if allowed is None else allowed & earlier, False
    if short:
        return ShortAttention.apply(queries, keys, values, allowed, dropout).flatten(2)
    # cuDNN's kernel, the default on some GPUs, is compiled anew for each shape. Only whole windows keep theirs.
    varying = queries.is_cuda and (allowed is not None or asked != held or held % 128 != 0)
    with sdpa_kernel(WITHOUT_CUDNN) if varying else nullcontext():
        mixed = scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), allowed, dropout, is_causal=causal
        )
    return mixed.transpose(1, 2).flatten(2)


class Past:
    """One layer's keys and values so far."""

    def __init__(self) -> None:
        self.length = 0
        # [capacity, rows, 2, heads, size]. With time first, the part in use is contiguous, so rows move in one copy.
        self.buffer = torch.empty(0)

    def extend(self, new: Tensor) -> Tensor:
        """Append [rows, length, 2, heads, size], and return all that is held in that shape."""
        start, self.length = self.length, self.length + new.shape[1]
        if self.length > len(self.buffer):
            held, self.buffer = self.buffer, new.new_empty(2 * self.length, len(new), *new.shape[2:])
            if start:
                self.buffer[:start] = held[:start]
        self.buffer[start : self.length] = new.transpose(0, 1)
        return self.buffer[: self.length].transpose(0, 1)

    def keep(self, rows: Tensor) -> None:
        if self.length:
            held = self.buffer[: self.length]
            self.buffer = held.new_empty(min(self.length + 16, len(self.buffer)), len(rows), *held.shape[2:])
            torch.index_select(held, 1, rows, out=self.buffer[: self.length])


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float = 0.0, *, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.dropout, self.causal = heads, dropout, causal
        self.project = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, layout: Layout, past: Past | None = None) -> Tensor:
        """`x` is [tokens, width]. Under `causal`, padding must be at the end of each row."""
        projected = layout.pad(self.project(x)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = projected.unbind(2)
        if past is not None:
            keys, values = past.extend(projected[:, :, 1:]).unbind(2)
        # A causal query never reaches the padding after it, and without a mask the fastest kernels apply.
        mask = None if self.causal else layout.mask
        mixed = attend(queries, keys, values, mask, causal=self.causal, dropout=self.dropout * self.training)
        return self.output(layout.pack(mixed))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float = 0.0, memory_width: int | None = None) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query = nn.Linear(width, width)
        self.project = nn.Linear(memory_width or width, 2 * width)
        self.output = nn.Linear(width, width)

    def remember(self, states: Tensor, layout: Layout) -> Tensor:
        """The keys and values of a packed memory, [rows, length, 2, heads, size]."""
        return layout.pad(self.project(states)).unflatten(2, (2, self.heads, -1))

    def forward(self, x: Tensor, readers: Layout, remembered: Tensor, mask: Tensor | None) -> Tensor:
        """Queries do not see each other, so all that share a memory row form one row, and no keys are copied."""
        queries = readers.pad(self.query(x)).view(len(remembered), -1, *remembered.shape[3:])
        keys, values = remembered.unbind(2)
        mixed = attend(queries, keys, values, mask, dropout=self.dropout * self.training)
        return self.output(readers.pack(mixed.reshape(readers.rows, readers.length, -1)))
