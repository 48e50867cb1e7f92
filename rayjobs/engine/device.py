"""Setting a process up to compute: its device, precision and allocator."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def local_device(gpus: float | None) -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if gpus != 0 and torch.cuda.is_available()
        else torch.device("cpu")
    )


def keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel, so each step would fault its activations in again, page by page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def compute_type(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    reduced = dtype != torch.float32
    return torch.autocast(device.type, dtype if reduced else None, enabled=reduced)
