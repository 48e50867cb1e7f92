"""Float32 matrix products at full speed on AMD's AVX-512 processors, where torch's MKL uses half the vector width."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

LONG_ATTENTION = 256
LARGE_PRODUCT, LARGE_IF_RECURRING = 1 << 23, 1 << 20
"""In multiplications."""
FEW_ROWS = 64


@contextmanager
def _precision(name: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@cache
def _pays() -> bool:
    """`medium` hands products to oneDNN and lets it round to bfloat16, which it does only on Intel's AMX."""
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if not (features.get("sse4a") and features.get("avx512_bf16")):  # only AMD has the first
        return False
    needs_24_bits = torch.full((256, 256), 1 + 2.0**-23, dtype=torch.float32)
    with _precision("medium"), torch.autocast("cpu", enabled=False):
        return torch.equal(needs_24_bits @ torch.eye(256, dtype=torch.float32), needs_24_bits)


def _has_long_rows(*arguments: Any) -> bool:
    """Short rows make thousands of tiny products, and oneDNN takes 10 µs to set each one up."""
    return min(each.shape[-2] for each in arguments[:3]) >= LONG_ATTENTION  # of the queries and the keys


def _is_large(*arguments: Tensor) -> bool:
    """oneDNN also takes 250 µs to compile for each new shape, which a small product does not win back."""
    left, right = arguments[-2:]
    recurs = left.shape[0] <= FEW_ROWS and left.ndim == 2 and left.is_contiguous()  # as in a step of decoding
    return left.numel() * right.shape[-1] >= (LARGE_IF_RECURRING if recurs else LARGE_PRODUCT)


_ONLY_IF: dict[str, Callable[..., bool]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _has_long_rows,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _has_long_rows,
} | dict.fromkeys(["mm", "mm.out", "addmm", "addmm_", "bmm"], _is_large)


def _choosing(kernel: Any, pays: Callable[..., bool], dispatch: Any, *arguments: Any, **options: Any) -> Any:
    if pays(*arguments):
        return kernel.call_boxed(dispatch, *arguments, **options)
    with _precision("highest"):
        return kernel.call_boxed(dispatch, *arguments, **options)


@contextmanager
def fast_products(device: torch.device) -> Iterator[None]:
    """The same float32 sums, in another order. It does nothing where the program has chosen a precision itself."""
    chosen = {torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision} - {"none", "ieee"}  # type: ignore[attr-defined]
    if device.type != "cpu" or chosen or not _pays():
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library, _precision("medium"):
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            for name, pays in _ONLY_IF.items():
                kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(_choosing, kernel, pays), "CPU", with_keyset=True)
        yield
